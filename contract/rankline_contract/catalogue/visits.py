"""Counts the visits that were posted after a release's log ended."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from ..base.times import CLOCK_SKEW_SECONDS
from .counts import Counts, stored_counts
from .items import MOST_NEW_ITEMS, Catalogue
from .trends import ALL_TIME, Trends, item_key

Visit = tuple[int, int, int, int, int | None, int, str | None]
"""When it was stored, in epoch microseconds; the key of its item, and of the visitor's item before
or 0; its time; when the visitor last came to that item; 1 if they have just arrived; its type."""

# Of items outside the catalogue, which may yet join it. Those seen longest ago are forgotten.
_MOST_WAITING = 1 << 16


class PostedCounts:
    def __init__(self, catalogue: Catalogue, timed: bool, log_read: float) -> None:
        """`log_read` is when training read its log, in epoch seconds."""
        self._catalogue, self._log_read = catalogue, log_read
        arrays = stored_counts(catalogue.arrays, timed)
        self._logged_until = float(arrays["counts_time"][1])
        self._first_waiting = catalogue.released + MOST_NEW_ITEMS
        self._counts = Counts(arrays, self._first_waiting + _MOST_WAITING, log_read)
        self._joined: dict[int, int] = {}
        self._waiting: OrderedDict[int, int] = OrderedDict()
        self._unused = iter(range(self._first_waiting, self._first_waiting + _MOST_WAITING))
        self._size = catalogue.released
        self.since = int(min(log_read, self._logged_until - CLOCK_SKEW_SECONDS) * 1e6)
        """No visit that was stored earlier counts."""
        self.newest = self._counts.time
        self.fresh_seconds = self._counts.fresh_seconds
        self.is_empty = True

    def add(self, visits: Sequence[Visit]) -> None:
        """At most 65,536. Those that the release's log can have held are passed over."""
        numbers = np.array([visit[:-1] for visit in visits], np.float64).reshape(-1, 6)
        is_new = (numbers[:, 0] > self._log_read * 1e6) | (numbers[:, 3] > self._logged_until)
        if not is_new.any():
            return
        _, keys, sources, times, earlier, arrives = numbers[is_new].T
        keys, sources = keys.astype(np.uint64), sources.astype(np.uint64)
        self._counts.add(self._rows(keys), times, earlier)
        if self._counts.transitions is not None:
            self._counts.transitions.add(sources, keys, times, earlier, arrives)
        self.newest, self.is_empty = max(self.newest, times.max()), False

    def visitors(self, item_id: str) -> int:
        """Of an item that the catalogue lacks."""
        row = self._waiting.get(item_key(item_id))
        return 0 if row is None else round(self._counts.later.counts[row, ALL_TIME])

    def take_new_items(self) -> bool:
        """Whether any have joined the catalogue since the last call."""
        items = range(self._size, len(self._catalogue))
        for item in items:
            self._joined[key := item_key(self._catalogue.ids[item])] = item
            if key in self._waiting:
                self._counts.later.move(self._waiting[key], item)
        self._size = items.stop
        return bool(items)

    def trends(self) -> Trends:
        """It takes time in proportion to the catalogue, and changes nothing."""
        return self._counts.trends(len(self._catalogue.available))

    def _rows(self, keys: np.ndarray) -> np.ndarray:
        rows = self._catalogue.find_keys(keys)
        others = (rows < 0).nonzero()[0]
        rows[others] = [self._row(key) for key in keys[others].tolist()]
        return rows

    def _row(self, key: int) -> int:
        if key in self._joined:
            return self._joined[key]
        if key in self._waiting:
            self._waiting.move_to_end(key)
        elif (row := next(self._unused, None)) is not None:
            self._waiting[key] = row
        else:
            self._waiting[key] = self._waiting.popitem(last=False)[1]
            self._counts.later.clear(self._waiting[key])
        return self._waiting[key]
