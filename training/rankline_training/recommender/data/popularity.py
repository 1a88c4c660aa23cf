"""Plays a log into the counts that a gateway keeps, to see them as they stood at any moment."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from rankline_contract.base.arrays import Arrays
from rankline_contract.catalogue.counts import SEVERAL_VISITORS, UNTIMED_HALF_LIVES, Counts
from rankline_contract.catalogue.trends import (
    ALL_TIME,
    AWAY_SECONDS,
    POPULARITY_FEATURES,
    RECENT,
    item_key,
)
from rankline_contract.recommender.history import LOCAL, POSTED, ZONE_REACH
from rankline_contract.recommender.matching import DAY
from rankline_contract.recommender.query import EARLIEST_TIME

from ...reading.strays import span
from .dataset import Dataset

_MOST_MOMENTS = 256
_MOST_CELLS = 2_000_000
_REPEAT_PRIOR_EVENTS = 5
# Multiples of the recent half-life.
_TRANSITION_HALF_LIVES = np.array([1.0, 16.0])


def no_popularity(items: int) -> Arrays:
    """For a catalogue whose trends are set from outside, or are not read."""
    table = np.zeros((1, items, len(POPULARITY_FEATURES)), np.float16)
    return {"moments": np.array([EARLIEST_TIME]), "popularity": table}


class Timeline:
    def __init__(self, data: Dataset, half_lives: np.ndarray, transitions: bool) -> None:
        self.data, self._half_lives = data, half_lives
        events = data.is_target.nonzero()[0]
        self._events = events = events[data.clock[events].argsort(kind="stable")]
        self._clock, self._items = data.clock[events], data.items[events]
        self._first, self._last = self._span()
        # A lone late event must not make all the others old.
        self._times = self._clock.clip(self._first, self._last)

        pairs = data.users[events].astype(np.int64) * len(data.item_ids) + self._items
        by_pair = pairs.argsort(kind="stable")
        again = (np.diff(pairs[by_pair]) == 0).nonzero()[0]
        self._earlier = np.full(len(events), np.nan)
        self._earlier[by_pair[again + 1]] = self._times[by_pair[again]]

        self._keys = None
        if transitions:
            self._keys = np.fromiter(map(item_key, data.item_ids), np.uint64)
            is_first, before = events == data.offsets[data.users[events]], data.items[events - 1]
            self._sources = self._keys[before] * (~is_first & (before != self._items))
            self._arrives = is_first | (self._clock - data.clock[events - 1] > AWAY_SECONDS)

    def passing(self, moments: Iterable[int], export: float = math.inf) -> Iterator[Counts]:
        """The counts of the events before each moment. From `export` on, those count as posted."""
        size, done = len(self.data.item_ids), 0
        counts, (totals, repeats) = Counts(self._empty(), size), np.zeros((2, size))
        for moment in moments:
            if counts.time < (until := min(moment, export, self._last + 1)) or moment <= export:
                new = self._add(counts, done, min(moment, export))
                counts.settle(max(until, self._first))
                totals += np.bincount(self._items[new], minlength=size)
                repeats += np.bincount(self._items[new], self._repeats(new), size)
                counts.repeat_rates, done = repeats / (totals + _REPEAT_PRIOR_EVENTS), new.stop
            done = self._add(counts, done, moment).stop
            yield counts

    def arrays(self) -> Arrays:
        """What a catalogue stores: popularity at a series of moments, and the last counts."""
        data, moments = self.data, self._moments()
        tables: list[np.ndarray] = []
        for counts in self.passing(moments):
            if len(tables) == len(moments) - 1:
                counts.settled = counts.settled.astype(np.float32)
            tables.append(counts.trends(len(data.item_ids)).table)
        arrays = {
            "moments": moments.astype(np.int64),
            "popularity": np.stack(tables),
            "counts": counts.settled,
            "counted_items": np.array([len(data.item_ids)]),
            "half_lives": UNTIMED_HALF_LIVES,
            "counts_time": np.array([np.nan, np.inf]),
        }
        if data.times is not None:
            arrays["half_lives"] = self._half_lives
            arrays["counts_time"] = np.array([counts.time, self._logged_until()], np.float64)
        return arrays | (counts.transitions.to_arrays(counts.time) if counts.transitions else {})

    def _span(self) -> tuple[int, int]:
        if self.data.times is None:
            return int(self._clock[0]), int(self._clock[-1])
        first, last = span(self._clock)
        # As in the gateway, several visitors of one item show that time has moved on.
        late = self._events[(self._clock > last) & (self.data.origins[self._events] == POSTED)]
        visits = np.unique(np.column_stack((self.data.items[late], self.data.users[late])), axis=0)
        is_busy = np.bincount(visits[:, 0])[self.data.items[late]] >= SEVERAL_VISITORS
        return first, int(self.data.clock[late[is_busy]].max(initial=last))

    def _logged_until(self) -> int:
        """The latest that a posted copy of any event can be, whatever the log's zone or grain."""
        times, origins = self.data.clock, self.data.origins
        is_date = (origins != POSTED) & (times % DAY == 0)
        return int((times + ZONE_REACH * (origins == LOCAL) + DAY * is_date).max())

    def _moments(self) -> np.ndarray:
        data, clock = self.data, self._clock
        moments = np.unique([self._last + 1, int(clock[-1]) + 1])
        if data.times is None:
            return moments
        # A warm start asks only about the time of its new events, which may be a sliver of the log.
        fresh = clock[:0] if data.fresh is None else clock[data.fresh[self._events]]
        parts = (clock, fresh) if len(fresh) else (clock,)
        count = int(np.clip(_MOST_CELLS // len(data.item_ids), 8, _MOST_MOMENTS)) // len(parts)
        spread = (part[np.arange(count) * len(part) // count] for part in parts)
        return np.unique(np.concatenate((*spread, moments)))

    def _empty(self) -> Arrays:
        size = len(self.data.item_ids)
        arrays = no_popularity(size) | {
            "counts": np.zeros((size, len(self._half_lives))),
            "counted_items": np.array([size]),
            "half_lives": self._half_lives,
            "counts_time": np.array([self._first]),
        }
        if self._keys is not None:
            arrays["transition_half_lives"] = self._half_lives[RECENT] * _TRANSITION_HALF_LIVES
            arrays["transition_slots"] = np.empty(0, np.int32)
            arrays["transition_counts"] = np.empty((0, len(_TRANSITION_HALF_LIVES)))
        return arrays

    def _add(self, counts: Counts, start: int, moment: float) -> slice:
        new = slice(start, max(int(self._clock.searchsorted(moment)), start))
        if new.stop > start:
            items, times, earlier = self._items[new], self._times[new], self._earlier[new]
            counts.add(items, times, earlier)
            if counts.transitions is not None and self._keys is not None:
                pairs = self._sources[new], self._keys[items]
                counts.transitions.add(*pairs, times, earlier, self._arrives[new])
        return new

    def _repeats(self, events: slice) -> np.ndarray:
        return self.data.is_repeat[self._events[events]]


def joined(counts: Counts) -> np.ndarray:
    """A mask of the items that posted events would have brought into a catalogue."""
    return counts.later.counts[:, ALL_TIME] >= SEVERAL_VISITORS
