"""Memory that grows without ever being held twice."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

from rankline_contract.errors import StorageError

_STEP = 1 << 22


class Growing:
    """A flat array of zeros in its own mapping. Pages that were never written take no memory."""

    def __init__(self, dtype: type, length: int = 1024) -> None:
        self._mapping = _map(length * np.dtype(dtype).itemsize)
        self.array: np.ndarray = np.frombuffer(self._mapping, dtype)

    def reserve(self, length: int, used: int) -> None:
        """Make room for `length` items, keeping the first `used`. Older views become invalid."""
        if length <= len(self.array):
            return
        old, size = self._mapping, used * self.array.itemsize
        new = _map(max(length, 2 * len(self.array)) * self.array.itemsize)
        for start in range(0, size, _STEP):
            end = min(start + _STEP, size)
            new[start:end] = memoryview(old)[start:end]
            old.madvise(mmap.MADV_DONTNEED, start, end - start)
        self._mapping, self.array = new, np.frombuffer(new, self.array.dtype)

    def release(self, used: int) -> None:
        """Give the pages after the first `used` items back to the system."""
        start = -(-used * self.array.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        if start < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, start)


def _map(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Rows are read at random, so huge pages save a TLB miss on each, where the system has them.
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class Pool:
    """Blocks of floats of a few sizes, numbered from 1. Freed blocks are used again."""

    def __init__(self, sizes: np.ndarray) -> None:
        # Block numbers are 32 bits and count in units, so a pool reaches at least 64 GiB.
        self.unit = max(int(np.gcd.reduce(sizes)), 4)
        self._memory = Growing(np.float32)
        self._free = {int(size): np.empty(0, np.uint32) for size in sizes}
        self._end = 1

    @property
    def values(self) -> np.ndarray:
        return self._memory.array

    @property
    def nbytes(self) -> int:
        return 4 * self.unit * (self._end - 1)

    def starts(self, blocks: np.ndarray) -> np.ndarray:
        return blocks.astype(np.int64) * self.unit

    def allocate(self, sizes: np.ndarray) -> np.ndarray:
        """A block for each size, or 0 for size 0. Its content is arbitrary."""
        blocks = np.zeros(len(sizes), np.uint32)
        for size, free in self._free.items():
            wanting = np.flatnonzero(sizes == size)
            reused, units = min(len(wanting), len(free)), -(-size // self.unit)
            end = self._end + units * (len(wanting) - reused)
            if end >= 1 << 32:
                raise StorageError(
                    "The vectors have outgrown one process. Train on more ranks, or raise "
                    "sparse_embedx_threshold."
                )
            self._memory.reserve(end * self.unit, min(self._end * self.unit, len(self.values)))
            blocks[wanting[:reused]], self._free[size] = free[:reused], free[reused:]
            blocks[wanting[reused:]] = np.arange(self._end, end, units)
            self._end = end
        return blocks

    def free(self, blocks: np.ndarray, sizes: np.ndarray) -> None:
        for size, free in self._free.items():
            self._free[size] = np.concatenate([free, blocks[sizes == size]])
