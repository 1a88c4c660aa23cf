"""The items that pass each filter, kept for the filters that were used last."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Set

import numpy as np

from .attributes import ItemAttributes
from .conditions import Conditions
from .trends import Trends, leading

CACHE_BYTES = 64 << 20
# A filter is narrow if it keeps at most one item in this many. Its items are then listed too.
_NARROW = 8
# Generous sizes of the Python objects in an entry, and of each listed value's place in its sets.
_ENTRY_BYTES, _VALUE_BYTES = 2_000, 200


class Matches:
    """Of the offered items, available or not, so that stock can change and the cache stay."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask, self.count = mask, int(np.count_nonzero(mask))
        self.listed = mask.nonzero()[0] if self.count * _NARROW <= len(mask) else None
        self._ordered: tuple[weakref.ref[Trends], np.ndarray] | None = None

    def most_popular(self, trends: Trends, count: int) -> np.ndarray:
        """Those of a wide filter have other items among them."""
        if self.listed is None:
            return trends.top(count)
        if self._ordered is None or self._ordered[0]() is not trends:
            order = leading(trends.scores[self.listed], self.count)
            self._ordered = weakref.ref(trends), self.listed[order]
        return self._ordered[1][:count]


class FilterCache:
    def __init__(self, attributes: ItemAttributes, withdrawn: np.ndarray) -> None:
        self._attributes, self._withdrawn = attributes, withdrawn
        self._entries: OrderedDict[Conditions, tuple[Matches, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def matches(self, conditions: Conditions) -> Matches:
        with self._lock:
            if entry := self._entries.get(conditions):
                self._entries.move_to_end(conditions)
                return entry[0]
            matches = Matches(self._attributes.passing(conditions) & ~self._withdrawn)
            size = _most_bytes(conditions, matches)
            while self._entries and self._bytes + size > CACHE_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1][1]
            self._entries[conditions] = matches, size
            self._bytes += size
            return matches

    def forget(self, attributes: Set[str]) -> None:
        """Drop the filters that read any of `attributes`."""
        with self._lock:
            for conditions in list(self._entries):
                if any(condition.attribute in attributes for condition in conditions):
                    self._bytes -= self._entries.pop(conditions)[1]


def _most_bytes(conditions: Conditions, matches: Matches) -> int:
    size = matches.mask.nbytes + (0 if matches.listed is None else 2 * matches.listed.nbytes)
    for condition in conditions:
        size += _ENTRY_BYTES
        for values in filter(None, (condition.allowed, condition.refused)):
            size += sum(map(sys.getsizeof, values.texts))
            size += _VALUE_BYTES * (len(values.texts) + len(values.numbers))
    return size
