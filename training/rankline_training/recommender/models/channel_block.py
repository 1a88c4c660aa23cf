"""An HSTU block in which content, position and time each weigh the values apart, as in FuXi."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_kernels import (
    TIME_BUCKETS,
    AttentionLayout,
    attention_layout,
    hstu_attention,
    look_up,
    norm_gate_dropout,
    time_buckets,
)

from .encoder import INITIAL_SPREAD, Sequences


class ChannelLayout(NamedTuple):
    """Each pair's place in a block's weights, counted from 1. The future is at 0."""

    attention: AttentionLayout
    distances: Tensor
    buckets: Tensor | None

    @classmethod
    def of(cls, sequences: Sequences) -> ChannelLayout:
        width, times, next_times = sequences.items.shape[1], sequences.times, sequences.next_times
        buckets = None
        if times is not None and next_times is not None:
            buckets = time_buckets(next_times[:, :, None] - times[:, None]).add_(1).tril_()
        distances = _distances(width, sequences.items.device)
        return cls(attention_layout(sequences.lengths, width), distances, buckets)


class ChannelBlock(nn.Module):
    """y = x + Linear(dropout(U · LayerNorm([AV, PV, TV]))), where A = SiLU(QKᵀ) / max_length.

    P has a weight for each distance, and T for each bucket of time. HSTU adds both to QKᵀ instead.
    """

    def __init__(self, width: int, heads: int, max_length: int, dropout: float, timed: bool):
        super().__init__()
        self.width, self.heads, self.dropout = width, heads, dropout
        self.scale, joined = 1 / max_length, (2 + timed) * width
        self.parts = [joined, width, width, width]
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.gate_query_key_value = nn.Parameter(
            torch.randn(width, sum(self.parts)) * INITIAL_SPREAD
        )
        self.output = nn.Linear(joined, width)
        self.by_distance = nn.Parameter(torch.randn(max_length) * INITIAL_SPREAD)
        self.by_time = nn.Parameter(torch.randn(TIME_BUCKETS) * INITIAL_SPREAD) if timed else None

    def forward(self, x: Tensor, layout: ChannelLayout) -> Tensor:
        projected = functional.silu(self.norm(x) @ self.gate_query_key_value)
        gate, q, k, v = projected.split(self.parts, dim=-1)
        q, k, parts = (part.unflatten(2, (self.heads, -1)) for part in (q, k, v))
        content = hstu_attention(q, k, parts, layout.attention, x.new_zeros(1), None, self.scale)
        channels = [content.flatten(2), _weights(self.by_distance, layout.distances) @ v]
        if self.by_time is not None:
            assert layout.buckets is not None
            channels.append(_weights(self.by_time, layout.buckets) @ v)
        gated = norm_gate_dropout(torch.cat(channels, dim=2), gate, self.dropout, self.training)
        return x + self.output(gated)

    def for_serving(self) -> nn.Module:
        return _ServingBlock(self)


def _distances(width: int, device: torch.device) -> Tensor:
    places = torch.arange(width, device=device)
    return (places[:, None] - places + 1).clamp(min=0)


def _weights(table: Tensor, places: Tensor) -> Tensor:
    return look_up(functional.pad(table, (1, 0)), places)


class _ServingBlock(nn.Module):
    visible: Tensor
    by_distance: Tensor
    gate: Tensor
    query: Tensor
    key: Tensor
    value: Tensor

    def __init__(self, block: ChannelBlock) -> None:
        super().__init__()
        self.block = block
        weights = block.gate_query_key_value.detach().split(block.parts, dim=1)
        for name, weight in zip(("gate", "query", "key", "value"), weights, strict=True):
            self.register_buffer(name, weight.contiguous())
        distances = _distances(len(block.by_distance), block.by_distance.device)
        self.register_buffer("visible", (distances > 0).float())
        self.register_buffer("by_distance", _weights(block.by_distance.detach(), distances))

    def forward(
        self, x: Tensor, asking: Tensor, rows: Callable[[Tensor], Tensor], buckets: Tensor | None
    ) -> Tensor:
        block, visible = self.block, rows(self.visible)
        normed = block.norm(x)
        asker = normed if asking is x else block.norm(asking)
        q, gate = functional.silu(asker @ self.query), functional.silu(asker @ self.gate)
        k, v = functional.silu(normed @ self.key), functional.silu(normed @ self.value)
        if block.heads == 1:
            content = (functional.silu(q @ k.transpose(1, 2)) * visible) @ v
        else:
            shape = x.shape[0], -1, block.heads, block.width // block.heads
            q, k, parts = (part.reshape(shape).transpose(1, 2) for part in (q, k, v))
            weights = functional.silu(q @ k.transpose(2, 3)) * visible.unsqueeze(-3)
            content = (weights @ parts).transpose(1, 2).flatten(2)
        channels = [content * block.scale, rows(self.by_distance) @ v]
        if block.by_time is not None and buckets is not None:
            by_time = block.by_time.gather(0, buckets.flatten()).view_as(buckets)
            channels.append((by_time * visible) @ v)
        joined = functional.layer_norm(torch.cat(channels, dim=2), block.parts[:1], eps=1e-6)
        return asking + block.output(gate * joined)
