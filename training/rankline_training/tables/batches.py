"""A batch's distinct keys: spreads their rows over its examples, and sums what comes back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from .compiled import add_run, kernel, spread

SHOWS, CLICKS, GRADIENTS = 0, 1, 2


class Pushes(NamedTuple):
    """For each distinct key: its feature, and float32 `sums` of its shows, its clicks, its
    first-order gradient and its vector's gradient, padded to the widest feature."""

    keys: np.ndarray
    features: np.ndarray
    sums: np.ndarray

    @staticmethod
    def merge(parts: Sequence[Pushes]) -> Pushes:
        return parts[0] if len(parts) == 1 else Pushes.summed(*_joined(parts))

    @staticmethod
    def summed(keys: np.ndarray, features: np.ndarray, sums: np.ndarray) -> Pushes:
        """From entries in which a key may repeat. None is 0."""
        distinct, firsts, places = deduplicate(keys)
        assert keys.all()
        merged = np.zeros((len(distinct), sums.shape[1]), np.float32)
        _add_rows(np.ascontiguousarray(sums, np.float32), places, merged)
        return Pushes(distinct, features[firsts], merged)


def _joined(parts: Sequence[Pushes]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


class Batch:
    def __init__(self, keys: np.ndarray, slot_features: np.ndarray, widths: np.ndarray) -> None:
        self.keys, self._firsts, places = deduplicate(keys.ravel())
        self._places = places.reshape(keys.shape)
        self._slot_features, self._widths = slot_features, widths
        self._columns = widths.cumsum() - widths
        self._sums: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._places)

    def pool(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum the rows of the distinct keys, [n, 1 + widest], by example and feature."""
        first_order = np.empty((len(self), len(self._widths)), np.float32)
        vectors = np.empty((len(self), self._widths.sum()), np.float32)
        _pool(self._places, self._plan, values, first_order, vectors)
        return first_order, vectors

    def add_gradients(self, first_order: np.ndarray, vectors: np.ndarray) -> None:
        if self._sums is None:
            self._sums = np.zeros((len(self.keys), GRADIENTS + 1 + self._widths.max()), np.float32)
        _unpool(self._places, self._plan, first_order, vectors, self._sums)

    def pushes(self, labels: np.ndarray, scale: float) -> Pushes:
        """Hand over the gradients, with a show and its label for each occurrence of a key."""
        sums, self._sums = self._sums, None
        assert sums is not None
        sums *= np.float32(scale)
        _count(self._places, labels, sums)
        return Pushes(self.keys, self._slot_features[self._firsts % self._places.shape[1]], sums)

    @property
    def _plan(self) -> tuple[np.ndarray, ...]:
        return self._slot_features, self._widths, self._columns


def deduplicate(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct keys other than 0, where each first occurs, and for every key its place among
    them, or -1."""
    keys = np.require(keys, np.uint64, ["C", "W"])
    distinct = np.empty(len(keys), np.uint64)
    firsts, places = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    bits = (len(keys) * 3 // 2 + 1).bit_length()
    count = _deduplicate(keys, np.zeros(1 << bits, np.uint32), 64 - bits, distinct, firsts, places)
    return distinct[:count], firsts[:count], places


@kernel
def _deduplicate(keys: Any, slots: Any, shift: int, distinct: Any, firsts: Any, places: Any) -> int:
    count, mask = 0, uint64(len(slots) - 1)
    for place in range(len(keys)):
        key = keys[place]
        if not key:
            places[place] = -1
            continue
        at = spread(key) >> uint64(shift)
        while slots[at] and distinct[slots[at] - uint64(1)] != key:
            at = (at + uint64(1)) & mask
        if not slots[at]:
            distinct[count], firsts[count] = key, place
            count += 1
            slots[at] = count
        places[place] = slots[at] - 1
    return count


@kernel
def _pool(places: Any, plan: Any, values: Any, first_order: Any, vectors: Any) -> None:
    slot_features, widths, columns = plan
    for example in range(places.shape[0]):
        for column in range(first_order.shape[1]):
            first_order[example, column] = 0
        for column in range(vectors.shape[1]):
            vectors[example, column] = 0
        for slot in range(places.shape[1]):
            if places[example, slot] < 0:
                continue
            row, feature = places[example, slot], uint64(slot_features[slot])
            first_order[example, feature] += values[row, 0]
            to, at = example * vectors.shape[1] + columns[feature], row * values.shape[1] + 1
            add_run(vectors, to, values, at, widths[feature])


@kernel
def _unpool(places: Any, plan: Any, first_order: Any, vectors: Any, sums: Any) -> None:
    slot_features, widths, columns = plan
    for example in range(places.shape[0]):
        for slot in range(places.shape[1]):
            if places[example, slot] < 0:
                continue
            row, feature = places[example, slot], uint64(slot_features[slot])
            sums[row, GRADIENTS] += first_order[example, feature]
            to, at = row * sums.shape[1] + GRADIENTS + 1, example * vectors.shape[1]
            add_run(sums, to, vectors, at + columns[feature], widths[feature])


@kernel
def _count(places: Any, labels: Any, sums: Any) -> None:
    for example in range(places.shape[0]):
        for slot in range(places.shape[1]):
            if places[example, slot] >= 0:
                row = uint64(places[example, slot])
                sums[row, SHOWS] += 1
                sums[row, CLICKS] += labels[example]


@kernel
def _add_rows(sums: Any, places: Any, merged: Any) -> None:
    columns = sums.shape[1]
    for entry in range(len(places)):
        add_run(merged, places[entry] * columns, sums, entry * columns, columns)
