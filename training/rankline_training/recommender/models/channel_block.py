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
    """Each head has its own projections, which is quicker than transposing into heads."""

    visible: Tensor
    by_distance: Tensor
    by_time: Tensor | None
    gate: Tensor
    queries: Tensor
    keys: Tensor
    value: Tensor

    def __init__(self, block: ChannelBlock) -> None:
        super().__init__()
        self.block = block
        gate, query, key, value = block.gate_query_key_value.detach().split(block.parts, dim=1)
        distances = _distances(len(block.by_distance), block.by_distance.device)
        for name, weights in {
            "gate": gate.contiguous(),
            "queries": torch.stack(query.chunk(block.heads, dim=1)),
            "keys": torch.stack(key.chunk(block.heads, dim=1)),
            "value": value.contiguous(),
            # The mask scales too, and the weights of time make up for that.
            "visible": (distances > 0) * block.scale,
            "by_time": None if block.by_time is None else block.by_time.detach() / block.scale,
            "by_distance": _weights(block.by_distance.detach(), distances),
        }.items():
            self.register_buffer(name, weights)

    def forward(
        self, x: Tensor, asking: Tensor, rows: Callable[[Tensor], Tensor], buckets: Tensor | None
    ) -> Tensor:
        block, visible = self.block, rows(self.visible)
        normed = block.norm(x)
        asker = normed if asking is x else block.norm(asking)
        gate, v = functional.silu(asker @ self.gate), functional.silu(normed @ self.value)
        channels = []
        for head, part in enumerate(
            v.split(block.width // block.heads, 2) if block.heads > 1 else [v]
        ):
            q = functional.silu(asker @ self.queries[head])
            k = functional.silu(normed @ self.keys[head])
            channels.append((functional.silu(q @ k.transpose(1, 2)) * visible) @ part)
        channels.append(rows(self.by_distance) @ v)
        if self.by_time is not None and buckets is not None:
            by_time = self.by_time.gather(0, buckets.flatten()).view_as(buckets)
            channels.append((by_time * visible) @ v)
        joined = functional.layer_norm(torch.cat(channels, dim=2), block.parts[:1], eps=1e-6)
        return asking + block.output(gate * joined)
