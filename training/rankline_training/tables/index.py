"""Finds a key's row: open addressing in four bytes a slot.

A slot holds a row's number plus one. The bits that the number leaves free hold bits of the key's
hash, so a probe rarely has to read a row other than the one it wants.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import int64, uint64

from rankline_contract.errors import StorageError

from .compiled import AHEAD, helper, kernel, prefetch, spread
from .pool import Growing

_FULLEST, _ROOM = 0.8, 1.85
_MOST_ROWS = 1 << 31


class Index:
    def __init__(self) -> None:
        self.rebuild(None, 0)

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def find(self, heads: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1."""
        rows = np.empty(len(keys), np.int64)
        _find(self._slots, self._mask, heads, keys, rows)
        return rows

    def add(self, heads: np.ndarray, first: int, end: int) -> None:
        """Enter the last rows, whose keys are new."""
        if end > _FULLEST * len(self._slots):
            self.rebuild(heads, end)
        else:
            _enter(self._slots, self._mask, heads, first, end)

    def rebuild(self, heads: np.ndarray | None, count: int) -> None:
        if count > _MOST_ROWS:
            raise StorageError("The rows have outgrown one process. Train on more ranks.")
        # Rows hold their keys, so the old slots go before the new ones are written.
        self._slots = Growing(np.uint32, max(int(_ROOM * count), 64)).array
        self._mask = np.uint64((1 << len(self._slots).bit_length()) - 1)
        if count:
            _enter(self._slots, self._mask, heads, 0, count)


@helper
def _home(hashed: Any, size: Any) -> Any:
    return ((hashed >> uint64(32)) * size) >> uint64(32)


@kernel
def _find(slots: Any, mask: Any, heads: Any, keys: Any, rows: Any) -> None:
    size, tags, count = uint64(len(slots)), uint64(0xFFFFFFFF) & ~mask, len(keys)
    for place in range(count):
        if place + 2 * AHEAD < count:
            prefetch(slots, _home(spread(keys[place + 2 * AHEAD]), size))
        if place + AHEAD < count:
            hashed = spread(keys[place + AHEAD])
            at = _home(hashed, size)
            while slots[at] and (slots[at] ^ hashed) & tags and at + uint64(1) < size:
                at += uint64(1)
            prefetch(heads, int64(slots[at] & mask) - 1)
        hashed = spread(keys[place])
        at, row = _home(hashed, size), -1
        while slots[at]:
            candidate = (slots[at] & mask) - uint64(1)
            if not (slots[at] ^ hashed) & tags and heads[candidate].key == keys[place]:
                row = int64(candidate)
                break
            at = at + uint64(1) if at + uint64(1) < size else uint64(0)
        rows[place] = row


@kernel
def _enter(slots: Any, mask: Any, heads: Any, first: int, end: int) -> None:
    size = uint64(len(slots))
    for row in range(first, end):
        if row + AHEAD < end:
            prefetch(slots, _home(spread(heads[row + AHEAD].key), size))
        hashed = spread(heads[row].key)
        at = _home(hashed, size)
        while slots[at]:
            at = at + uint64(1) if at + uint64(1) < size else uint64(0)
        slots[at] = (hashed & ~mask) | uint64(row + 1)
