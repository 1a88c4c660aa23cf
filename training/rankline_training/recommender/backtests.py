"""Stands up the release that a run would make of part of its log, to put held-out requests to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rankline_contract.base.arrays import Arrays
from rankline_contract.catalogue.items import NO_ITEMS, OFFERED, UNLEARNED

from .counting import Counting
from .data.dataset import Dataset
from .data.popularity import no_popularity
from .evaluation.backtest import Backtest
from .models.graphs import EagerEngine


@dataclass(frozen=True)
class Backtests:
    early: Dataset
    """The events before validation."""
    counting: Counting
    engine: Callable[[Arrays], EagerEngine]
    """Of the models as they stand, and a catalogue with these arrays."""
    is_live: bool
    """Whether the held-out events are later than all others, as posted ones are."""
    by_content: bool

    def unlearned(self, learned: Dataset) -> np.ndarray:
        """The items that a release trained on these events would lack."""
        is_new = np.full(len(learned.item_ids), self.is_live)
        is_new[learned.items] = False
        if self.by_content and learned.item_table is not None:
            listed = set(learned.item_table.ids)
            is_new &= [item_id not in listed for item_id in learned.item_ids]
        return is_new.nonzero()[0].astype(np.int32)

    def of(
        self,
        data: Dataset | None,
        learned: Dataset,
        unlearned: np.ndarray | None = None,
        unpaired: np.ndarray = NO_ITEMS,
    ) -> Backtest:
        """A release of the `learned` events, with the popularity of `data` as of each request.

        Without times, popularity ends before validation. Without `data`, there are no counts.
        """
        size, counting = len(learned.item_ids), self.counting
        arrays, timeline = no_popularity(size), counting.timeline(data) if data else None
        if timeline and learned.times is None:
            arrays, timeline = counting.timeline(self.early).arrays(), None
        unlearned = self.unlearned(learned) if unlearned is None else unlearned
        if data:
            pairs = counting.pairs(learned).without(np.append(unlearned, unpaired))
            arrays |= pairs.arrays(counting.blend)
        if len(unlearned):
            arrays[UNLEARNED] = unlearned
        if 0 < len(unlearned) < size:
            arrays[OFFERED] = np.setdiff1d(np.arange(size, dtype=np.int32), unlearned)
        eager = self.engine(arrays)
        eager.pipeline.catalogue.available[:] = True
        return Backtest(eager, timeline, self.is_live and timeline is not None)
