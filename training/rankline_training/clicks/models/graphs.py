"""A click model with the inputs and outputs of a release."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .network import ClickNetwork


class DenseGraph(nn.Module):
    """For dynamic tables, which stay outside the graph."""

    def __init__(self, model: ClickNetwork) -> None:
        super().__init__()
        self.model = model

    def forward(self, numbers: Tensor, first_order: Tensor, vectors: Tensor) -> Tensor:
        return self.model.calibrated(numbers, first_order, vectors).sigmoid()[:, None]


class StaticGraph(nn.Module):
    """`table` holds each row's vector, then its first-order weight: one look-up finds both."""

    table: Tensor
    pooling: Tensor | None

    def __init__(self, dense: nn.Module, table: Tensor, slots: Sequence[int]) -> None:
        super().__init__()
        self.dense = dense
        self.register_buffer("table", table)
        pooling = functional.one_hot(torch.tensor(slots)).T.float().contiguous()
        self.register_buffer("pooling", pooling if len(pooling) < len(slots) else None)
        self.eval()

    def forward(self, numbers: Tensor, rows: Tensor) -> Tensor:
        found = functional.embedding(rows, self.table)
        if self.pooling is not None:
            found = self.pooling @ found
        return self.dense(numbers, found[:, :, -1], found[:, :, :-1].flatten(1))
