"""Item-to-item counts from a release's log: what follows each item, and what shares its basket."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..base.arrays import Arrays

RELATIONS = ("blend", "next", "precedes", "together")
"""The columns of `pair_strengths`. The blend weighs all that follows, and the last two."""
PAIR_FEATURES = tuple(
    f"{relation}_{events}" for events in ("last", "recent", "any") for relation in RELATIONS
)


class Related(NamedTuple):
    """The rows of a history's latest items, end to end."""

    items: np.ndarray
    strengths: np.ndarray
    """[entries, RELATIONS]"""
    sources: np.ndarray
    """The event whose row each entry is from."""
    weights: np.ndarray
    """[3, events]: what each counts for in the last step, among recent ones, and among all."""

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct items in index order, by their blend with the recent events."""
        # Sorting with the places in the low bits is several times quicker than argsort.
        packed = np.sort(self.items.astype(np.int64) << 32 | np.arange(len(self.items)))
        items, terms = packed >> 32, self.strengths[:, 0] * self.weights[1].take(self.sources)
        starts = np.flatnonzero(items != np.concatenate(((-1,), items[:-1])))
        scores = np.add.reduceat(terms.take(packed & 0xFFFFFFFF), starts)
        return items[starts].astype(np.int32), scores

    def features(self, candidates: np.ndarray) -> np.ndarray:
        """[PAIR_FEATURES, candidates], for distinct candidates in index order."""
        events, size = self.weights.shape[1], len(candidates)
        slots = candidates.searchsorted(self.items)
        found = (candidates.take(slots, mode="clip") == self.items).nonzero()[0]
        table = np.zeros((events, len(RELATIONS), size), np.float32)
        table[self.sources[found], :, slots[found]] = self.strengths.take(found, axis=0)
        return (self.weights @ table.reshape(events, -1)).reshape(-1, size)


class Pairs:
    """A sparse matrix in compressed rows. Items that joined after training have no row."""

    def __init__(self, arrays: Arrays) -> None:
        self._offsets, self._items = arrays["pair_offsets"], arrays["pair_items"]
        self._strengths, self._baskets = arrays["pair_strengths"], bool(arrays["pair_baskets"][0])
        fading = arrays["pair_fading"]
        self.source_events = len(fading)
        """A request reads the rows of this many of its latest events."""
        ago = np.arange(len(fading))
        self._weights = np.array((ago == 0, fading, ago >= 0), np.float32)

    @classmethod
    def stored(cls, arrays: Arrays) -> Pairs | None:
        return cls(arrays) if "pair_offsets" in arrays else None

    def lacks(self, items: np.ndarray) -> np.ndarray:
        return self._offsets.take(items, mode="clip") == self._offsets.take(items + 1, mode="clip")

    def related(self, items: np.ndarray, times: np.ndarray | None) -> Related:
        """For a history that is not empty."""
        items, ago = latest_steps(items, times if self._baskets else None, self.source_events)
        entries, sources = entries_of(self._offsets, items)
        weights = self._weights.take(ago, axis=1)
        weights /= weights.sum(1, keepdims=True)
        strengths = self._strengths.take(entries, axis=0)
        return Related(self._items.take(entries), strengths, sources, weights)


def latest_steps(
    items: np.ndarray, times: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The latest items first, and how many steps ago each was. Equal `times` are one step."""
    items = items[: -count - 1 : -1]
    if times is None:
        return items, np.arange(len(items))
    times = times[: -count - 1 : -1]
    return items, np.concatenate(((0,), times[1:] != times[:-1])).cumsum()


def entries_of(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of all the entries of `rows`, and which of those each belongs to."""
    starts = offsets.take(rows, mode="clip")
    lengths = offsets.take(rows + 1, mode="clip") - starts
    owners = np.arange(len(rows)).repeat(lengths)
    return (starts + lengths - lengths.cumsum()).repeat(lengths) + np.arange(len(owners)), owners
