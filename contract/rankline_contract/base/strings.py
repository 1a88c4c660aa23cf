"""Distinct strings held in three arrays, so that opening builds nothing and workers share them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np

from .arrays import Arrays

_FREE = -1


def pack_strings(texts: Sequence[str], prefix: str) -> Arrays:
    """The UTF-8 bytes, where each string starts, and a hash table with linear probing."""
    encoded = [text.encode() for text in texts]
    last = (1 << (2 * len(encoded)).bit_length()) - 1
    slots = [_FREE] * (last + 1)
    for position, text in enumerate(encoded):
        slot = crc32(text) & last
        while slots[slot] != _FREE:
            slot = (slot + 1) & last
        slots[slot] = position
    return {
        f"{prefix}.bytes": np.frombuffer(b"".join(encoded), np.uint8),
        f"{prefix}.offsets": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
        f"{prefix}.slots": np.array(slots, np.int32),
    }


class Strings(Sequence[str]):
    def __init__(self, arrays: Arrays, prefix: str) -> None:
        # One element of a memoryview is read several times faster than one of an array.
        self._bytes: Any = arrays[f"{prefix}.bytes"].data
        self._offsets: Any = arrays[f"{prefix}.offsets"].data.cast("B").cast("q")
        self._slots: Any = arrays[f"{prefix}.slots"].data.cast("B").cast("i")
        self._last = len(self._slots) - 1
        self._stored = len(self._offsets) - 1
        self._positions = range(self._stored)
        self._added: list[str] = []
        self._added_at: dict[str, int] = {}

    def append(self, text: str) -> None:
        """For this process alone."""
        self._added.append(text)
        self._positions = range(len(self) + 1)
        self._added_at[text] = len(self) - 1

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: Any) -> Any:
        found = self._positions[position]
        if isinstance(found, range):
            return [self[each] for each in found]
        if found >= self._stored:
            return self._added[found - self._stored]
        return str(self._bytes[self._offsets[found] : self._offsets[found + 1]], "utf-8")

    def find(self, text: str, default: Any = None) -> Any:
        """The position of `text`."""
        wanted, offsets = text.encode("utf-8", "surrogatepass"), self._offsets
        slot = crc32(wanted) & self._last
        while (position := self._slots[slot]) != _FREE:
            if self._bytes[offsets[position] : offsets[position + 1]] == wanted:
                return position
            slot = (slot + 1) & self._last
        return self._added_at.get(text, default)


class Positions(Mapping[str, int]):
    """Stands in for the dict from each string to its position."""

    def __init__(self, strings: Strings) -> None:
        self._strings = strings
        self.get = strings.find  # type: ignore[method-assign]

    def __len__(self) -> int:
        return len(self._strings)

    def __iter__(self) -> Iterator[str]:
        return iter(self._strings)

    def __getitem__(self, text: str) -> int:
        position = self._strings.find(text)
        if position is None:
            raise KeyError(text)
        return position
