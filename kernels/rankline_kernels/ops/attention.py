"""HSTU attention: (SiLU(QKᵀ + position bias + time bias) · scale) V under a causal mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..checks import check_integers, product_dtype, require
from ..dispatch import eager_on_cpu, exporting, uses_triton
from ..layout import (
    BAD_LENGTHS,
    TIME_BUCKETS,
    AttentionLayout,
    Pairs,
    check_sequences,
    lengths_fit,
    pair_up,
)

_UNSEEN = -1e30


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: AttentionLayout,
    position_bias: Tensor,
    time_bias: Tensor | None,
    scale: float,
) -> Tensor:
    """Attend over a right-padded batch, [batch, width, heads, size] in and out.

    Distances beyond `position_bias` share its last entry. `time_bias` [TIME_BUCKETS] applies if
    the layout has times. The output at padding is unspecified, so keep it out of the loss.
    """
    if not exporting():
        _check(q, k, v, (layout.lengths.shape[0], layout.width), position_bias, time_bias)
    if not uses_triton("attention", q, q.shape[0] * layout.width**2):
        pairs = layout.pairs or pair_up(
            layout.lengths, layout.width, layout.times, layout.query_times, layout.num_targets
        )
        return attention_twin(q, k, v, pairs, position_bias, time_bias, scale)
    if layout.pairs is not None:
        raise ValueError(
            "This layout was built for the PyTorch path. Build it on the queries' device, and "
            "under the same force_implementation."
        )
    starts = torch.arange(q.shape[0], device=q.device) * layout.width
    tokens = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    return _run_kernel(*tokens, starts, layout, position_bias, time_bias, scale).view(v.shape)


def jagged_hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    position_bias: Tensor,
    time_bias: Tensor | None,
    scale: float,
    times: Tensor | None = None,
    query_times: Tensor | None = None,
    num_targets: Tensor | None = None,
) -> Tensor:
    """Attend over sequences laid end to end, [tokens, heads, size] in and out.

    `offsets` [batch + 1] rises from 0 to the number of tokens, by at most `max_length` at a time.
    Times are [tokens]. The rest is as in `attention_layout` and `hstu_attention`.
    """
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError("offsets must be one row, with an entry more than there are sequences.")
    lengths, count = offsets.diff(), q.shape[0]
    if query_times is None:
        query_times = times
    if not exporting():
        check_integers("offsets", offsets)
        _check(q, k, v, (count,), position_bias, time_bias)
        check_sequences(lengths, num_targets, times, query_times, (count,))
        require(lengths_fit(lengths, max_length, num_targets), BAD_LENGTHS)
        require((offsets[0] == 0) & (offsets[-1] == count), "offsets must run from 0 to len(q).")
    if uses_triton("attention", q, lengths.shape[0] * max_length**2):
        layout = AttentionLayout(lengths, max_length, times, query_times, num_targets, None)
        return _run_kernel(q, k, v, offsets[:-1], layout, position_bias, time_bias, scale)

    width = max_length if count else 0
    positions = torch.arange(width, device=q.device)
    tokens = (offsets[:-1, None] + positions).clamp(max=count - 1)
    times, query_times = (None if t is None else t[tokens] for t in (times, query_times))
    pairs = pair_up(lengths, width, times, query_times, num_targets)
    padded = attention_twin(q[tokens], k[tokens], v[tokens], pairs, position_bias, time_bias, scale)
    return padded[positions < lengths[:, None]]


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    leading: tuple[int, ...],
    position_bias: Tensor,
    time_bias: Tensor | None,
) -> None:
    if q.shape[:-2] != leading or k.shape != q.shape or v.shape[:-1] != q.shape[:-1]:
        raise ValueError(
            f"q, k and v must be {list(leading)} by heads by size, with one size for q and k, "
            f"not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if position_bias.dim() != 1 or position_bias.shape[0] == 0:
        raise ValueError("position_bias must be one row, with an entry for each distance from 0.")
    if time_bias is not None and time_bias.shape != (TIME_BUCKETS,):
        raise ValueError(f"time_bias must be one row of {TIME_BUCKETS} entries.")


def _run_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    layout: AttentionLayout,
    position_bias: Tensor,
    time_bias: Tensor | None,
    scale: float,
) -> Tensor:
    from ..gpu.attention import attend

    dtype = product_dtype(q, k, v)
    vectors = (q.to(dtype), k.to(dtype), v.to(dtype))
    sequences = (starts, layout.lengths, layout.num_targets, layout.times, layout.query_times)
    timed = None if time_bias is None or layout.times is None else time_bias.float()
    return attend(*vectors, *sequences, position_bias.float(), timed, layout.width, scale)


def attention_twin(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pairs: Pairs,
    position_bias: Tensor,
    time_bias: Tensor | None,
    scale: float,
) -> Tensor:
    bias = look_up(position_bias, pairs.distances.clamp(max=len(position_bias) - 1))
    if time_bias is not None and pairs.buckets is not None:
        bias = bias + look_up(time_bias, pairs.buckets)
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
    if eager_on_cpu(q) and scores.dtype in (torch.float32, torch.bfloat16):
        # SiLU is exactly zero down there, which saves two passes over every head's scores.
        bias = torch.where(pairs.visible, bias, _UNSEEN).to(scores.dtype)
        weights = functional.silu(scores.add_(bias[:, None]))
    else:
        weights = functional.silu(scores + bias[:, None].to(scores.dtype))
        weights = weights * pairs.visible[:, None].to(scores.dtype)
    return (weights @ v.transpose(1, 2)).transpose(1, 2) * scale


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """table[indices], with a quick backward pass for a short table and many indices."""
    if eager_on_cpu(table):
        return _LookUp.apply(table, indices)
    return functional.embedding(indices, table[:, None]).squeeze(-1)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.size = len(table)
        return table.index_select(0, indices.flatten()).view(indices.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (indices,) = ctx.saved_tensors
        return torch.bincount(indices.flatten(), grad.flatten(), ctx.size), None
