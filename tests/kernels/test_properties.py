"""Generated layouts, where a boundary can fall anywhere in a tile."""

from itertools import accumulate

import pytest
import torch

from rankline_kernels import embedding_bag, force_implementation, jagged_hstu_attention

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")
settings = hypothesis.settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)


@settings
@hypothesis.given(st.lists(st.integers(0, 35), min_size=2, max_size=5))
def test_each_row_gets_the_sum_of_its_repeats(with_kernels, device, repeats):
    counts = torch.tensor(repeats, device=device)
    ids = torch.repeat_interleave(counts)
    table = torch.zeros(len(repeats), 3, device=device, requires_grad=True)
    embedding_bag(table, ids[torch.randperm(len(ids)), None]).sum().backward()
    assert table.grad.tolist() == [[count] * 3 for count in repeats]


@settings
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=2)
)
def test_a_token_sees_its_history_and_itself_alone(device, sequences):
    offsets = torch.tensor([0, *accumulate(map(sum, sequences))], device=device)
    targets = torch.tensor([candidates for _, candidates in sequences], device=device)
    ones = torch.ones(int(offsets[-1]), 1, 1, device=device)
    # Every score is 32, which SiLU leaves as it is, so the output counts the keys in sight.
    bias = torch.tensor([31.0], device=device)
    expected = [min(i, past) + 1 for past, ahead in sequences for i in range(past + ahead)]
    for implementation in ("triton", "pytorch"):
        with force_implementation(implementation):
            seen = jagged_hstu_attention(
                ones, ones, ones, offsets, 80, bias, None, 1 / 32, num_targets=targets
            )
        assert seen.flatten().tolist() == pytest.approx(expected, rel=1e-5)
