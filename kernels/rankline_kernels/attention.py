"""HSTU attention: (SiLU(QKᵀ + position bias + time bias) · scale) V under a causal mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .dispatch import eager_on_cpu
from .layout import AttentionLayout, Pairs, attention_layout


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: AttentionLayout,
    position_bias: Tensor,
    time_bias: Tensor | None,
    scale: float,
) -> Tensor:
    """Attend over a right-padded batch, [batch, width, heads, size] in and out."""
    assert layout.pairs is not None
    return attention_twin(q, k, v, layout.pairs, position_bias, time_bias, scale)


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
    """Attend over sequences laid end to end, [tokens, heads, size] in and out."""
    lengths = offsets.diff()
    positions = torch.arange(max_length, device=q.device)
    tokens = (offsets[:-1, None] + positions).clamp(max=q.shape[0] - 1)
    times, query_times = (None if t is None else t[tokens] for t in (times, query_times))
    layout = attention_layout(lengths, max_length, times, query_times, num_targets)
    padded = hstu_attention(
        q[tokens], k[tokens], v[tokens], layout, position_bias, time_bias, scale
    )
    return padded[positions < lengths[:, None]]


def attention_twin(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pairs: Pairs,
    position_bias: Tensor,
    time_bias: Tensor | None,
    scale: float,
) -> Tensor:
    bias = _look_up(position_bias, pairs.distances.clamp(max=len(position_bias) - 1))
    if time_bias is not None and pairs.buckets is not None:
        bias = bias + _look_up(time_bias, pairs.buckets)
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
    weights = functional.silu(scores + bias[:, None].to(scores.dtype))
    weights = weights * pairs.visible[:, None].to(scores.dtype)
    return (weights @ v.transpose(1, 2)).transpose(1, 2) * scale


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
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
