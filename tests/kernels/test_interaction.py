import pytest
import torch

from rankline_kernels import dot_interaction


def test_twin_follows_the_formula(agree):
    def formula(x):
        return torch.stack([(x[:, i] * x[:, j]).sum(1) for i in range(5) for j in range(i)], dim=1)

    agree(dot_interaction, [torch.randn(3, 5, 7)], reference=formula)


@pytest.mark.parametrize("shape", [(3, 27, 128), (2, 2, 1), (1, 65, 150), (2, 1, 8), (0, 4, 8)])
def test_matches_the_twin(agree, dtype, shape):
    agree(dot_interaction, [torch.randn(shape)], dtype)


def test_strided_input_and_gradient(agree):
    def inside_a_model(x):
        pairs = dot_interaction(x.transpose(0, 1)[:, :, ::2])
        return torch.cat((pairs, pairs[:, :3].square()), dim=1).T

    agree(inside_a_model, [torch.randn(16, 3, 20)])


def test_bad_shape(each_implementation):
    with pytest.raises(ValueError, match="batch, count, size"):
        dot_interaction(torch.zeros(3, 4))
