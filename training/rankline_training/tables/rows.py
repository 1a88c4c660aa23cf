"""Rows on their way between memory, the disk tier and files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .compiled import copy_runs

CHUNK = 1 << 17  # Rows handled at a time, which bounds the memory that a pass needs.


@dataclass
class Rows:
    """Columns with an entry for each row, `key` and `size` among them, and the rows' vectors
    end to end in `values`. A row with no vector has size 0."""

    columns: dict[str, np.ndarray]
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.columns["key"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def take(self, chosen: np.ndarray) -> Rows:
        """Select by mask or by index."""
        columns = {name: column[chosen] for name, column in self.columns.items()}
        return Rows(columns, gather(self.values, starts_of(self["size"])[chosen], columns["size"]))

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        columns = {
            name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns
        }
        return Rows(columns, np.concatenate([part.values for part in parts]))


def starts_of(sizes: np.ndarray) -> np.ndarray:
    return sizes.cumsum(dtype=np.int64) - sizes


def gather(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Runs of `values`, end to end."""
    gathered = np.empty(sizes.sum(dtype=np.int64), np.float32)
    copy_runs(values, starts, gathered, starts_of(sizes), sizes)
    return gathered


def shards_of(keys: np.ndarray, shard_num: int) -> np.ndarray:
    shards = np.empty(len(keys), np.uint16)
    return np.remainder(keys, np.uint64(shard_num), out=shards, casting="unsafe")


def owners_of(keys: np.ndarray, shard_num: int, ranks: int) -> np.ndarray:
    """Each rank owns a run of shards. The last ones may own fewer, or none."""
    return (np.arange(shard_num) // -(-shard_num // ranks)).astype(np.uint16)[
        shards_of(keys, shard_num)
    ]


def runs_of_shards(keys: np.ndarray, shard_num: int) -> Iterator[np.ndarray]:
    """The places of `keys`, in groups of whole neighbouring shards with about CHUNK rows each."""
    shards, counts = shards_of(keys, shard_num), np.zeros(shard_num, np.int64)
    for start in range(0, len(keys), CHUNK):
        counts += np.bincount(shards[start : start + CHUNK], minlength=shard_num)
    groups = starts_of(counts) // CHUNK
    for group in np.unique(groups[counts > 0]):
        first, last = np.flatnonzero(groups == group)[[0, -1]].astype(np.uint16)
        yield np.flatnonzero(shards - first <= last - first)  # Lower shards wrap round.
