"""HSTU (Zhai et al., 2024), with relative position and time bias."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_kernels import (
    TIME_BUCKETS,
    AttentionLayout,
    attention_layout,
    hstu_attention,
    norm_gate_dropout,
)

from .encoder import INITIAL_SPREAD, SequenceEncoder, SequenceInput, Sequences
from .hstu_serving import ServingHstu


class HstuBlock(nn.Module):
    """y = x + Linear(dropout(U · LayerNorm(AV))), where A = SiLU(QKᵀ + bias) / max_length.

    The divisor is a constant, so that a score never depends on the other rows of its batch.
    """

    def __init__(self, width: int, heads: int, max_length: int, dropout: float, timed: bool):
        super().__init__()
        self.width, self.heads, self.dropout = width, heads, dropout
        self.scale = 1 / max_length
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.gate_query_key_value = nn.Parameter(torch.randn(width, 4 * width) * INITIAL_SPREAD)
        self.output = nn.Linear(width, width)
        nn.init.xavier_uniform_(self.output.weight)
        self.position_bias = nn.Parameter(torch.randn(max_length) * INITIAL_SPREAD)
        self.time_bias = nn.Parameter(torch.randn(TIME_BUCKETS) * INITIAL_SPREAD) if timed else None

    def forward(self, x: Tensor, layout: AttentionLayout) -> Tensor:
        projected = functional.silu(self.norm(x) @ self.gate_query_key_value)
        gate, *parts = projected.split(self.width, dim=-1)
        q, k, v = map(self.by_head, parts)
        attended = hstu_attention(q, k, v, layout, self.position_bias, self.time_bias, self.scale)
        gated = norm_gate_dropout(attended.flatten(2), gate, self.dropout, self.training)
        return x + self.output(gated)

    def by_head(self, part: Tensor) -> Tensor:
        return part.reshape(part.shape[0], -1, self.heads, self.width // self.heads)


class Hstu(SequenceEncoder):
    def __init__(
        self,
        items: int,
        width: int = 64,
        blocks: int = 2,
        heads: int = 1,
        max_length: int = 200,
        dropout: float = 0.2,
        timed: bool = False,
        event_types: int = 0,
    ) -> None:
        super().__init__()
        self.timed = timed
        self.input = SequenceInput(items, width, max_length, event_types, dropout, timed)
        self.blocks = nn.ModuleList(
            HstuBlock(width, heads, max_length, dropout, timed) for _ in range(blocks)
        )

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        x = self.input(sequences)
        layout = attention_layout(
            sequences.lengths, x.shape[1], sequences.times, sequences.next_times
        )
        for block in self.blocks:
            x = block(x, layout)
        return functional.normalize(x, dim=-1)

    def for_serving(self) -> nn.Module:
        return ServingHstu(self.input, self.blocks)
