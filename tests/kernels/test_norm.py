from functools import partial

import pytest
import torch

from rankline_kernels import implementation, norm_gate_dropout

without_dropout = partial(norm_gate_dropout, p=0.5, training=False)


@pytest.mark.parametrize("shape", [(3, 11, 50), (1, 3), (0, 8), (3, 2100)])
def test_matches_the_twin(agree, dtype, shape):
    agree(without_dropout, [torch.randn(shape) + 3, torch.randn(shape)], dtype)


def test_strided_inputs(agree):
    inputs = [torch.randn(24, 9), torch.randn(9, 96)]
    agree(lambda x, projection: without_dropout(x.T, projection[:, 24:48]), inputs)


def test_both_passes_use_the_same_mask(agree, dtype):
    masks = []

    def dropped(attended, gate):
        if implementation(gate.device) == "pytorch":
            return without_dropout(attended, gate) * masks[0] / 0.7
        out = norm_gate_dropout(attended, gate, 0.3, True)
        masks.append(out != 0)
        return out

    agree(dropped, [torch.randn(70, 50), torch.rand(70, 50) + 1], dtype)
    assert not masks[0].all()


def test_masks_are_fair_independent_and_seeded(with_kernels, device):
    x = torch.randn(512, 64, device=device)

    def mask():
        return (norm_gate_dropout(x, torch.ones_like(x), 0.25, True) == 0).float()

    torch.manual_seed(1)
    first, second = mask(), mask()
    torch.manual_seed(1)
    assert torch.equal(mask(), first)
    assert first.mean().item() == pytest.approx(0.25, abs=0.01)
    assert len(first.unique(dim=0)) == 512
    columns = torch.cat((first, second), dim=1).T
    assert (torch.corrcoef(columns) - torch.eye(128, device=device)).abs().max() < 0.25


def test_dropping_everything_and_bad_arguments(each_implementation, device):
    x = torch.randn(4, 8, device=device)
    assert not norm_gate_dropout(x, x, 1, True).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        norm_gate_dropout(x, x, 1.5, True)
    with pytest.raises(ValueError, match="The gate is"):
        without_dropout(x, x[:1])
