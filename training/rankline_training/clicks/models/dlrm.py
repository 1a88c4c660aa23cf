"""DLRM (Naumov et al., 2019) for clicks, without its tables, which hand it their rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_kernels import dot_interaction
from rankline_kernels.ops.norm import dropout
from rankline_training.config.base import WEIGHT_BYTES, Depth, Width

from ..config import ClickRecipe
from .layers import NumberRamps, mlp
from .network import ClickNetwork


class DlrmRecipe(ClickRecipe):
    bottom: tuple[Width, ...] = (64,)
    """The hidden sizes of the bottom MLP, which reads the numeric features."""
    top: tuple[Width, ...] = (128, 64)
    """The hidden sizes of the top MLP, which reads the interactions."""
    interaction: Literal["dot", "cross"] = "dot"
    """How features interact: by the dot product of every pair, or by DCNv2's low-rank cross."""
    cross_layers: Depth = 3
    """With `interaction=cross`, the number of cross layers."""
    cross_rank: Width = 64
    """With `interaction=cross`, the rank of each cross layer."""

    def memory_needs(self) -> dict[str, int]:
        layers = (*pairwise((*self.bottom, self.width)), *pairwise((self.width, *self.top)))
        cross = 2 * self.cross_layers * self.cross_rank * self.width
        return super().memory_needs() | {
            "bottom, top or width": WEIGHT_BYTES * sum(a * b for a, b in layers),
            "cross_layers or cross_rank": WEIGHT_BYTES * cross * (self.interaction == "cross"),
        }


class _Cross(nn.Module):
    """DCNv2's low-rank cross (Wang et al., 2021): x ← x₀ · (U V x + b) + x."""

    def __init__(self, size: int, layers: int, rank: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(size, rank, bias=False), nn.Linear(rank, size))
            for _ in range(layers)
        )

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for layer in self.layers:
            x = torch.addcmul(x, first, layer(x))
        return x


class _CommonWidth(nn.Module):
    """Maps each feature's vector to the width that dot products need."""

    def __init__(self, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.maps = nn.ModuleList(
            nn.Identity() if own == width else nn.Linear(own, width, bias=False) for own in widths
        )

    def forward(self, vectors: Tensor) -> Tensor:
        parts = zip(self.maps, vectors.split(self.widths, 1), strict=True)
        return torch.cat([to_width(part) for to_width, part in parts], 1)


class ClickDlrm(ClickNetwork):
    """A logistic regression plus the deep part, which starts at zero and adds what it can.

    The labels share all but the last layer.
    """

    Config = DlrmRecipe

    def __init__(
        self,
        numbers: int,
        widths: Sequence[int],
        width: int,
        bottom: Sequence[int],
        top: Sequence[int],
        interaction: str,
        cross_layers: int,
        cross_rank: int,
        dropout: float,
        data_norm: dict[str, Any] | None,
        labels: int = 1,
    ) -> None:
        super().__init__()
        self.width, self.count, self.dropout = width, len(widths) + 1, dropout
        self.numbers = NumberRamps(numbers, data_norm)
        uniform = all(own == width for own in widths)
        self.common = nn.Identity() if uniform else _CommonWidth(widths, width)
        self.bottom = mlp(self.numbers.size, *bottom, width)
        self.cross, mixed = None, width + self.count * (self.count - 1) // 2
        if interaction == "cross":
            mixed = self.count * width
            self.cross = _Cross(mixed, cross_layers, cross_rank)
        self.top = mlp(mixed, *top)
        self.deep = nn.Linear([mixed, *top][-1], labels, bias=False)
        # The pairs also reach the logit directly, as in a factorisation machine.
        self.direct = nn.Parameter(torch.zeros(labels * mixed))
        self.wide = nn.Linear(self.numbers.size, labels)
        nn.init.zeros_(self.wide.weight)
        with torch.no_grad():
            self.deep.weight.mul_(0.1)

    def forward(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        numbers = self.numbers(numbers)
        summary = self.bottom(numbers)
        joined = torch.cat((summary, self.common(vectors).to(summary.dtype)), 1)
        if self.cross is not None:
            mixed = self.cross(joined)
        else:
            pairs = dot_interaction(joined.reshape(-1, self.count, self.width))
            mixed = torch.cat((summary, pairs), 1)
        mixed = dropout(mixed, self.dropout, self.training)
        direct = functional.linear(mixed, self.direct.view(self.deep.out_features, -1))
        return self.deep(self.top(mixed)).float() + direct + self.wide(numbers)

    def prepare(self, numbers: Tensor, click_rate: float) -> None:
        """Take the numbers' scale from the sample, and start by predicting the click rate."""
        self.numbers.fit(numbers)
        self.wide.bias.fill_(math.log(click_rate / (1 - click_rate)))
