"""A two-tower model's item ids, learned in dynamic tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rankline_contract.errors import ConfigError
from rankline_contract.keys import hash_values
from rankline_training.tables import DynamicEmbedding, TableConfig


class DynamicIds:
    """The model trains through the tables. It is evaluated and exported on a copy of them."""

    def __init__(
        self,
        model: Any,
        item_ids: Sequence[str],
        settings: Mapping[str, Any],
        seed: int,
        disk: Path,
        keep_rows: bool,
    ) -> None:
        """With `keep_rows`, the tables learn changes to the rows that the model has."""
        self.model, self.copy = model, model.ids.weight.requires_grad_(False)
        self.kept = self.copy.clone() if keep_rows else None
        config = TableConfig.from_paddle({"sparse_embedx_dim": self.copy.shape[1], **settings})
        if config.embedx_dim != self.copy.shape[1]:
            raise ConfigError("retrieval.width sets the width, so leave out sparse_embedx_dim.")
        dense = (key for key in settings if key.startswith(("dense_", "datanorm_")))
        unused = [key for key in dense if not any(n.startswith(f"{key} ") for n in config.notes)]
        self.notes = [*config.notes, *(f"{key} has no effect on two towers." for key in unused)]
        self.keys = hash_values("item", list(item_ids))[:, None]
        self.tables = DynamicEmbedding(config, None, [0], seed, sharing="sync", disk_folder=disk)
        self.tables.to(self.copy.device)

    def train(self, mode: bool) -> None:
        self.tables.train(mode)
        self.model.learning_ids = self._look_up if mode else None
        if not mode:
            self.tables.flush()
            self.copy.copy_(self.tables(self.keys)[1])
            if self.kept is not None:
                self.copy.add_(self.kept)
            self.tables.flush()

    def update(self, batch: Any) -> None:
        """Each use of an item counts as a clicked show."""
        self.tables.push(1.0, len(batch.all_targets))

    def save(self, folder: Path) -> None:
        self.tables.save(folder)

    def load(self, folder: Path) -> None:
        self.tables.load(folder)

    def _look_up(self, items: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.copy[items]
        rows = self.tables(self.keys[items.flatten().cpu().numpy()])[1].view(*items.shape, -1)
        return rows if self.kept is None else rows + self.kept[items]
