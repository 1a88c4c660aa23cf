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
        return self.model.label_heads.expected(self.model.calibrated(numbers, first_order, vectors))


class StaticGraph(nn.Module):
    """`table` holds each row's vector, then its first-order weights: one look-up finds all."""

    table: Tensor
    pooling: Tensor | None

    def __init__(self, dense: nn.Module, table: Tensor, slots: Sequence[int], width: int) -> None:
        super().__init__()
        self.dense, self.width = dense, width
        self.register_buffer("table", table)
        pooling = functional.one_hot(torch.tensor(slots)).T.float().contiguous()
        self.register_buffer("pooling", pooling if len(pooling) < len(slots) else None)
        self.eval()

    def forward(self, numbers: Tensor, rows: Tensor) -> Tensor:
        found = functional.embedding(rows, self.table)
        if self.pooling is not None:
            found = self.pooling @ found
        first_order = found[:, :, self.width :].transpose(1, 2).flatten(1)
        return self.dense(numbers, first_order, found[:, :, : self.width].flatten(1))
