"""Labelled rows, ready for a model, and the files that hold them."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rankline_contract.clicks.rows import RowSchema
from rankline_contract.errors import DataError, StorageError
from rankline_contract.keys import Keys

PARTS = ("train", "validation", "test")
SAMPLE_ROWS, ROWS_AT_ONCE = 1000, 8_192
TEST_USERS = "test.users"


@dataclass(frozen=True)
class Block:
    """Some rows. `total` counts those of all ranks, when the block is one rank's share."""

    labels: NDArray[np.float32]
    """[rows, labels], with NaN for one that is not known."""
    numbers: NDArray[np.float32]
    keys: Keys
    total: int

    def __len__(self) -> int:
        return len(self.labels)


class RowSource(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> Block:
        """The rows from `start` up to `stop` or the end. Safe to call from several threads."""


@dataclass(frozen=True)
class LabelledData:
    """`sample` holds raw training rows as a client would send them, without their labels.

    `fingerprint` changes with the rows, their split and their encoding.
    """

    schema: RowSchema
    train: RowSource
    validation: RowSource
    test: RowSource
    columns: dict[str, str]
    fingerprint: str
    sample: list[dict[str, Any]] = field(repr=False)
    notes: list[str]
    skipped: dict[str, int]
    reading: dict[str, Any] | None = None
    """The reading options, for a warm start. Split binary data has none."""
    tail: int | None = None
    """Stands for the file's last rows, so that a warm start can tell where the new ones begin."""
    test_users: Keys | None = None
    """The key of each test row's user, and 0 where it has none."""


class RecordFile:
    """A headerless array on disk. It is read and not mapped, so that memory does not fill up."""

    def __init__(self, path: Path, record: np.dtype[Any]) -> None:
        self.path, self.record = path, record
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, start: int, stop: int) -> NDArray[Any]:
        content = np.empty((stop - start) * self.record.itemsize, np.uint8)
        done = 0
        while done < len(content):
            count = os.preadv(
                self._descriptor, [content.data[done:]], start * self.record.itemsize + done
            )
            if not count:
                raise StorageError(f"{self.path} was cut short while it was being read.")
            done += count
        return np.frombuffer(content, self.record)


def record_type(numbers: int, slots: int, labels: int) -> np.dtype[Any]:
    return np.dtype(
        [("keys", "<u8", (slots,)), ("numbers", "<f4", (numbers,)), ("labels", "<f4", (labels,))]
    )


class StoredRows:
    """A part in the work folder."""

    def __init__(self, path: Path, schema: RowSchema, rows: int) -> None:
        record = record_type(schema.number_count, len(schema.slot_features), len(schema.labels))
        try:
            self._file = RecordFile(path, record)
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
        if self._file.size != rows * record.itemsize:
            raise StorageError(f"{path} is damaged: it should hold {rows:,} rows.")
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def read(self, start: int, stop: int) -> Block:
        records = self._file.read(*within(start, stop, self._rows))
        labels, numbers, keys = (records[name].copy() for name in ("labels", "numbers", "keys"))
        return Block(labels, numbers, keys, len(records))


def within(start: int, stop: int, rows: int) -> tuple[int, int]:
    start, stop, _ = slice(start, stop).indices(rows)
    return start, max(start, stop)


def require_both_classes(origin: str, part: str, rows: int, positives: int, fix: str) -> None:
    if not 0 < positives < rows:
        problem = f"{rows:,} row(s), all labelled {int(positives > 0)}" if rows else "no rows"
        raise DataError(
            f"The {part} part of {origin} has {problem}, and it needs both 0s and 1s. {fix}"
        )
