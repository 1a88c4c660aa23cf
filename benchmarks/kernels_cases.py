"""What `kernels.py` times: a forward and backward pass of each operation, and its baselines.

A builder makes seeded inputs and returns one step. The step returns a gradient that depends on the
whole computation, so that the variants can be checked against one another.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn import functional

import rankline_kernels as kernels
from rankline_kernels.layout import pair_up
from rankline_kernels.ops.attention import _LookUp

OURS, FORCED = "rankline", "triton"
"""As it is dispatched, and the kernel whatever the shape."""
DEVICE = "cuda"
Step = Callable[[], Tensor]
BF16, FP32 = torch.bfloat16, torch.float32


class Case(NamedTuple):
    name: str
    builder: Callable[[str], Step]
    variants: tuple[str, ...] = (OURS, "eager", "compiled")
    repeatable: bool = True

    def build(self, variant: str) -> Step:
        torch.manual_seed(0)
        if variant == FORCED:
            return kernels.force_implementation("triton")(self.builder(OURS))
        return self.builder(variant)


def normal(*shape: int, dtype: torch.dtype = FP32, spread: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=DEVICE) * spread).to(dtype).requires_grad_()


def popular(rows: int, *shape: int) -> Tensor:
    """Ids whose frequency falls with their rank, as in Zipf's law."""
    return ((rows + 1) ** torch.rand(shape, device=DEVICE)).long().clamp(1, rows) - 1


def baseline(variant: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False) if "compiled" in variant else function


def dense_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    return functional.silu(q @ k.mT + bias[:, None].to(q.dtype)).tril() @ v * scale


def attention(
    batch: int, median: int, longest: int, heads: int, size: int, dtype: torch.dtype, variant: str
) -> Step:
    """The baselines get padding and time buckets for free, and a histogram for bias gradients.

    The grouped ones pad each sequence only to the next power of two.
    """
    lengths = (median * torch.randn(batch).exp()).long().clamp(1, longest).to(DEVICE)
    lengths[0] = longest
    offsets, count = functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
    *vectors, upstream = (normal(count, heads, size, dtype=dtype, spread=0.5) for _ in range(4))
    biases = [normal(longest, spread=0.1), normal(kernels.TIME_BUCKETS, spread=0.1)]
    times = 1_600_000_000 + popular(1_000_000, count).cumsum(0)
    if variant == OURS:

        def fused() -> Tensor:
            out = kernels.jagged_hstu_attention(
                *vectors, offsets, longest, *biases, 1 / longest, times
            )
            return grad(out, [*vectors, *biases], upstream)[-1]

        return fused

    widths = torch.full_like(lengths, longest)
    if "grouped" in variant:
        widths = (2 ** lengths.log2().ceil()).long().clamp(128, longest)
    groups, leaves, upstreams = [], [], []
    for width in widths.unique().tolist():
        members, positions = widths == width, torch.arange(width, device=DEVICE)
        tokens = (offsets[:-1][members, None] + positions).clamp(max=count - 1)
        real = (positions < lengths[members, None])[..., None, None]
        *padded, padded_upstream = (
            (x.detach()[tokens] * real).transpose(1, 2).contiguous() for x in (*vectors, upstream)
        )
        pairs = pair_up(lengths[members], width, times[tokens], times[tokens], None)
        groups.append((padded, pairs.distances, pairs.buckets.int()))
        leaves += [x.requires_grad_() for x in padded]
        upstreams.append(padded_upstream)
    attend = baseline(variant, lambda x, a, b: dense_attention(*x, a + b, 1 / longest))

    def padded_step() -> Tensor:
        outs = [
            attend(padded, _LookUp.apply(biases[0], distances), _LookUp.apply(biases[1], buckets))
            for padded, distances, buckets in groups
        ]
        return grad(outs, [*leaves, *biases], upstreams)[-1]

    return padded_step


def loss(count: int, items: int, sampled: int, size: int, dtype: torch.dtype, variant: str) -> Step:
    vectors = [normal(rows, size, dtype=dtype, spread=size**-0.5) for rows in (count, items)]
    targets = popular(items, count)
    negatives = popular(items, sampled) if sampled else None
    log_q = -torch.arange(1, items + 1, device=DEVICE).log() if sampled else None

    def plain(queries: Tensor, table: Tensor) -> Tensor:
        queries = queries / 0.05
        if negatives is None or log_q is None:
            return functional.cross_entropy(queries @ table.T, targets)
        positive = (queries * functional.embedding(targets, table)).sum(1) - log_q[targets]
        logits = torch.addmm(
            -log_q[negatives].to(dtype), queries, table.index_select(0, negatives).T
        )
        others = logits.masked_fill(targets[:, None] == negatives, -torch.inf).logsumexp(1)
        return functional.softplus(others - positive).mean()

    def fused(queries: Tensor, table: Tensor) -> Tensor:
        return kernels.softmax_loss(queries, table, targets, 0.05, negatives, log_q)

    function = fused if variant == OURS else baseline(variant, plain)
    return lambda: grad(function(*vectors), vectors)[0]


def through(variant: str, fused: Any, plain: Any, inputs: list[Tensor]) -> Step:
    function = fused if variant == OURS else baseline(variant, plain)
    upstream = torch.randn_like(function(*inputs))
    return lambda: grad(function(*inputs), inputs, upstream)[0]


