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
    time_buckets,
)

from .encoder import INITIAL_SPREAD, Encoder, SequenceInput, Sequences, at_last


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
        gate, *parts = self._project(self.norm(x), self.gate_query_key_value)
        q, k, v = (self._by_head(part) for part in parts)
        attended = hstu_attention(q, k, v, layout, self.position_bias, self.time_bias, self.scale)
        return self._finish(x, attended.flatten(2), gate)

    def latest(self, x: Tensor, sequences: Sequences) -> Tensor:
        """The output at the last position alone, which needs a single row of attention."""
        lengths, split = sequences.lengths, 2 * self.width
        last = at_last(x, lengths)[:, None]
        gate, q = self._project(self.norm(last), self.gate_query_key_value[:, :split])
        k, v = self._project(self.norm(x), self.gate_query_key_value[:, split:])

        distances = (lengths - 1)[:, None] - torch.arange(x.shape[1], device=x.device)
        bias = self.position_bias[distances.clamp(min=0)]
        times, next_times = sequences.times, sequences.next_times
        if self.time_bias is not None and times is not None and next_times is not None:
            now = next_times.gather(1, (lengths - 1)[:, None])
            bias = bias + self.time_bias[time_buckets(now - times)]

        q, k, v = (self._by_head(part).transpose(1, 2) for part in (q, k, v))
        weights = functional.silu(q @ k.transpose(2, 3) + bias[:, None, None])
        weights = weights * ((distances >= 0).to(x.dtype) * self.scale)[:, None, None]
        return self._finish(last, (weights @ v).reshape(-1, 1, self.width), gate).squeeze(1)

    def _project(self, normed: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        return functional.silu(normed @ weight).split(self.width, dim=-1)

    def _by_head(self, part: Tensor) -> Tensor:
        return part.reshape(part.shape[0], -1, self.heads, self.width // self.heads)

    def _finish(self, x: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
        return x + self.output(norm_gate_dropout(attended, gate, self.dropout, self.training))


class Hstu(Encoder):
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
        self.input = SequenceInput(items, width, max_length, event_types, dropout)
        self.blocks = nn.ModuleList(
            HstuBlock(width, heads, max_length, dropout, timed) for _ in range(blocks)
        )

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        return functional.normalize(self._encode(sequences, len(self.blocks)), dim=-1)

    def latest(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        final = self.blocks[-1]
        assert isinstance(final, HstuBlock)
        x = self._encode(sequences, len(self.blocks) - 1)
        return functional.normalize(final.latest(x, sequences), dim=-1)

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        return self.input.unit_vectors(items)

    def _encode(self, sequences: Sequences, blocks: int) -> Tensor:
        x = self.input(sequences)
        if blocks:
            layout = attention_layout(
                sequences.lengths, x.shape[1], sequences.times, sequences.next_times
            )
            for block in self.blocks[:blocks]:
                x = block(x, layout)
        return x
