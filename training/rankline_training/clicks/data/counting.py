"""Decide which values get a row of their own in the static table."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rankline_contract.clicks.rows import Vocabulary
from rankline_contract.errors import ConfigError
from rankline_contract.keys import Keys

from .data import LabelledData
from .options import Features

_BLOCK_ROWS = 1 << 16
# Up to so many values, each has a row. Beyond, rare ones would be most of the table.
_SMALL_TABLE, _LEAST_COUNT = 1 << 20, 5


class KeyCounts:
    """How often each key was added. With `most`, only that many of the smallest keys are kept."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._parts = [(np.zeros(0, np.uint64), np.zeros(0, np.int64))]
        self._waiting = 0

    def add(self, keys: Keys) -> None:
        self._parts.append(np.unique(keys[keys != 0], return_counts=True))
        self._waiting += len(self._parts[-1][0])
        if self._waiting > len(self._parts[0][0]):
            self.counted()

    def counted(self) -> tuple[Keys, NDArray[np.int64]]:
        keys, counts = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        if len(keys):
            # A stable sort merges sorted runs in about linear time.
            order = keys.argsort(kind="stable")
            keys = keys[order]
            firsts = np.append(True, keys[1:] != keys[:-1]).nonzero()[0]
            keys, counts = keys[firsts], np.add.reduceat(counts[order], firsts)
        self._parts, self._waiting = [(keys[: self._most], counts[: self._most])], 0
        return self._parts[0]


def count_vocabulary(data: LabelledData, features: Features) -> Vocabulary:
    """The table's rows, from the training rows alone. A feature's commonest values come first."""
    slot_features = np.array(data.schema.slot_features, np.intp)
    count = len(data.schema.categorical)
    if features.hash_rows is not None:
        if features.hash_rows < count + 2:
            raise ConfigError(
                f"features.hash_rows must be at least {count + 2} for {count} features."
            )
        return Vocabulary.hashed(data.schema.slot_features, features.hash_rows)
    edges = slot_features.searchsorted(np.arange(count + 1))
    tallies, missing = [KeyCounts() for _ in range(count)], np.zeros(count, np.int64)
    for start in range(0, len(data.train), _BLOCK_ROWS):
        keys = data.train.read(start, start + _BLOCK_ROWS).keys
        for feature, tally in enumerate(tallies):
            own = keys[:, edges[feature] : edges[feature + 1]].copy()
            missing[feature] += len(own) - np.count_nonzero(own[:, 0])
            tally.add(own)
    known, has_rare, counted = [], [], [tally.counted() for tally in tallies]
    is_small = sum(len(keys) for keys, _ in counted) <= _SMALL_TABLE
    least = features.min_count or (1 if is_small else _LEAST_COUNT)
    for (keys, counts), gaps in zip(counted, missing, strict=True):
        common = counts >= least
        known.append(keys[common][np.argsort(-counts[common], kind="stable")])
        has_rare.append(not common.all() or 0 < gaps < least)
    has_missing = (missing >= least).tolist()
    return Vocabulary.of(data.schema.slot_features, known, has_rare, has_missing)