def norm(count: int, size: int, dtype: torch.dtype, variant: str) -> Step:
    def plain(attended: Tensor, gate: Tensor) -> Tensor:
        return functional.dropout(gate * functional.layer_norm(attended, [size], eps=1e-6), 0.2)

    fused = partial(kernels.norm_gate_dropout, p=0.2, training=True)
    return through(variant, fused, plain, [normal(count, size, dtype=dtype) for _ in range(2)])


def interaction(batch: int, count: int, size: int, dtype: torch.dtype, variant: str) -> Step:
    rows, columns = torch.tril_indices(count, count, -1, device=DEVICE)
    below = rows * count + columns

    def plain(features: Tensor) -> Tensor:
        return (features @ features.mT).flatten(1).index_select(1, below)

    inputs = [normal(batch, count, size, dtype=dtype)]
    return through(variant, kernels.dot_interaction, plain, inputs)


def embedding(batch: int, features: int, bag: int, size: int, variant: str) -> Step:
    """Tables of 10 to a million rows. The baselines join them, to look up all features at once."""
    rows = torch.logspace(1, 6, features).round().long().tolist()
    joined = normal(sum(rows), size).detach()
    ids = torch.stack([popular(count, batch, bag) for count in rows], dim=1)
    upstream = normal(batch, features, size).detach()
    if variant == OURS:
        tables = list(joined.split(rows))
        optimizer = kernels.RowwiseAdagrad(tables, lr=1.0)

        def fused() -> Tensor:
            bags = ids if bag > 1 else ids[..., 0]
            kernels.embedding_bag(tables, bags, optimizer=optimizer).backward(upstream)
            return joined

        return fused

    ids += torch.tensor([0, *accumulate(rows[:-1])], device=DEVICE)[:, None]
    squares = joined.new_zeros(len(joined))

    def update(touched: Tensor, totals: Tensor) -> None:
        history = squares[touched] + totals.square().mean(1)
        squares[touched] = history
        joined.index_add_(0, touched, totals / (history.sqrt() + 1e-8)[:, None], alpha=-1.0)

    def look_up(table: Tensor, sparse: bool = False) -> Tensor:
        if bag == 1:
            return functional.embedding(ids.flatten(), table, sparse=sparse)
        return functional.embedding_bag(ids.flatten(0, 1), table, mode="sum", sparse=sparse)

    def sparse_step() -> Tensor:
        leaf = joined.detach().requires_grad_()
        totals = grad(look_up(leaf, True), leaf, upstream.flatten(0, 1))[0].coalesce()
        update(totals.indices()[0], totals.values())
        return joined

    def scatter(touched: Tensor, places: Tensor) -> None:
        totals = upstream.new_zeros(touched.shape[0], size)
        shares = upstream[:, :, None].expand(-1, -1, bag, -1).reshape(-1, size)
        update(touched, totals.index_add_(0, places.flatten(), shares))

    # torch.compile takes neither sparse gradients nor `unique`, so that stays outside.
    forward, backward = baseline(variant, look_up), baseline(variant, scatter)

    def scatter_step() -> Tensor:
        forward(joined)
        backward(*ids.unique(return_inverse=True))
        return joined

    return sparse_step if "sparse" in variant else scatter_step


GROUPED = (OURS, "eager", "compiled", "eager grouped", "compiled grouped")
SPARSE = (OURS, "eager", "eager sparse", "compiled")
SMALL = (OURS, FORCED, "eager", "compiled")
CASES = [
    Case(
        "attention: 128 sequences up to 2048, 4 heads of 64, bf16",
        partial(attention, 128, 256, 2048, 4, 64, BF16),
        GROUPED,
    ),
    Case(
        "attention: 128 sequences up to 200, 1 head of 50, fp32",
        partial(attention, 128, 96, 200, 1, 50, FP32),
        SMALL,
    ),
    Case(
        "loss: 8192 queries, all of 100000 items, size 128, bf16",
        partial(loss, 8192, 100_000, 0, 128, BF16),
    ),
    Case(
        "loss: 8192 queries, all of 100000 items, size 256, bf16",
        partial(loss, 8192, 100_000, 0, 256, BF16),
    ),
    Case(
        "loss: 8192 queries, all of 100000 items, size 64, fp32",
        partial(loss, 8192, 100_000, 0, 64, FP32),
    ),
    Case(
        "loss: 65536 queries, 8192 of 100000 items, size 128, bf16",
        partial(loss, 65_536, 100_000, 8192, 128, BF16),
    ),
    Case("norm: 262144 rows of 512, bf16", partial(norm, 262_144, 512, BF16), repeatable=False),
    Case("norm: 25600 rows of 50, fp32", partial(norm, 25_600, 50, FP32), SMALL, repeatable=False),
    Case(
        "embedding: 32768 samples, 26 tables, 1 id each, size 128, fp32",
        partial(embedding, 32_768, 26, 1, 128),
        SPARSE,
    ),
    Case(
        "embedding: 16384 samples, 8 tables, 20 ids each, size 64, fp32",
        partial(embedding, 16_384, 8, 20, 64),
        SPARSE,
    ),
    Case(
        "interaction: 32768 samples, 27 features of 128, bf16",
        partial(interaction, 32_768, 27, 128, BF16),
    ),
    Case(
        "interaction: 32768 samples, 27 features of 16, fp32",
        partial(interaction, 32_768, 27, 16, FP32),
    ),
]
