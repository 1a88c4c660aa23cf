"""HSTU (Zhai et al., 2024), with relative position and time bias."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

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
from rankline_training.fit.trainer import Trainer

from ..data.dataset import Dataset
from .channel_block import ChannelBlock, ChannelLayout
from .encoder import (
    INITIAL_SPREAD,
    AttentionConfig,
    SequenceEncoder,
    SequenceInput,
    Sequences,
    at_last,
)

# SiLU of this is exactly zero in float32, whatever score is added to it.
_MASKED = -1e9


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

    def for_serving(self) -> nn.Module:
        return _ServingBlock(self)


class HstuConfig(AttentionConfig):
    KEPT = (*AttentionConfig.KEPT, "channels")
    AUTOMATIC = (*AttentionConfig.AUTOMATIC, "channels")

    channels: bool | None = None
    """Give content, position and time an attention channel each, as in FuXi-alpha. With false it is
    the HSTU of the paper, which adds position and time as biases and is quicker to serve.
    Automatic: true for a new model, while a trained one stays as it is."""

    def epoch_share(self, events: int) -> float:
        """With channels, a long log is learned in few passes."""
        return 1.0 if self.channels is False else min((300_000 / events) ** 0.45, 1.0)

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if value is not None}


class Hstu(SequenceEncoder):
    Config: ClassVar[Any] = HstuConfig
    HOLDS_IN_BF16 = True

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
        channels: bool = False,
    ) -> None:
        super().__init__()
        self.timed, self.channels = timed, channels
        block = ChannelBlock if channels else HstuBlock
        self.input = SequenceInput(items, width, max_length, event_types, dropout, timed)
        self.blocks = nn.ModuleList(
            block(width, heads, max_length, dropout, timed) for _ in range(blocks)
        )

    @classmethod
    def untrained(
        cls, config: Any, data: Dataset, trainer: Trainer, build: Callable[..., Any]
    ) -> Hstu:
        return build(channels=config.channels is not False)

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        x = self.input(sequences)
        layout = (
            ChannelLayout.of(sequences)
            if self.channels
            else attention_layout(
                sequences.lengths, x.shape[1], sequences.times, sequences.next_times
            )
        )
        for block in self.blocks:
            x = block(x, layout)
        return functional.normalize(x, dim=-1)

    def for_serving(self) -> nn.Module:
        return ServingHstu(self.input, self.blocks)


class _ServingBlock(nn.Module):
    bias: Tensor
    gate: Tensor
    query: Tensor
    key: Tensor
    value: Tensor

    def __init__(self, block: HstuBlock) -> None:
        super().__init__()
        self.block = block
        weights = block.gate_query_key_value.detach().split(block.width, dim=1)
        for name, weight in zip(("gate", "query", "key", "value"), weights, strict=True):
            self.register_buffer(name, weight.contiguous())
        places = torch.arange(len(block.position_bias), device=block.position_bias.device)
        distances = places[:, None] - places
        bias = block.position_bias.detach()[distances.clamp(min=0)]
        self.register_buffer("bias", bias.masked_fill(distances < 0, _MASKED))

    def forward(
        self, x: Tensor, asking: Tensor, rows: Callable[[Tensor], Tensor], buckets: Tensor | None
    ) -> Tensor:
        """The outputs for `asking`: all positions of `x`, or the last. `rows` fits a mask."""
        block, bias = self.block, rows(self.bias)
        if block.time_bias is not None and buckets is not None:
            # ONNX Runtime gathers elements several times faster than rows of length one.
            bias = bias + block.time_bias.gather(0, buckets.flatten()).view_as(buckets)
        normed = block.norm(x)
        asker = normed if asking is x else block.norm(asking)
        q, gate = functional.silu(asker @ self.query), functional.silu(asker @ self.gate)
        k, v = functional.silu(normed @ self.key), functional.silu(normed @ self.value)
        if block.heads == 1:
            attended = functional.silu(q @ k.transpose(1, 2) + bias) @ v
        else:
            q, k, v = (block.by_head(part).transpose(1, 2) for part in (q, k, v))
            weights = functional.silu(q @ k.transpose(2, 3) + bias.unsqueeze(-3))
            attended = (weights @ v).transpose(1, 2).flatten(2)
        return asking + block.output(gate * block.norm(attended * block.scale))


class ServingHstu(nn.Module):
    """A trained HSTU, rearranged to answer for the last position with the fewest operations.

    The position bias and the causal mask become one matrix that a request only slices, and the
    last block computes a single row of attention.
    """

    def __init__(self, embedding: SequenceInput, blocks: Iterable[Any]) -> None:
        super().__init__()
        self.input = embedding
        self.blocks: Any = nn.ModuleList(block.for_serving() for block in blocks)

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        x, last = self.input(sequences), (sequences.lengths - 1)[:, None]
        width, times, next_times = x.shape[1], sequences.times, sequences.next_times
        *earlier, final = self.blocks
        buckets = last_buckets = None
        if times is not None and next_times is not None:
            last_buckets = time_buckets(next_times.gather(1, last) - times)[:, None]
            if earlier:
                buckets = time_buckets(next_times[:, :, None] - times[:, None])
        for block in earlier:
            x = block(x, x, lambda square: square[:width, :width], buckets)
        asking = at_last(x, sequences.lengths)
        user = final(x, asking, lambda square: square[last][:, :, :width], last_buckets)
        return functional.normalize(user.flatten(1), dim=-1)
