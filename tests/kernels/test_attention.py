import math
from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from rankline_kernels import (
    TIME_BUCKETS,
    attention_layout,
    force_implementation,
    hstu_attention,
    jagged_hstu_attention,
    time_buckets,
)


def problem(device, lengths, heads=2, key=16, value=16, targets=None, positions=None, timed=True):
    """A function of q, k, v and the biases, and values for them."""
    count, longest = sum(lengths), max(lengths, default=0)
    offsets = torch.tensor([0, *accumulate(lengths)], device=device)
    extras = {}
    if timed:
        times = 1_700_000_000 + (1e6 ** torch.rand(count) - 1).long().cumsum(0).to(device)
        extras = {"times": times, "query_times": times.roll(-1)}
    if targets is not None:
        extras["num_targets"] = torch.tensor(targets, device=device)

    def attend(q, k, v, position_bias, time_bias=None):
        return jagged_hstu_attention(
            q, k, v, offsets, longest, position_bias, time_bias, 0.1, **extras
        )

    attend.extras = extras
    inputs = [torch.randn(count, heads, size) / size**0.25 for size in (key, key, value)]
    inputs.append(torch.randn(positions or longest + 1))
    return attend, inputs + [torch.randn(TIME_BUCKETS)] * timed


def test_twin_follows_the_formula(agree, device):
    lengths, targets = [4, 0, 1, 6], [0, 0, 1, 3]
    attend, inputs = problem(device, lengths, targets=targets, positions=3)
    times, query_times = (attend.extras[name].tolist() for name in ("times", "query_times"))

    def formula(q, k, v, position_bias, time_bias):
        rows = []
        for start, length, target in zip([0, *accumulate(lengths)], lengths, targets, strict=False):
            history = length - target
            for i in range(length):
                row = 0
                for j in [*range(min(i, history)), i]:
                    gap = abs(query_times[start + i] - times[start + j])
                    bias = position_bias[min(min(i, history) - min(j, history), 2)]
                    bias = bias + time_bias[int(math.log(max(gap, 1)) / 0.301)]
                    score = (q[start + i] * k[start + j]).sum(1, keepdim=True) + bias
                    row = row + functional.silu(score) * v[start + j] * 0.1
                rows.append(row)
        return torch.stack(rows)

    agree(attend, inputs, reference=formula)


def test_empty_short_and_tile_edge_lengths(agree, device, dtype):
    agree(*problem(device, [0, 1, 63, 0, 64, 65, 2], heads=1), dtype)


@pytest.mark.parametrize(("key", "value"), [(50, 50), (3, 25), (128, 72), (256, 200)])
def test_head_sizes(agree, device, key, value):
    agree(*problem(device, [35, 3], key=key, value=value))


@pytest.mark.parametrize("tile", range(3))
def test_candidates_with_every_tile(agree, device, use_tile, tile):
    use_tile(tile)
    attend, inputs = problem(device, [140, 70, 5, 66], heads=1, targets=[130, 6, 5, 0])
    agree(attend, inputs, torch.float16)


def test_no_times_and_a_short_position_table(agree, device):
    agree(*problem(device, [40, 9], positions=5, timed=False))


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens(each_implementation, device, lengths):
    attend, inputs = problem(device, lengths)
    inputs = [x.to(device).requires_grad_() for x in inputs]
    out = attend(*inputs)
    assert out.shape == (0, 2, 16)
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), inputs))


def test_frozen_biases(agree, device):
    attend, inputs = problem(device, [20, 3])
    biases = [x.to(device) for x in inputs[3:]]
    agree(lambda q, k, v: attend(q, k, v, *biases), inputs[:3])


def test_strided_inputs(agree, device):
    attend, _ = problem(device, [20, 3])

    def sliced(projection, v, both_biases):
        q, k = (part.view(23, 2, 16) for part in projection.split(32, dim=1))
        return attend(q, k, v.permute(2, 1, 0), *both_biases.unbind(1))

    agree(sliced, [torch.randn(23, 64) / 2, torch.randn(16, 2, 23), torch.randn(TIME_BUCKETS, 2)])


