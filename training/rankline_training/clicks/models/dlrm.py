"""DLRM (Naumov et al., 2019) for clicks, without its tables, which hand it their rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rankline_kernels import dot_interaction
from rankline_kernels.ops.norm import dropout
from rankline_training.config.base import WEIGHT_BYTES, Depth, Width
from rankline_training.layers.standardise import Standardise
from rankline_training.tables import DataNorm, TableConfig

from ..config import ClickRecipe
from .network import ClickNetwork

_RAMPS = 8


class DlrmRecipe(ClickRecipe):
    bottom: tuple[Width, ...] = (64,)
    top: tuple[Width, ...] = (128, 64)
    interaction: Literal["dot", "cross"] = "dot"
    cross_layers: Depth = 3
    cross_rank: Width = 64

    def memory_needs(self) -> dict[str, int]:
        layers = (*pairwise((*self.bottom, self.width)), *pairwise((self.width, *self.top)))
        cross = 2 * self.cross_layers * self.cross_rank * self.width
        return super().memory_needs() | {
            "bottom, top or width": WEIGHT_BYTES * sum(a * b for a, b in layers),
            "cross_layers or cross_rank": WEIGHT_BYTES * cross * (self.interaction == "cross"),
        }


def _mlp(*sizes: int) -> nn.Sequential:
    pairs = pairwise(sizes)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU(True))))


class _NumberRamps(nn.Module):
    """Describes each number by its standard score, and by where it lies among its quantiles.

    A ramp rises from 0 to 1 between two quantiles (Gorishniy et al., 2022). A weighted sum of
    them can bend, which an MLP takes many more rows to learn.
    """

    slopes: Tensor
    offsets: Tensor
    means: Tensor

    def __init__(self, count: int, norm: nn.Module) -> None:
        """`norm` follows the standard scores as they drift."""
        super().__init__()
        self.standardise, self.norm, self.size = Standardise(count), norm, count * (1 + _RAMPS)
        for name in ("slopes", "offsets", "means"):
            self.register_buffer(name, torch.zeros(count * _RAMPS))

    def fit(self, sample: Tensor) -> None:
        self.standardise.fit(sample)
        edges = sample.quantile(torch.linspace(0, 1, _RAMPS + 1, device=sample.device), dim=0)
        gaps = edges.diff(dim=0).flatten()
        self.slopes.copy_(torch.where(gaps > 1e-2, 1 / gaps, 0))
        self.offsets.copy_(-edges[:-1].flatten() * self.slopes)
        self.means.copy_(self._ramps(sample).mean(0))

    def forward(self, numbers: Tensor) -> Tensor:
        scores = self.norm(self.standardise(numbers))
        return torch.cat((scores, self._ramps(numbers).sub_(self.means)), 1)

    def _ramps(self, numbers: Tensor) -> Tensor:
        return torch.cat([numbers] * _RAMPS, 1).mul_(self.slopes).add_(self.offsets).clamp_(0, 1)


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
    """A logistic regression plus the deep part, which starts at zero and adds what it can."""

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
    ) -> None:
        super().__init__()
        self.width, self.count, self.dropout = width, len(widths) + 1, dropout
        norm: nn.Module = nn.Identity()
        if data_norm is not None:
            norm = DataNorm(numbers, TableConfig.from_paddle(data_norm))
        self.numbers = _NumberRamps(numbers, norm)
        uniform = all(own == width for own in widths)
        self.common = nn.Identity() if uniform else _CommonWidth(widths, width)
        self.bottom = _mlp(self.numbers.size, *bottom, width)
        self.cross, mixed = None, width + self.count * (self.count - 1) // 2
        if interaction == "cross":
            mixed = self.count * width
            self.cross = _Cross(mixed, cross_layers, cross_rank)
        self.top = _mlp(mixed, *top)
        self.deep = nn.Linear([mixed, *top][-1], 1, bias=False)
        # The pairs also reach the logit directly, as in a factorisation machine.
        self.direct = nn.Parameter(torch.zeros(mixed))
        self.wide = nn.Linear(self.numbers.size, 1)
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
        deep = self.deep(self.top(mixed)).flatten().float() + mixed @ self.direct
        return deep + self.wide(numbers).flatten()

    def prepare(self, numbers: Tensor, click_rate: float) -> None:
        """Take the numbers' scale from the sample, and start by predicting the click rate."""
        self.numbers.fit(numbers)
        self.wide.bias.fill_(math.log(click_rate / (1 - click_rate)))
