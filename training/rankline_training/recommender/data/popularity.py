"""Each item's popularity at a series of moments, counting only the events before each."""

from __future__ import annotations

import numpy as np

from rankline_contract.base.arrays import Arrays
from rankline_contract.catalogue.items import POPULARITY_FEATURES
from rankline_training.reading.strays import span

from .dataset import Dataset

_MOST_MOMENTS = 256
_MOST_CELLS = 2_000_000
# Trending, recent and all-time popularity forget at these half-lives, as shares of the log's span.
_HALF_LIVES = np.array([1 / 64, 1 / 16, np.inf])
_REPEAT_PRIOR_EVENTS = 5


def popularity_table(data: Dataset) -> Arrays:
    """The `moments` and `popularity` of a catalogue."""
    size = len(data.item_ids)
    order = data.is_target.nonzero()[0]
    order = order[data.clock[order].argsort(kind="stable")]
    clock, items, repeats = data.clock[order], data.items[order], data.is_repeat[order]
    first, last = (int(clock[0]), int(clock[-1])) if data.times is None else span(clock)
    half_lives = _HALF_LIVES * (last + 1 - first)
    # A lone late event must not make all the others old.
    aging = clock.clip(first, last)

    moments = np.unique([last + 1, int(clock[-1]) + 1])
    if data.times is not None:
        count = int(np.clip(_MOST_CELLS // size, 8, _MOST_MOMENTS))
        # A warm start asks only about the time of its new events, which may be a sliver of the log.
        fresh = clock[:0] if data.fresh is None else clock[data.fresh[order]]
        parts = (clock, fresh) if len(fresh) else (clock,)
        count //= len(parts)
        spread = (part[np.arange(count) * len(part) // count] for part in parts)
        moments = np.unique(np.concatenate((*spread, moments)))

    table = np.empty((len(moments), size, len(POPULARITY_FEATURES)), np.float16)
    counts, repeated = np.zeros((len(half_lives), size)), np.zeros(size)
    start, previous = 0, first
    for row, moment in zip(table, moments, strict=True):
        new = slice(start, clock.searchsorted(moment))
        now = min(max(moment, first), last + 1)
        for decayed, half_life in zip(counts, half_lives, strict=True):
            decayed *= 0.5 ** ((now - previous) / half_life)
            decayed += np.bincount(items[new], 0.5 ** ((now - aging[new]) / half_life), size)
        repeated += np.bincount(items[new], repeats[new], size)
        # Relative to the average item, so that a busy season and a longer log change nothing.
        row[:, :-1] = np.log1p(10 * counts / (counts.mean(1, keepdims=True) + 1e-9)).T
        row[:, -1] = repeated / (counts[-1] + _REPEAT_PRIOR_EVENTS)
        start, previous = new.stop, now
    return {"moments": moments.astype(np.int64), "popularity": table}
