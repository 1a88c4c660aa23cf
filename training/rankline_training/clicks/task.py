"""A click model as a task for the trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankline_contract.clicks.rows import RowSchema
from rankline_contract.clicks.scoring import own_vectors, widened

from ..config.registry import is_own
from ..fit.devices import sent
from ..fit.distributed import ranks
from ..fit.distributed.samplers import consecutive
from .config import ClickRecipe
from .data import Block, RowSource, Stream
from .data.data import ROWS_AT_ONCE
from .data.labels import options_by_label
from .embeddings.batch import ClickBatch
from .models.network import ClickNetwork


class Predictions(NamedTuple):
    """Both are [rows, labels]."""

    labels: np.ndarray
    outputs: np.ndarray


class ClickTask:
    """`ids` turns a block's keys into what `tables` looks up."""

    def __init__(
        self,
        model: ClickNetwork,
        tables: Any,
        ids: Callable[[np.ndarray], np.ndarray],
        rows: RowSource,
        recipe: ClickRecipe,
        schema: RowSchema,
    ) -> None:
        self.model, self.tables, self.ids, self.rows, self.recipe = model, tables, ids, rows, recipe
        self.schema, self.device, self.epoch = schema, model.calibration.device, 1
        options = options_by_label(list(schema.label_names), recipe.labels)
        self.weights = torch.tensor([each.weight for each in options], device=self.device)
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
        heads = self.model.label_heads
        heads.learns = self.epoch == 1
        losses = heads.losses(self._outputs(batch), sent(batch.labels, self.device))
        return (losses.sum(0) * self.weights).sum() / batch.total

    @torch.no_grad()
    def predict(self, rows: RowSource) -> Predictions:
        def work(start: int, stop: int) -> np.ndarray:
            batch = self.prepare(rows.read(start, stop))
            return np.column_stack((batch.labels.numpy(), self._outputs(batch).cpu().numpy()))

        self.model.eval()
        self.tables.eval()
        # Dynamic tables answer the other ranks' look-ups until all have flushed.
        finish = getattr(self.tables, "flush", lambda: None)
        return Predictions(*np.hsplit(consecutive(work, len(rows), ROWS_AT_ONCE, finish), 2))

    def _outputs(self, batch: ClickBatch) -> Tensor:
        first_order, vectors = (sent(values, self.device) for values in self.tables(batch.ids))
        if self.recipe.table == "dynamic":
            vectors = own_vectors(self.schema, vectors)
        if self.may_ignore_vectors:
            # The tables need a gradient for all that they gave.
            first_order = first_order + 0 * vectors[:, :1]
        return self.model.calibrated(sent(batch.numbers, self.device), first_order, vectors)
