"""Item-to-item counts from a release's log: what follows each item, and what shares its basket."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..base.arrays import Arrays, as_float32
from ..base.ragged import Ragged, entries_of, find, summed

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


class Events(Protocol):
    items: np.ndarray
    times: np.ndarray | None


class Related(NamedTuple):
    """The rows of the latest items of one history or several, end to end."""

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
        return as_float32(self.strengths[:, BLEND]) * self.weights[1].take(self.sources)

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct items in index order, by their blend with the recent events."""
        return summed(self.items, self.terms())

    def features(self, candidates: np.ndarray) -> list[np.ndarray]:
        """[PAIR_FEATURES, candidates], for distinct candidates in index order."""
        found, slots = find(candidates, self.items)
        strengths = as_float32(self.strengths.take(found, axis=0)).T.copy()
        terms = self.weights.take(self.sources.take(found), axis=1)[:, None] * strengths
        return [np.bincount(slots, row, len(candidates)) for part in terms for row in part]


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

    def related(self, histories: Sequence[Events], firsts: np.ndarray | None = None) -> Related:
        """None may be empty. Each one's items are numbered from its own entry in `firsts`."""
        latest, ago = latest_steps(histories, self.source_events, self._baskets)
        entries, sources = entries_of(self._offsets, latest.items)
        weights = self._weights.take(ago, axis=1)
        weights /= np.add.reduceat(weights, latest.starts, axis=1).take(latest.rows, axis=1)
        items = self._items.take(entries).astype(np.intp)
        if firsts is not None:
            items += firsts.take(latest.rows).take(sources)
        return Related(items, self._strengths.take(entries, axis=0), sources, weights, latest.items)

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
    histories: Sequence[Events], count: int, baskets: bool
) -> tuple[Ragged, np.ndarray]:
    """Each one's latest items first, and how many steps ago each was. A basket is one step."""
    window = slice(None, -count - 1, -1)
    latest = Ragged([history.items[window] for history in histories])
    steps = np.arange(len(latest.items))
    if baskets:
        times = np.concatenate(
            [
                steps[:length] if h.times is None else h.times[window]
                for h, length in zip(histories, latest.lengths.tolist(), strict=True)
            ]
        )
        np.cumsum(times[1:] != times[:-1], out=steps[1:])
    return latest, steps - steps.take(latest.starts.take(latest.rows))
