"""Counts which items come near each other in a history, and keeps each item's strongest pairs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import pairwise

import numpy as np

from rankline_contract.base.arrays import Arrays

from .dataset import Dataset

# What follows is counted in bands that start this many steps later. Two more columns come after.
_BAND_STARTS = np.array([1, 2, 4, 8])
_PRECEDES, _TOGETHER = len(_BAND_STARTS), len(_BAND_STARTS) + 1
_COLUMNS = _TOGETHER + 1
# An event is paired with this many others at most, so a huge basket costs no more than its size.
_LATER_EVENTS, _EARLIER_EVENTS, _EITHER_SIDE = 16, 8, 16
# Each item keeps its strongest pairs, as many as bound a request's work and a release's size.
_KEPT, _LEAST_KEPT, _PAIRS_A_REQUEST, _MOST_PAIRS = 100, 10, 2_048, 20_000_000
_EVENTS_AT_ONCE = 50_000


@dataclass(frozen=True)
class Blend:
    """How counts become strengths: ln(1 + count / (smoothing · popularity^damping))."""

    window: float = 0.5
    """Each band of later steps counts for this share of the one before."""
    precedes: float = 0.1
    together: float = 0.3
    smoothing: float = 1.0
    damping: float = 0.25
    fading: float = 0.6
    """Each step of a request's history counts for this share of the one after."""

    @classmethod
    def stored(cls, arrays: Arrays) -> Blend | None:
        return cls(*arrays["pair_blend"].tolist()) if "pair_blend" in arrays else None

    def strengths(self, counts: np.ndarray, popularity: np.ndarray) -> np.ndarray:
        """Of the blend, from [pairs, columns] and each target's events over the mean item's."""
        bands = self.window ** np.arange(len(_BAND_STARTS))
        weights = np.array((*bands, self.precedes, self.together), np.float32)
        return self.smoothed(counts @ weights, popularity)

    def smoothed(self, counts: np.ndarray, popularity: np.ndarray) -> np.ndarray:
        return np.log1p(counts / (self.smoothing * popularity**self.damping))


@dataclass(frozen=True)
class PairCounts:
    """Compressed rows: item i is paired with items[offsets[i] : offsets[i + 1]]."""

    offsets: np.ndarray
    items: np.ndarray
    counts: np.ndarray
    popularity: np.ndarray
    baskets: bool
    source_events: int
    """A request reads the rows of this many of its latest events."""

    @classmethod
    def of(cls, data: Dataset, baskets: bool, source_events: int) -> PairCounts:
        data, size = data.positive(), len(data.item_ids)
        events = np.bincount(data.items[data.is_target], minlength=size)
        popularity = ((events + 1) / (events.mean() + 1)).astype(np.float32)
        kept = min(max(_MOST_PAIRS // size, _LEAST_KEPT), _PAIRS_A_REQUEST // source_events, _KEPT)
        counted = (_counted(keys, size) for keys in _keys(data, baskets))
        parts = [_strongest(*part, popularity, kept) for part in counted]
        sources, items, counts = map(np.concatenate, zip(*parts, strict=True))
        offsets = sources.searchsorted(np.arange(size + 1))
        return cls(offsets, items.astype(np.int32), counts, popularity, baskets, source_events)

    def without(self, items: np.ndarray) -> PairCounts:
        """As if the log had never held these items."""
        known = np.ones(len(self.popularity), np.bool_)
        known[items] = False
        kept = known[self.items] & known.repeat(np.diff(self.offsets))
        offsets = np.append(0, kept.cumsum())[self.offsets]
        return replace(self, offsets=offsets, items=self.items[kept], counts=self.counts[kept])

    def arrays(self, blend: Blend) -> Arrays:
        """What a catalogue stores."""
        popularity = self.popularity[self.items]
        alone = blend.smoothed(self.counts[:, [0, _PRECEDES, _TOGETHER]], popularity[:, None])
        strengths = np.column_stack((blend.strengths(self.counts, popularity), alone))
        return {
            "pair_offsets": self.offsets,
            "pair_items": self.items,
            "pair_strengths": strengths.astype(np.float16, order="C"),
            "pair_baskets": np.array([self.baskets], np.uint8),
            "pair_fading": blend.fading ** np.arange(self.source_events),
            "pair_blend": np.array(astuple(blend)),
        }


def _keys(data: Dataset, baskets: bool) -> Iterator[np.ndarray]:
    """A number for each source, target and column that occurs, for a few sources at a time."""
    size, (starts, ends) = len(data.item_ids), data.steps(baskets)
    steps = (starts == np.arange(len(starts))).cumsum()
    columns = _BAND_STARTS.searchsorted(np.arange(_LATER_EVENTS + 1), "right") - 1
    by_item = data.items.argsort(kind="stable")
    sources = data.items[by_item]
    cuts = np.unique(sources.searchsorted(sources[_EVENTS_AT_ONCE::_EVENTS_AT_ONCE]))
    for low, high in pairwise((0, *cuts, len(by_item))):
        events = np.sort(by_item[low:high])
        users, start, end = data.users[events], starts[events], ends[events]
        spans = {
            None: (end, np.minimum(end + _LATER_EVENTS, data.offsets[users + 1])),
            _PRECEDES: (np.maximum(start - _EARLIER_EVENTS, data.offsets[users]), start),
            _TOGETHER: (
                np.maximum(events - _EITHER_SIDE, start),
                np.minimum(events + _EITHER_SIDE + 1, end),
            ),
        }
        keys = []
        for column, (first, stop) in spans.items():
            lengths = stop - first
            others = (stop - lengths.cumsum()).repeat(lengths) + np.arange(lengths.sum())
            source, target = data.items[events].repeat(lengths), data.items[others]
            kept = data.is_target[others] & ((source != target) | (column != _TOGETHER))
            own = column or columns[steps[others] - steps[events].repeat(lengths)]
            keys.append(((source.astype(np.int64) * size + target) * _COLUMNS + own)[kept])
        yield np.concatenate(keys)


def _counted(keys: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keys, times = np.unique(keys, return_counts=True)
    pairs, columns = np.divmod(keys, _COLUMNS)
    is_first = np.diff(pairs, prepend=-1) != 0
    counts = np.zeros((is_first.sum(), _COLUMNS), np.float32)
    counts[is_first.cumsum() - 1, columns] = times
    sources, items = np.divmod(pairs[is_first], size)
    return sources, items, counts


def _strongest(
    sources: np.ndarray, items: np.ndarray, counts: np.ndarray, popularity: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By the default blend, so that one count serves every blend that validation tries."""
    # The bits of positive floats sort as the floats do.
    bits = Blend().strengths(counts, popularity[items]).view(np.int32)
    order = ((sources << 32) - bits).argsort(kind="stable")
    kept = np.sort(order[np.arange(len(order)) - sources.searchsorted(sources) < most])
    return sources[kept], items[kept], counts[kept]
