"""A click model as a task for the trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rankline_contract.clicks.scoring import widened

from ..config.registry import is_own
from ..fit.distributed import ranks
from ..fit.distributed.samplers import consecutive
from .config import ClickRecipe
from .data import Block, RowSource, Stream
from .embeddings.batch import ClickBatch
from .models.network import ClickNetwork

ROWS_AT_ONCE = 8_192


class Predictions(NamedTuple):
    labels: np.ndarray
    logits: np.ndarray


class ClickTask:
    """`ids` turns a block's keys into what `tables` looks up."""

    def __init__(
        self,
        model: ClickNetwork,
        tables: Any,
        ids: Callable[[np.ndarray], np.ndarray],
        rows: RowSource,
        recipe: ClickRecipe,
    ) -> None:
        self.model, self.tables, self.ids, self.rows, self.recipe = model, tables, ids, rows, recipe
        self.device = model.calibration.device
        self.may_ignore_vectors = is_own(recipe.model)

    def batches(self, random: np.random.Generator) -> Stream:
        assert self.recipe.batch_size is not None
        return Stream(
            self.rows,
            self.recipe.batch_size,
            seed=int(random.integers(2**32)),
            epoch=0,
            shuffle=self.recipe.shuffle,
            drop_last=self.recipe.drop_last,
            rank=ranks.rank(),
            ranks=ranks.count(),
            prepare=self.prepare,
        )

    def prepare(self, block: Block) -> ClickBatch:
        labels, numbers = torch.from_numpy(block.labels), torch.from_numpy(widened(block.numbers))
        return ClickBatch(labels, numbers, widened(self.ids(block.keys)), block.total)

    def loss(self, batch: ClickBatch) -> Tensor:
        labels = batch.labels.to(self.device)
        logits = self._logits(batch)
        total = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return total / batch.total

    @torch.no_grad()
    def predict(self, rows: RowSource) -> Predictions:
        def work(start: int, stop: int) -> np.ndarray:
            batch = self.prepare(rows.read(start, stop))
            return np.column_stack((batch.labels.numpy(), self._logits(batch).cpu().numpy()))

        self.model.eval()
        self.tables.eval()
        # Dynamic tables answer the other ranks' look-ups until all have flushed.
        finish = getattr(self.tables, "flush", lambda: None)
        return Predictions(*consecutive(work, len(rows), ROWS_AT_ONCE, finish).T)

    def _logits(self, batch: ClickBatch) -> Tensor:
        first_order, vectors = (values.to(self.device) for values in self.tables(batch.ids))
        if self.may_ignore_vectors:
            # The tables need a gradient for all that they gave.
            first_order = first_order + 0 * vectors[:, :1]
        return self.model.calibrated(batch.numbers.to(self.device), first_order, vectors)
