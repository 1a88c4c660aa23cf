"""Queries whose candidates and features are made together, in whole-batch operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..base.ragged import Ragged, by_row, summed
from ..catalogue.items import Catalogue
from ..catalogue.pairs import Pairs
from .order import Scored
from .query import Query
from .selection import Retrieved

# The arrays of more would outgrow a core's cache.
_ROWS = 16


class Batch:
    """Of queries that have a history. `places` are theirs among all that were asked."""

    def __init__(
        self, rows: Sequence[tuple[int, Query, Retrieved]], stride: int, pairs: Pairs | None
    ) -> None:
        self.places, self.queries, self.found = zip(*rows, strict=True)
        self.stride = stride
        self.histories = Ragged([query.history.items for query in self.queries], stride)
        self.answered = np.array([retrieved.answered for retrieved in self.found])
        self.related = None
        """What the item-to-item counts have on the rows that retrieval answered, by their keys."""
        if pairs and len(answered := self.answered.nonzero()[0]):
            histories = [self.queries[row].history for row in answered]
            self.related = pairs.related(histories, answered * stride)

    def __len__(self) -> int:
        return len(self.queries)

    def own(self) -> list[Scored]:
        """Each row's distinct items, scored by their events, of which later ones count more."""
        past = self.histories
        places = np.arange(1.0, len(past.rows) + 1) - past.starts.take(past.rows)
        return by_row(*summed(past.keys, places), len(self), self.stride)

    def paired(self) -> Sequence[Scored | None]:
        if self.related is None:
            return [None] * len(self)
        return by_row(*self.related.scored(), len(self), self.stride)


def batches(
    queries: Sequence[Query],
    found: Sequence[Retrieved | None],
    catalogue: Catalogue,
    pairs: Pairs | None,
) -> Iterator[Batch]:
    rows = [(place, queries[place], each) for place, each in enumerate(found) if each]
    for start in range(0, len(rows), _ROWS):
        yield Batch(rows[start : start + _ROWS], len(catalogue.available), pairs)
