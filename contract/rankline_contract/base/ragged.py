"""Lists of different lengths, end to end, and the set operations on them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

# Up to so many indices for each one that is sought, a table of them all beats sorting or searching.
_DENSE = 16


class Ragged:
    """A list of indices below `stride` for each row of a batch.

    With `keys`, the whole batch is one list over a longer range, in which rows never meet.
    """

    def __init__(self, lists: Sequence[np.ndarray], stride: int = 0) -> None:
        self.lengths = np.array(list(map(len, lists)))
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths
        self.rows = np.arange(len(lists)).repeat(self.lengths)
        self.items = np.concatenate(lists)
        self.keys = self.rows * stride + self.items


def by_row(
    keys: np.ndarray, values: np.ndarray, rows: int, stride: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each row's indices and values, from sorted keys."""
    firsts = np.arange(rows + 1) * stride
    edges = keys.searchsorted(firsts)
    items = keys - firsts[:-1].repeat(edges[1:] - edges[:-1])
    return [(items[start:end], values[start:end]) for start, end in pairwise(edges.tolist())]


def entries_of(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of all the entries of `rows`, and which of those each belongs to."""
    starts = offsets.take(rows, mode="clip")
    lengths = offsets.take(rows + 1, mode="clip") - starts
    owners = np.arange(len(rows)).repeat(lengths)
    return (starts + lengths - lengths.cumsum()).take(owners) + np.arange(len(owners)), owners


def find(distinct: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `items` are among the sorted `distinct` ones, and the place of each there."""
    if (end := int(distinct[-1]) + 2) < _DENSE**2 * len(items):
        table = np.zeros(end, np.min_scalar_type(len(distinct)))
        table[distinct] = np.arange(1, len(distinct) + 1)
        places = table.take(items, mode="clip")
        found = (places > 0).nonzero()[0]
        return found, places.take(found).astype(np.intp) - 1
    places = distinct.searchsorted(items)
    found = (distinct.take(places, mode="clip") == items).nonzero()[0]
    return found, places.take(found)


def summed(items: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct items in index order, and the sum of each one's terms."""
    if len(items) and (end := items.max() + 1) <= _DENSE * len(items):
        present = np.zeros(end, np.bool_)
        present[items] = True
        distinct = present.nonzero()[0]
        return distinct, np.bincount(items, terms).take(distinct).astype(terms.dtype)
    # Sorting with the places in the low bits is several times quicker than argsort.
    packed = np.sort(items.astype(np.int64) << 32 | np.arange(len(items)))
    items = packed >> 32
    is_first = items != np.concatenate(((-1,), items[:-1]))
    sums = np.bincount(is_first.cumsum() - 1, terms.take(packed & 0xFFFFFFFF))
    return items[is_first], sums.astype(terms.dtype)
