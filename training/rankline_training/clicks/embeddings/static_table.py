"""One table for all features, of which a step touches only its batch's rows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankline_kernels import RowwiseAdagrad, embedding_bag, implementation
from rankline_training.fit.devices import sent
from rankline_training.fit.distributed import ranks

from ..config import ClickRecipe
from . import table_files, table_loops
from .batch import ClickBatch


def pool(values: Tensor, slot_features: Tensor, features: int) -> Tensor:
    """[batch, slots, width] to [batch, features, width], each feature's slots summed."""
    if len(slot_features) == features:
        return values
    pooled = values.new_zeros(len(values), features, values.shape[2])
    return pooled.index_add(1, slot_features, values)


def _from_all_ranks(*arrays: np.ndarray) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*ranks.gather(arrays), strict=True)]


class StaticTable(nn.Module):
    """Each row has a vector and each label's first-order weight, learned by row-wise Adagrad.

    Gradients are summed over the batch's samples, so the rate means the same at any batch size.
    It follows no schedule, or the ids that come late in an epoch would learn nothing.
    """

    def __init__(
        self,
        rows: int,
        slot_features: Sequence[int],
        labels: int,
        recipe: ClickRecipe,
        device: torch.device,
    ) -> None:
        super().__init__()
        width = recipe.width
        self.rows, self.features = rows, slot_features[-1] + 1
        self.slot_features = torch.tensor(slot_features, device=device)
        # NumPy asks Linux for huge pages, which make scattered rows quicker to reach.
        self.vectors, self.weights = (
            torch.from_numpy(np.empty((rows, size), np.float32)).to(device)
            for size in (width, labels)
        )
        self.adagrad = RowwiseAdagrad([self.vectors, self.weights], recipe.table_rate)
        self.by_kernels = device.type != "cpu" or implementation(device) == "triton"
        table_files.fill_new(self.columns(), rows, 0, 1, recipe.seed, recipe.table_damping or 1)

    def columns(self) -> table_files.Columns:
        return {
            "vectors": self.vectors,
            "weights": self.weights,
            "vector_squares": self.adagrad.squares_of(self.vectors),
            "weight_squares": self.adagrad.squares_of(self.weights),
        }

    def forward(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """First-order weights [batch, labels · features] and vectors [batch, features · width]."""
        with torch.no_grad():
            found = self._kernel_look_up(rows) if self.by_kernels else self._loop_look_up(rows)
        self._found = [values.requires_grad_(self.training) for values in found]
        return found[0].mT.flatten(1), found[1].flatten(1)

    def update(self, batch: ClickBatch) -> None:
        """Under torchrun each rank has the whole table, and applies every rank's gradients."""
        gradients: list[Any] = [values.grad for values in self._found]
        if self.by_kernels:
            self._kernel_update(batch.ids, gradients, batch.total)
        else:
            self._loop_update(batch.ids, gradients, batch.total)

    def save(self, folder: Path) -> None:
        if ranks.leads():
            table_files.write_part(folder, self.columns(), 0, 1)

    def load(self, folder: Path) -> None:
        table_files.read_part(folder, self.columns(), self.rows, 0, 1)

    def _kernel_look_up(self, rows: np.ndarray) -> list[Tensor]:
        ids = sent(rows, self.vectors.device)
        bags = (
            embedding_bag(table, ids, padding_idx=0, optimizer=self.adagrad)
            for table in (self.weights, self.vectors)
        )
        return [pool(values, self.slot_features, self.features) for values in bags]

    def _kernel_update(self, rows: np.ndarray, gradients: list[Tensor], scale: int) -> None:
        if ranks.count() > 1:
            rows, *parts = _from_all_ranks(rows, *(part.cpu().numpy() for part in gradients))
            gradients = [torch.from_numpy(part).to(self.vectors.device) for part in parts]
        torch.autograd.backward(self._kernel_look_up(rows), [part * scale for part in gradients])

    def _loop_update(self, rows: np.ndarray, gradients: list[Tensor], scale: int) -> None:
        first_order, pooled = (part.numpy() for part in gradients)
        sums = table_loops.sum_by_row(rows, self.slot_features.numpy(), pooled, first_order)
        if ranks.count() > 1:
            rows, pooled, first_order = (part[:, None] for part in _from_all_ranks(*sums))
            sums = table_loops.sum_by_row(rows, np.zeros(1, np.int64), pooled, first_order)
        for table, summed in zip((self.vectors, self.weights), sums[1:], strict=True):
            squares = self.adagrad.squares_of(table).numpy()
            table_loops.adagrad(
                table.numpy(), squares, sums[0], summed, float(scale), self.adagrad.lr
            )

    def _loop_look_up(self, rows: np.ndarray) -> list[Tensor]:
        first_order = np.zeros((len(rows), self.features, self.weights.shape[1]), np.float32)
        pooled = np.zeros((len(rows), self.features, self.vectors.shape[1]), np.float32)
        tables = self.vectors.numpy(), self.weights.numpy()
        table_loops.look_up(*tables, rows, self.slot_features.numpy(), pooled, first_order)
        return [torch.from_numpy(first_order), torch.from_numpy(pooled)]
