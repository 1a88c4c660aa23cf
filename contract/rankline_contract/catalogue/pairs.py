"""Item-to-item counts from a release's log: what follows each item, and what shares its basket."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..base.arrays import Arrays

RELATIONS = ("blend", "next", "precedes", "together")
"""The columns of `pair_strengths`. The blend weighs all that follows, and the last two."""
BLEND, NEXT, PRECEDES, TOGETHER = range(len(RELATIONS))
PAIR_FEATURES = tuple(
    f"{relation}_{events}" for events in ("last", "recent", "any") for relation in RELATIONS
)
# Of a shared basket's worth, for an item that came just before or after.
_ADJACENT_WEIGHT = 0.1
_DAMPING_AT = 4
# A share of the average item's events, which keeps one chance meeting from looking like a bond.
_PRIOR_EVENTS = 0.05
# Up to so many indices for each one that is sought, a table of them all beats sorting or searching.
_DENSE = 16


class Related(NamedTuple):
    """The rows of a history's latest items, end to end."""

    items: np.ndarray
    strengths: np.ndarray
    """[entries, RELATIONS]"""
    sources: np.ndarray
    """The event whose row each entry is from."""
    weights: np.ndarray
    """[3, events]: what each counts for in the last step, among recent ones, and among all."""
    origins: np.ndarray
    """The item of each event."""

    def terms(self) -> np.ndarray:
        """What each entry adds to its item's score."""
        return self.strengths[:, BLEND] * self.weights[1].take(self.sources)

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct items in index order, by their blend with the recent events."""
        return summed(self.items, self.terms())

    def features(self, candidates: np.ndarray) -> np.ndarray:
        """[PAIR_FEATURES, candidates], for distinct candidates in index order."""
        size = len(candidates)
        found, slots = find(candidates, self.items)
        # Each entry's strengths move as one 16-byte value, which is far quicker than four.
        table = np.zeros((self.weights.shape[1], size * len(RELATIONS)), np.float32)
        strengths = self.strengths.take(found, axis=0).astype(np.float32)
        places = self.sources.take(found) * size + slots
        table.view(np.complex128).put(places, strengths.view(np.complex128))
        # Three products with a vector take half the time of one with so thin a matrix.
        sums = (self.weights[:, None] @ table).reshape(-1, size, len(RELATIONS))
        return sums.transpose(0, 2, 1).reshape(-1, size)


class Pairs:
    """A sparse matrix in compressed rows. Items that joined after training have no row."""

    def __init__(self, arrays: Arrays) -> None:
        self._offsets, self._items = arrays["pair_offsets"], arrays["pair_items"]
        self._strengths, self._baskets = arrays["pair_strengths"], bool(arrays["pair_baskets"][0])
        fading, self._damping = arrays["pair_fading"], float(arrays["pair_blend"][_DAMPING_AT])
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
        return Related(
            self._items.take(entries).astype(np.intp), strengths, sources, weights, items
        )

    def companions(
        self, items: np.ndarray, popularity: Callable[[np.ndarray], np.ndarray]
    ) -> Related:
        """With the cosine of two items' baskets in place of the blend, so popularity is no help."""
        entries, sources = entries_of(self._offsets, items)
        counts = np.expm1(self._strengths.take(entries, axis=0), dtype=np.float32)
        counts[:, NEXT:TOGETHER] *= _ADJACENT_WEIGHT
        kept = counts[:, NEXT:].any(1)
        paired, sources, counts = self._items.take(entries[kept]), sources[kept], counts[kept]
        own, others = popularity(items)[sources] + _PRIOR_EVENTS, popularity(paired) + _PRIOR_EVENTS
        counts[:, BLEND] = counts[:, NEXT:].sum(1) * others**self._damping / np.sqrt(own * others)
        return Related(paired, counts, sources, np.ones((3, len(items)), np.float32), items)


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


def find(distinct: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `items` are among the sorted `distinct` ones, and the place of each there."""
    if (end := int(distinct[-1]) + 2) < _DENSE**2 * len(items):
        table = np.zeros(end, np.int16)
        table[distinct] = np.arange(1, len(distinct) + 1)
        places = table.take(items, mode="clip")
        found = (places > 0).nonzero()[0]
        return found, places.take(found).astype(np.intp) - 1
    places = distinct.searchsorted(items)
    found = (distinct.take(places, mode="clip") == items).nonzero()[0]
    return found, places.take(found)


def summed(items: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct items in index order, and the sum of each one's terms."""
    if len(items) and items.max() < _DENSE * len(items):
        distinct = (np.bincount(items) > 0).nonzero()[0]
        return distinct.astype(np.int32), np.bincount(items, terms)[distinct].astype(terms.dtype)
    # Sorting with the places in the low bits is several times quicker than argsort.
    packed = np.sort(items.astype(np.int64) << 32 | np.arange(len(items)))
    items = packed >> 32
    starts = np.flatnonzero(items != np.concatenate(((-1,), items[:-1])))
    return items[starts].astype(np.int32), np.add.reduceat(terms.take(packed & 0xFFFFFFFF), starts)
