"""Numbers that one worker writes and any worker reads, in a memory-mapped file.

Adding to one costs about as much as adding to a list's entry. Totals are exact at every moment,
and outlive a worker that is killed.
"""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

_NUMBERS_BYTES, _NAMES_BYTES = 16 << 10, 32 << 10
_SIZE = _NUMBERS_BYTES + _NAMES_BYTES
_RELEASES_KEPT = 4

Entry = tuple[str, tuple[str, ...], list[float]]
"""A metric, the values of its labels, and its numbers."""


class Ledger:
    """The numbers come first, then a JSON line for each series that says where its own are."""

    def __init__(self, path: Path | None) -> None:
        self.is_shared = False
        self._memory = mmap.mmap(-1, _SIZE)
        # Without its file, on a full disk say, the worker still counts for itself.
        with suppress(OSError):
            if path is not None:
                # Real blocks, since writing to a hole on a full disk would kill the process.
                path.write_bytes(bytes(_SIZE))
                with path.open("r+b") as file:
                    self._memory, self.is_shared = mmap.mmap(file.fileno(), _SIZE), True
        self._numbers = memoryview(self._memory)[:_NUMBERS_BYTES].cast("d")
        self._series: dict[tuple[str, ...], Any] = {}
        self._numbers_used, self._names_end = 0, _NUMBERS_BYTES

    def series(self, metric: str, *labels: str, size: int = 1) -> Any:
        """A view of the series' numbers, made at its first use. There is room for a few hundred."""
        view = self._series.get((metric, *labels))
        if view is None:
            start, end = self._numbers_used, self._numbers_used + size
            line = orjson.dumps([metric, labels, start, end]) + b"\n"
            self._memory[self._names_end : self._names_end + len(line)] = line
            self._numbers_used, self._names_end = end, self._names_end + len(line)
            view = self._series[(metric, *labels)] = self._numbers[start:end]
        return view

    def entries(self) -> Iterator[Entry]:
        return _entries(self._memory[:])


def gauges_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.gauges"


def counts_file(folder: Path, release: str) -> Path:
    return folder / f"{time.time_ns()}-{os.getpid()}-{release}.counts"


def prune_ledgers(folder: Path, *serving: str) -> None:
    """Delete the counts of releases long gone, which bounds the folder and the labels."""
    newest_first = sorted(folder.glob("*.counts"), reverse=True)
    releases = {path: path.stem.rpartition("-")[2] for path in newest_first}
    kept = {*serving, *list(dict.fromkeys(releases.values()))[:_RELEASES_KEPT]}
    for path, release in releases.items():
        if release not in kept:
            with suppress(OSError):
                path.unlink()


def read_ledgers(folder: Path, counts: bool = True) -> Iterator[Entry]:
    """All workers' entries, or without `counts` only their gauges."""
    for path in [*(folder.glob("*.counts") if counts else ()), *folder.glob("*.gauges")]:
        with suppress(FileNotFoundError):
            yield from _entries(path.read_bytes())


def _entries(content: bytes) -> Iterator[Entry]:
    if len(content) < _SIZE:
        return
    numbers = memoryview(content)[:_NUMBERS_BYTES].cast("d")
    # What follows the first zero, or the last line end, is being written now.
    for line in content[_NUMBERS_BYTES:].partition(b"\0")[0].split(b"\n")[:-1]:
        metric, labels, start, end = orjson.loads(line)
        yield metric, tuple(labels), list(numbers[start:end])
