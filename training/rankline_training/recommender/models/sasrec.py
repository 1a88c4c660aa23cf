"""SASRec (Kang and McAuley, 2018): a causal Transformer over the history."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

from .encoder import AttentionConfig, SequenceEncoder, SequenceInput, Sequences


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        shape = (x.shape[0], -1, 3, self.heads, self.width // self.heads)
        q, k, v = self.query_key_value(x).reshape(shape).permute(2, 0, 3, 1, 4).unbind(0)
        # Padding lies to the right, so the causal mask hides it from every real position.
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class SasRecConfig(AttentionConfig):
    # It drops twice in each block.
    MOST_DROPOUT = 0.35


class SasRec(SequenceEncoder):
    Config = SasRecConfig

    def __init__(
        self,
        items: int,
        width: int,
        blocks: int,
        heads: int,
        max_length: int,
        dropout: float,
        event_types: int,
    ) -> None:
        super().__init__()
        self.input = SequenceInput(items, width, max_length, event_types, dropout)
        self.blocks = nn.Sequential(
            *(_Block(width, heads, dropout) for _ in range(blocks)), nn.LayerNorm(width)
        )

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        return functional.normalize(self.blocks(self.input(sequences)), dim=-1)
