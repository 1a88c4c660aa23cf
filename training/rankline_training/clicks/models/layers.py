"""The layers that the click models share."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rankline_training.layers.standardise import Standardise
from rankline_training.tables import DataNorm, TableConfig

_RAMPS = 8


def mlp(*sizes: int) -> nn.Sequential:
    pairs = pairwise(sizes)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU(True))))


class NumberRamps(nn.Module):
    """Describes each number by its standard score, and by where it lies among its quantiles.

    A ramp rises from 0 to 1 between two quantiles (Gorishniy et al., 2022). A weighted sum of
    them can bend, which an MLP takes many more rows to learn.
    """

    slopes: Tensor
    offsets: Tensor
    means: Tensor

    def __init__(self, count: int, data_norm: dict[str, Any] | None) -> None:
        """A data norm with these settings follows the standard scores as they drift."""
        super().__init__()
        norm: nn.Module = nn.Identity()
        if data_norm is not None:
            norm = DataNorm(count, TableConfig.from_paddle(data_norm))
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