def test_padded_batch(agree, device):
    lengths = torch.tensor([37, 0, 1, 20], dtype=torch.int32, device=device)
    times = torch.randint(1 << 40, (4, 37), device=device)
    real = (torch.arange(37, device=device) < lengths[:, None])[..., None, None]

    def attend(q, k, v, *biases):
        layout = attention_layout(lengths, 37, times, num_targets=lengths // 4)
        return hstu_attention(q, k, v, layout, *biases, 1 / 37) * real

    vectors = [torch.randn(4, 37, 2, 8) for _ in range(3)]
    agree(attend, [*vectors, torch.randn(37), torch.randn(TIME_BUCKETS)])


def test_buckets_are_exact_at_every_edge(with_kernels, device):
    edges = torch.tensor([math.exp(0.301 * b) for b in range(TIME_BUCKETS)], dtype=torch.float64)
    gaps = (edges.long()[:, None] + torch.arange(-1, 3)).flatten()
    spread = (2 ** (62 * torch.rand(2000, dtype=torch.float64))).long()
    gaps = torch.cat((gaps, -gaps, spread, torch.arange(100))).to(device)
    # Only the first key has a value, and SiLU(x) = x above 20, so each output is its bucket.
    v = torch.zeros(len(gaps), 1, 1, device=device)
    q, v[::32] = v.clone(), 1
    offsets = torch.tensor([*range(0, len(gaps), 32), len(gaps)], device=device)
    biases = torch.tensor([30.0], device=device), torch.arange(129.0, device=device)
    out = jagged_hstu_attention(q, q, v, offsets, 32, *biases, 1.0, torch.zeros_like(gaps), gaps)
    assert torch.equal((out.flatten() - 30).round().long().cpu(), time_buckets(gaps.cpu()))


def test_long_skewed_batch(agree, device):
    if device == "cpu":
        pytest.skip("needs a GPU: too slow for the interpreter")
    lengths, targets = [2048, 1, 700, 129, 0, 1025], [0, 1, 300, 0, 0, 1]
    agree(*problem(device, lengths, 4, 64, 64, targets), torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_length": 3}, "max_length"),
        ({"offsets": torch.tensor([0, 4, 5])}, "from 0 to len"),
        ({"offsets": torch.tensor([0, 7, 6])}, "max_length"),
        ({"num_targets": torch.tensor([5, 0])}, "num_targets"),
        ({"k": torch.zeros(6, 1, 5)}, "one size for q and k"),
        ({"time_bias": torch.zeros(128)}, "129 entries"),
        ({"times": torch.zeros(6)}, "int64 seconds"),
    ],
)
def test_bad_arguments(each_implementation, change, message):
    arguments = dict.fromkeys("qkv", torch.zeros(6, 1, 4)) | {
        "offsets": torch.tensor([0, 4, 6]),
        "max_length": 8,
        "position_bias": torch.zeros(8),
        "time_bias": None,
        "scale": 1.0,
    }
    with pytest.raises(ValueError, match=message):
        jagged_hstu_attention(**arguments | change)


def test_kernel_refuses_what_it_cannot_do(with_kernels, device):
    attend, inputs = problem(device, [2], key=257)
    with pytest.raises(ValueError, match="up to 256"):
        attend(*(x.to(device) for x in inputs))
    with pytest.raises(ValueError, match="width"):
        attention_layout(torch.tensor([9]), 8)
    with force_implementation("pytorch"):
        layout = attention_layout(torch.tensor([2], device=device), 2)
    q = torch.zeros(1, 2, 1, 4, device=device)
    with pytest.raises(ValueError, match="built for the PyTorch path"):
        hstu_attention(q, q, q, layout, q.flatten(), None, 1.0)
