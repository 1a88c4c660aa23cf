"""A click model with the inputs and outputs of a release."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..embeddings.table_files import read_part
from ..run import ClickRun
from .building import slot_features
from .dlrm import ClickDlrm


class DenseGraph(nn.Module):
    """For dynamic tables, which stay outside the graph."""

    def __init__(self, model: ClickDlrm) -> None:
        super().__init__()
        self.model = model

    def forward(self, numbers: Tensor, first_order: Tensor, vectors: Tensor) -> Tensor:
        return self.model(numbers, first_order, vectors).sigmoid()[:, None]


class StaticGraph(nn.Module):
    """`table` holds each row's vector, then its first-order weight: one look-up finds both."""

    table: Tensor
    pooling: Tensor | None

    def __init__(self, model: ClickDlrm, table: Tensor, slots: Sequence[int]) -> None:
        super().__init__()
        self.dense = DenseGraph(model)
        self.register_buffer("table", table)
        pooling = functional.one_hot(torch.tensor(slots)).T.float().contiguous()
        self.register_buffer("pooling", pooling if len(pooling) < len(slots) else None)
        self.eval()

    @classmethod
    def of(cls, run: ClickRun) -> StaticGraph:
        table = torch.empty(run.vocabulary.size, run.recipe.width + 1)
        columns = {"vectors": table[:, :-1], "weights": table[:, -1:]}
        read_part(run.tables, columns, len(table), 0, 1)
        return cls(run.load_model(), table, slot_features(run.schema))

    def forward(self, numbers: Tensor, rows: Tensor) -> Tensor:
        found = functional.embedding(rows, self.table)
        if self.pooling is not None:
            found = self.pooling @ found
        return self.dense(numbers, found[:, :, -1], found[:, :, :-1].flatten(1))
