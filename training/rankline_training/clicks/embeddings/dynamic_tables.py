"""Dynamic tables as the trainer drives them."""

from __future__ import annotations

from rankline_training.tables.embedding import DynamicEmbedding

from .batch import ClickBatch


class DynamicTables(DynamicEmbedding):
    def train(self, mode: bool = True) -> DynamicTables:
        """A round's waiting pushes are applied before it is validated."""
        if self.training and not mode:
            self.flush()
        return super().train(mode)

    def update(self, batch: ClickBatch) -> None:
        self.push(batch.labels[:, 0] != 0, batch.total)
