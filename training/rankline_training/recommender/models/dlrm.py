"""DLRM (Naumov et al., 2019) as the second stage: it scores each candidate on its own."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_contract.recommender.features import IS_NEW, PAIRS_AT
from rankline_kernels import dot_interaction, embedding_bag
from rankline_training.layers.standardise import Standardise

from .encoder import NewItems
from .ranker import Ranker


def _layers(*sizes: int) -> list[nn.Module]:
    return [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]


class DlrmRanker(Ranker):
    """One table holds the attributes of items and of users. Row 0 means missing.

    Rows for item ids would memorise what was popular in training. Only a ranker stored by a run of
    version 2 has them, and one from before the item-to-item counts has no linear term.
    """

    HOLDS_IN_BF16 = True
    item_rows: Tensor

    def __init__(
        self,
        features: int,
        items: int,
        item_attributes: int = 0,
        item_codes: int = 1,
        user_attributes: int = 0,
        user_codes: int = 1,
        width: int = 16,
        hidden: int = 64,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.dropout, self.has_ids = dropout, features <= IS_NEW
        self.first_user_row = item_codes + items * self.has_ids
        self.standardise = Standardise(features)
        item_columns = max(self.has_ids + item_attributes, 1)
        self.register_buffer("item_rows", torch.zeros(items, item_columns, dtype=torch.int64))
        self.table = nn.Embedding(self.first_user_row + user_codes, width, padding_idx=0)
        with torch.no_grad():
            self.table.weight.mul_(0.02)
        vectors = 1 + item_columns + max(user_attributes, 1)
        self.bottom = nn.Sequential(*_layers(features, hidden, width))
        self.top = nn.Sequential(
            *_layers(features + width + vectors * (vectors - 1) // 2, hidden, hidden // 2),
            nn.Linear(hidden // 2, 1),
        )
        self.linear = nn.Linear(features, 1, bias=False) if features > PAIRS_AT else None

    def prepare(self, features: Tensor, item_codes: Tensor) -> None:
        self.standardise.fit(features)
        self.describe(item_codes)

    def head_start(self, linear: Callable[[nn.Module], Tensor]) -> None:
        if self.linear is not None:
            self.linear.weight[0] = linear(self.standardise)
            nn.init.zeros_(self.top[-1].weight)  # type: ignore[arg-type]

    def describe(self, item_codes: Tensor) -> None:
        self.item_rows[:, self.item_rows.shape[1] - item_codes.shape[1] :] = item_codes

    def add_items(self, new: NewItems) -> None:
        rows = functional.pad(new.codes, (self.item_rows.shape[1] - new.codes.shape[1], 0))
        self.item_rows = torch.cat((self.item_rows, rows))
        if self.has_ids:
            # Their own rows are never read, but the table's size goes by the number of items.
            first, weight = self.first_user_row, self.table.weight
            parts = weight[:first], weight.new_zeros(len(rows), weight.shape[1]), weight[first:]
            self.table = nn.Embedding.from_pretrained(torch.cat(parts), freeze=False, padding_idx=0)
            self.first_user_row += len(rows)

    def forward(self, features: Tensor, items: Tensor, user_attributes: Tensor) -> Tensor:
        """[batch, candidates, features], [batch, candidates] and [batch, attributes] to scores."""
        dense = self.standardise(features).flatten(0, 1)
        user_rows = (user_attributes + self.first_user_row) * (user_attributes > 0)
        user_rows = user_rows[:, None].long().expand(-1, items.shape[1], -1)
        item_rows = self.item_rows[items.long()]
        if not self.has_ids:
            item_rows = item_rows * (features[:, :, IS_NEW : IS_NEW + 1] == 0)
        rows = torch.cat((item_rows, user_rows), dim=2).flatten(0, 1)
        if self.training:
            # Requests often come without a known user, and new items have no record.
            rows = rows * (torch.rand(rows.shape, device=rows.device) >= self.dropout)
        summary = self.bottom(dense)
        vectors = embedding_bag(self.table.weight, rows, padding_idx=0)
        pairs = dot_interaction(torch.cat((summary[:, None], vectors), dim=1))
        scores = self.top(torch.cat((dense, summary, pairs), dim=1))
        if self.linear is not None:
            scores = scores + self.linear(dense)
        return scores.reshape(-1, items.shape[1])
