"""What is popular at one moment, and what visitors went on to from each item."""

from __future__ import annotations

import hashlib

import numpy as np

from ..base.arrays import Arrays
from .decay import DecayedCounts, weights

# The columns of a popularity table. A release of version 3 or older has the first four.
POPULARITY_FEATURES = (
    "trending",
    "recent_popularity",
    "popularity",
    "item_repeat_rate",
    "steady_popularity",
    "seasonal_popularity",
)
RECENT, ALL_TIME, REPEAT_RATE, SEASONAL = 1, 2, 3, 5
# Where recent counts are equal, or have faded away, the all-time ones decide.
_TIE_BREAK = 1e-6
_LEADERS = 1_024

_SLOT_BITS = 20
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_FADED = 0.01
ANY_ITEM, ARRIVAL = np.zeros(1, np.uint64), np.ones(1, np.uint64)
"""In place of an item's key: as a target, and as the source of those who have just arrived."""
AWAY_SECONDS = 1_800
"""After a longer pause, a visitor arrives anew."""


def item_key(item_id: str) -> int:
    """Stands for an item in the store's counts. Redis's Lua can compute it, and hold 52 bits."""
    return int(hashlib.sha1(item_id.encode(errors="surrogatepass")).hexdigest()[:13], 16)


class Transitions:
    """How many visitors went from one item straight to another, by the items' keys.

    Pairs share a table of fixed size. Chance collisions are noise that the ranker trains with.
    """

    def __init__(self, half_lives: np.ndarray) -> None:
        self._counts = DecayedCounts(1 << _SLOT_BITS, half_lives, np.float32)

    @classmethod
    def stored(cls, arrays: Arrays) -> Transitions | None:
        """None for a release that does not follow them."""
        if "transition_half_lives" not in arrays:
            return None
        transitions, slots = cls(arrays["transition_half_lives"]), arrays["transition_slots"]
        times = np.full(len(slots), arrays["counts_time"][0])
        transitions._counts.add(slots, times, arrays["transition_counts"])
        return transitions

    def to_arrays(self, time: float) -> Arrays:
        slots = self._counts.used()
        counts = self._counts.at(slots, time)
        left = counts.max(1) > _FADED
        return {
            "transition_half_lives": self._counts.half_lives,
            "transition_slots": slots[left].astype(np.int32),
            "transition_counts": counts[left].astype(np.float32),
        }

    def add(
        self,
        sources: np.ndarray,
        targets: np.ndarray,
        times: np.ndarray,
        earlier: np.ndarray,
        arrives: np.ndarray,
    ) -> None:
        """A source is 0 where the visitor had no other item before."""
        amounts = weights(times, earlier, self._counts.half_lives)
        events = np.append(sources.nonzero()[0], arrives.nonzero()[0])
        sources = np.append(sources[sources > 0], ARRIVAL.repeat(np.count_nonzero(arrives)))
        slots = np.append(_slots(sources, targets[events]), _slots(sources, ANY_ITEM))
        events = np.tile(events, 2)
        self._counts.add(slots, times[events], amounts[events])

    def between(self, sources: np.ndarray, targets: np.ndarray, time: float) -> np.ndarray:
        """[sources, targets, half_lives]. A target of ANY_ITEM gives each source's total."""
        return self._counts.at(_slots(sources[:, None], targets), time)


def _slots(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    mixed = (sources * _MIXERS[0] ^ targets) * _MIXERS[1]
    return (mixed >> np.uint64(64 - _SLOT_BITS)).astype(np.int64)


class Trends:
    """`table` is [items, POPULARITY_FEATURES], and `transitions` are read as of `time`."""

    def __init__(
        self, table: np.ndarray, transitions: Transitions | None = None, time: float = 0
    ) -> None:
        self.table, self.transitions, self.time = table, transitions, time
        self.scores = table[:, ALL_TIME].astype(np.float64) * _TIE_BREAK + table[:, RECENT]
        self._order = leading(self.scores, _LEADERS)

    def top(self, count: int) -> np.ndarray:
        """The most popular items first. Only a deep list sorts more than the leaders, and once."""
        if len(self._order) < min(count, len(self.scores)):
            self._order = leading(self.scores, 4 * count)
        return self._order[:count]

    def padded(self, rows: int) -> Trends:
        if rows <= len(self.table):
            return self
        table = np.pad(self.table, ((0, rows - len(self.table)), (0, 0)))
        return Trends(table, self.transitions, self.time)


def leading(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest scores, ties by place."""
    if count >= len(scores):
        return (-scores).argsort(kind="stable")
    least = np.partition(scores, -count)[-count]
    places = np.append((scores > least).nonzero()[0], (scores == least).nonzero()[0])[:count]
    return places[(-scores[places]).argsort(kind="stable")]
