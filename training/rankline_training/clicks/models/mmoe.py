"""MMoE (Ma et al., 2018): experts that all labels share, which each label mixes by its own gate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from rankline_kernels.ops.norm import dropout
from rankline_training.config.base import WEIGHT_BYTES, Depth, Width

from ..config import ClickRecipe
from .layers import NumberRamps, mlp
from .network import ClickNetwork

# New vectors are far smaller than standardised numbers, and an MLP would hardly notice them.
_VECTOR_SCALE = 6.0


class MmoeRecipe(ClickRecipe):
    experts: Depth = 4
    """The number of expert MLPs."""
    expert: Annotated[tuple[Width, ...], Field(min_length=1)] = (64, 32)
    """The hidden sizes of each expert."""
    tower: tuple[Width, ...] = (32,)
    """The hidden sizes of each label's tower."""

    def memory_needs(self) -> dict[str, int]:
        weights = sum(a * b for a, b in pairwise((self.width, *self.expert))) * self.experts
        weights += sum(a * b for a, b in pairwise((self.expert[-1], *self.tower)))
        return super().memory_needs() | {"experts, expert or tower": WEIGHT_BYTES * weights}


class Mmoe(ClickNetwork):
    """Like DLRM here, it starts as a logistic regression."""

    Config = MmoeRecipe

    def __init__(
        self,
        numbers: int,
        widths: Sequence[int],
        labels: int,
        experts: int,
        expert: Sequence[int],
        tower: Sequence[int],
        dropout: float,
        data_norm: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        self.numbers, self.dropout = NumberRamps(numbers, data_norm), dropout
        size, last = self.numbers.size + sum(widths), [*expert, *tower][-1]
        self.experts = nn.ModuleList(mlp(size, *expert) for _ in range(experts))
        self.gates = nn.Linear(size, labels * experts)
        self.towers = nn.ModuleList(mlp(expert[-1], *tower) for _ in range(labels))
        self.deep = nn.Parameter(torch.empty(labels, last).uniform_(-0.1, 0.1) / math.sqrt(last))
        self.wide = nn.Linear(self.numbers.size, labels)
        nn.init.zeros_(self.wide.weight)

    def forward(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        numbers = self.numbers(numbers)
        joined = dropout(
            torch.cat((numbers, vectors * _VECTOR_SCALE), 1), self.dropout, self.training
        )
        opinions = torch.stack([expert(joined) for expert in self.experts], 1)
        gates = self.gates(joined).reshape(-1, len(self.towers), len(self.experts)).softmax(2)
        mixed = zip(self.towers, (gates.to(opinions.dtype) @ opinions).unbind(1), strict=True)
        tops = torch.stack([tower(own) for tower, own in mixed], 1)
        return (tops * self.deep).sum(2) + self.wide(numbers)

    def prepare(self, numbers: Tensor, click_rate: float) -> None:
        self.numbers.fit(numbers)
        self.wide.bias.fill_(math.log(click_rate / (1 - click_rate)))
