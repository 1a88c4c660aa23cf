"""From keys to the rows of the one static table that all features share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..base.arrays import Arrays
from ..errors import StorageError
from ..keys import Keys

FORMAT_VERSION = 1

_32, _LOW_HALF = np.array(32, np.uint64), np.array(0xFFFFFFFF, np.uint64)
# Cuckoo hashing with two places a key settles quickly when the table is under half full.
_PLACES_PER_KEY = 2.4
_MOST_ROUNDS = 500


class Vocabulary:
    """Row 0 is padding. `arrays` is all that it needs, and may be memory-mapped."""

    def __init__(self, arrays: Arrays) -> None:
        try:
            version, self.size, self._first_hashed = map(int, arrays["header"][:3])
            if version > FORMAT_VERSION:
                raise StorageError(
                    f"The vocabulary has format version {version}, and this Rankline reads up to "
                    f"{FORMAT_VERSION}. Upgrade Rankline."
                )
            self._keys, self._rows = arrays["keys"], arrays["rows"]
            self._rare, self._missing = arrays["rare"], arrays["missing"]
        except (KeyError, ValueError) as error:
            raise StorageError(f"The vocabulary is damaged: {error!r}.") from error
        self.arrays = arrays
        spread = self.size - self._first_hashed if self._first_hashed else len(self._keys)
        self._spread = np.array(spread, np.uint64)

    @classmethod
    def of(
        cls,
        slot_features: Sequence[int],
        known: Sequence[Keys],
        has_rare: Sequence[bool],
        has_missing: Sequence[bool],
    ) -> Vocabulary:
        """A row for each feature's `known` keys, and for its rare and its missing values.

        A row that training would never touch is not made: missing values then count as rare, and
        rare ones as padding.
        """
        rare, missing, rows, size = [], [], [np.zeros(0, np.int32)], 1
        for keys, with_rare, with_missing in zip(known, has_rare, has_missing, strict=True):
            rare.append(size if with_rare else 0)
            size += bool(with_rare)
            missing.append(size if with_missing else rare[-1])
            size += bool(with_missing)
            rows.append(np.arange(size, size + len(keys), dtype=np.int32))
            size += len(keys)
        table = _cuckoo(np.concatenate([np.zeros(0, np.uint64), *known]), np.concatenate(rows))
        return cls(_arrays(size, 0, table, slot_features, rare, missing))

    @classmethod
    def hashed(cls, slot_features: Sequence[int], size: int) -> Vocabulary:
        """`size` rows: padding, one for each feature's missing values, and the rest shared."""
        features = len(set(slot_features))
        if size < features + 2:
            raise ValueError(f"{features} features need at least {features + 2} rows.")
        table = np.zeros(1, np.uint64), np.zeros(1, np.int32)
        missing = range(1, features + 1)
        return cls(_arrays(size, features + 1, table, slot_features, [0] * features, missing))

    def rows(self, keys: Keys) -> NDArray[np.int32]:
        """The row of each of `keys` [batch, slots]."""
        first = _scaled(keys >> _32, self._spread)
        if self._first_hashed:
            found = (first + self._first_hashed).astype(np.int32)
        else:
            second = _scaled(keys & _LOW_HALF, self._spread)
            place = np.where(self._keys.take(first) == keys, first, second)
            found = np.where(self._keys.take(place) == keys, self._rows.take(place), self._rare)
        return np.where(keys, found, self._missing)


def _scaled(half: Keys, size: Keys) -> NDArray[np.int64]:
    half *= size
    half >>= _32
    return half.view(np.int64)


def _arrays(
    size: int,
    first_hashed: int,
    table: tuple[Keys, NDArray[np.int32]],
    slot_features: Sequence[int],
    rare: Sequence[int],
    missing: Sequence[int],
) -> Arrays:
    features = np.array(slot_features, np.intp)
    # In a list's later slots, key 0 is padding.
    is_first = np.diff(features, prepend=-1) != 0
    return {
        "header": np.array([FORMAT_VERSION, size, first_hashed], np.int64),
        "keys": table[0],
        "rows": table[1],
        "rare": np.array(rare, np.int32)[features],
        "missing": np.array(missing, np.int32)[features] * is_first,
    }


def _cuckoo(keys: Keys, rows: NDArray[np.int32]) -> tuple[Keys, NDArray[np.int32]]:
    """A table in which each key stands at one of two places, so that a look-up never loops."""
    size = int(_PLACES_PER_KEY * len(keys)) + 8
    while (owners := _settle(keys, size)) is None:
        size += size // 8 + 1
    return np.append(keys, np.uint64(0))[owners], np.append(rows, np.int32(0))[owners]


def _settle(keys: Keys, size: int) -> NDArray[np.int32] | None:
    """The index of the key at each place, or -1. None if the keys do not fit."""
    spread = np.array(size, np.uint64)
    wanted, other = _scaled(keys >> _32, spread), _scaled(keys & _LOW_HALF, spread)
    owners = np.full(size, -1, np.int32)
    waiting = np.arange(len(keys), dtype=np.int32)
    for _ in range(_MOST_ROUNDS):
        if not len(waiting):
            return owners
        places = wanted[waiting]
        evicted = owners[places]
        owners[places] = waiting
        waiting = np.where(owners[places] == waiting, evicted, waiting)
        waiting = waiting[waiting >= 0]
        wanted[waiting], other[waiting] = other[waiting], wanted[waiting]
    return None
