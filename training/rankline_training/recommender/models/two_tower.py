"""Two towers over pooled embeddings. An item with no events is known by its attributes alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_contract.errors import ConfigError
from rankline_training.config.base import Factor
from rankline_training.fit.distributed import ranks
from rankline_training.fit.trainer import Trainer

from ..config import Retrieval
from ..data.dataset import Dataset
from .encoder import Encoder, NewItems, Sequences, appended
from .fused_ids import FusedIds

# The history is pooled once for each of these memories, in events.
_MEMORIES = (1.0, 8.0, 1e6)
_SPREAD = 0.1
_ATTRIBUTES_ALONE = 0.2


class _Tower(nn.Module):
    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.direct = nn.Linear(inputs, width)
        self.hidden = nn.Sequential(
            nn.Linear(inputs, 2 * width),
            nn.SiLU(),
            nn.Dropout(dropout),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(self.direct(x) + self.hidden(x), dim=-1)


def _table(rows: int, width: int, padding: int | None = None) -> nn.Embedding:
    table = nn.Embedding(rows, width, padding)
    with torch.no_grad():
        table.weight.mul_(_SPREAD)
    return table


class TwoTowerConfig(Retrieval):
    BY_CONTENT = True

    tables: dict[str, Any] | None = None
    """Train the item ids in dynamic tables, sharded over the processes. Give `{}`, or settings of
    dynamic tables. An item has no id vector until the table admits it."""
    fused_ids: bool | None = None
    """Update the id table by row-wise Adagrad within the backward pass, so that a step touches only
    its own rows. It needs a single process, and has no effect with `tables`. Automatic: true on one
    GPU."""
    id_rate: Factor = 0.02
    """Adagrad's learning rate for the id table, with `fused_ids`."""

    @property
    def items_are_costly(self) -> bool:
        return True


class TwoTower(Encoder):
    Config = TwoTowerConfig
    inputs = (*Encoder.inputs, "user_attributes")
    item_codes: Tensor
    has_events: Tensor

    def __init__(
        self,
        items: int,
        width: int,
        dropout: float,
        event_types: int,
        item_attributes: int,
        item_codes: int,
        user_codes: int,
    ) -> None:
        super().__init__()
        self.described = item_attributes > 0
        self.register_buffer("item_codes", torch.zeros(items, item_attributes, dtype=torch.int64))
        self.register_buffer("has_events", torch.ones(items, 1))
        self.ids = _table(items, width)
        self.learning_ids: Callable[[Tensor], Tensor] | None = None
        self.item_attributes = _table(item_codes, width, padding=0)
        self.user_attributes = _table(user_codes, width, padding=0)
        self.types = _table(event_types, width) if event_types else None
        self.dropout = nn.Dropout(dropout)
        self.item_tower = _Tower(width, width, 0.0)
        self.user_tower = _Tower(width * (len(_MEMORIES) + 1), width, dropout)

    def prepare(self, item_codes: Tensor, has_events: Tensor) -> None:
        self.item_codes.copy_(item_codes)
        self.has_events.copy_(has_events[:, None])

    def sparse_tables(self, config: Any, data: Dataset, trainer: Trainer) -> Any:
        if config.tables is None:
            alone = ranks.count() == 1
            if config.fused_ids and not alone:
                raise ConfigError("retrieval.fused_ids needs one rank. Leave it out.")
            is_default = alone and trainer.device.type == "cuda" and config.fused_ids is None
            return FusedIds(self, config.id_rate) if config.fused_ids or is_default else None
        # Only dynamic tables need Numba, which is slow to import.
        from .dynamic_ids import DynamicIds

        warm = data.fresh is not None
        return DynamicIds(self, data.item_ids, config.tables, trainer.seed, trainer.cold_rows, warm)

    def add_items(self, new: NewItems) -> None:
        if self.described:
            ids = torch.zeros(len(new.ids), self.ids.embedding_dim)
            new.warn_of_undescribed(int((~new.codes.any(1)).sum()))
        else:
            ids = new.estimate(self._describe(torch.arange(len(self.has_events))))
        self.item_codes = torch.cat((self.item_codes, new.codes))
        self.has_events = torch.cat((self.has_events, ids.any(1, keepdim=True).float()))
        self.ids = appended(self.ids, ids)

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        places = torch.arange(sequences.items.shape[1], device=sequences.items.device)
        return self._users(sequences, users, (places[:, None] - places)[None])

    def latest(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        places = torch.arange(sequences.items.shape[1], device=sequences.items.device)
        return self._users(sequences, users, sequences.lengths[:, None, None] - 1 - places)[:, 0]

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        if items is None:
            items = torch.arange(len(self.has_events), device=self.has_events.device)
        return self.item_tower(self._describe(items))

    def _users(self, sequences: Sequences, users: Tensor | None, ages: Tensor) -> Tensor:
        """`ages` [batch or 1, queries, width] counts the events between a query and each event."""
        events = self._describe(sequences.items)
        if self.types is not None:
            events = events * (1 + self.types(sequences.types))
        events = self.dropout(events)
        past, ages = ages >= 0, ages.clamp(min=0).to(events.dtype)
        pools = []
        for memory in _MEMORIES:
            weights = (ages / -memory).exp() * past
            pools.append(weights / weights.sum(2, keepdim=True) @ events)
        assert users is not None
        profile = self.user_attributes(users.long()).sum(1, keepdim=True)
        if self.training:
            # A request that brings its own history has no profile.
            profile = profile * (torch.rand_like(profile[:, :, :1]) >= _ATTRIBUTES_ALONE)
        return self.user_tower(torch.cat((*pools, profile.expand_as(pools[0])), dim=2))

    def _describe(self, items: Tensor) -> Tensor:
        known, ids = self.has_events[items], (self.learning_ids or self.ids)(items)
        if not self.described:
            return ids * known
        if self.training:
            known = known * (torch.rand_like(known) >= _ATTRIBUTES_ALONE)
        codes = self.item_codes[items]
        present = (codes > 0).sum(-1, keepdim=True).clamp(min=1).float()
        return ids * known + self.item_attributes(codes).sum(-2) / present.sqrt()
