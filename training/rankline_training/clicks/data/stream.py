"""Batches of labelled rows: shuffled in bounded memory, shared among ranks, and resumable.

An epoch visits chunks of consecutive rows by a large stride, so that any run of chunks is spread
over the whole file. A window of chunks is shuffled in memory. It is first dealt into lanes, and
each lane fills its own columns of every batch, so that a rank reads only the lanes of its share.
"""

from __future__ import annotations

import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .data import Block, RowSource

CHUNK_ROWS = 256
WINDOW_ROWS = 1 << 17
# Divides evenly among 1, 2, 3, 4, 6, 8 or 12 ranks.
LANES = 24
_PREFETCH_ROWS = 1 << 14
_LONGEST_READ = 1 << 14

Indices = NDArray[np.int64]


class Stream:
    """One epoch. `batch_size` is global: the batches are the same for any number of ranks.

    It yields this rank's `Block` of each batch, or what `prepare` makes of it.
    """

    def __init__(
        self,
        rows: RowSource,
        batch_size: int,
        *,
        seed: int = 0,
        epoch: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int = 0,
        ranks: int = 1,
        prepare: Callable[[Block], Any] | None = None,
    ) -> None:
        if batch_size < 1 or not 0 <= rank < ranks:
            raise ValueError(f"There is no rank {rank} of {ranks} for batches of {batch_size}.")
        self._rows, self._size, self._shuffle = rows, batch_size, shuffle
        self._rank, self._ranks, self._prepare = rank, ranks, prepare
        self._entropy = [seed % 2**64, epoch]
        self._full, self._rest = divmod(len(rows), batch_size)
        self._steps = self._full + (self._rest > 0 and not drop_last)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        return self.starting_at(0)

    def starting_at(self, step: int) -> Iterator[Any]:
        """The batches from `step` on, read ahead by a thread that ends with the iterator."""
        if step < 0:
            raise ValueError(f"There is no step {step}.")
        blocks = self._shuffled(step) if self._shuffle else self._in_order(step)
        ahead = min(max(_PREFETCH_ROWS // self._size, 2), 64)
        return _prefetched(map(self._prepare, blocks) if self._prepare else blocks, ahead)

    def _share(self, total: int) -> tuple[int, int]:
        return total * self._rank // self._ranks, total * (self._rank + 1) // self._ranks

    def _in_order(self, first_step: int) -> Iterator[Block]:
        for step in range(first_step, self._steps):
            total = self._size if step < self._full else self._rest
            start, stop = (step * self._size + edge for edge in self._share(total))
            block = self._rows.read(start, stop)
            yield Block(block.labels, block.numbers, block.keys, total)

    def _shuffled(self, first_step: int) -> Iterator[Block]:
        windows = max(1, min(self._full, math.ceil(len(self._rows) / WINDOW_ROWS)))
        for window in range(windows):
            start, stop = (self._full * n // windows for n in (window, window + 1))
            is_last = window == windows - 1
            if first_step >= (self._steps if is_last else stop):
                continue
            batches = self._window(window, start, stop, self._rest * is_last, windows == 1)
            batches = batches[max(first_step - start, 0) : self._steps - start]
            yield from self._gathered(batches)

    def _window(self, window: int, start: int, stop: int, rest: int, whole: bool) -> list[Indices]:
        """The rows of the global batches from `start` to `stop`, then `rest` more as one batch."""
        random = np.random.default_rng([*self._entropy, 1, window])
        if whole:
            rows, lanes = random.permutation(len(self._rows)), 1
        else:
            rows = self._visited(np.arange(start * self._size, stop * self._size + rest))
            lanes = min(LANES, self._size)
        spare = random.choice(len(rows), rest, replace=False)
        last, rows = rows[spare], np.delete(rows, spare)
        steps = stop - start
        edges = [self._size * lane // lanes for lane in range(lanes + 1)]
        columns = [
            random.permutation(rows[steps * left : steps * right]).reshape(steps, right - left)
            for left, right in itertools.pairwise(edges)
        ]
        return [*np.concatenate(columns, axis=1), *([last] if rest else [])]

    def _visited(self, positions: Indices) -> Indices:
        """The rows at these consecutive positions of the epoch's walk through the file."""
        random = np.random.default_rng([*self._entropy, 0])
        chunks = len(self._rows) // CHUNK_ROWS
        # A continued fraction of small terms is far from every simple ratio, as the golden one is.
        ratio = 0.0
        for term in random.integers(1, 4, 20).tolist():
            ratio = 1 / (term + ratio)
        stride = next(n for n in itertools.count(int(ratio * chunks)) if math.gcd(n, chunks) == 1)
        visit, inside = np.divmod(positions, CHUNK_ROWS)
        chunk = np.where(visit < chunks, visit * stride % chunks, visit)
        return (chunk * CHUNK_ROWS + inside + random.integers(len(self._rows))) % len(self._rows)

    def _gathered(self, batches: list[Indices]) -> Iterator[Block]:
        shares = [batch[slice(*self._share(len(batch)))] for batch in batches]
        wanted = np.sort(np.concatenate([np.zeros(0, np.int64), *shares]))
        held = _read_rows(self._rows, wanted)
        for batch, share in zip(batches, shares, strict=True):
            places = wanted.searchsorted(share)
            labels, numbers, keys = (array.take(places, axis=0) for array in held)
            yield Block(labels, numbers, keys, len(batch))


def _read_rows(rows: RowSource, wanted: Indices) -> list[NDArray[Any]]:
    """The labels, numbers and keys of the sorted rows `wanted`, with near ones read together."""

    def arrays(block: Block) -> list[NDArray[Any]]:
        return [block.labels, block.numbers, block.keys]

    held = [np.empty((len(wanted), *a.shape[1:]), a.dtype) for a in arrays(rows.read(0, 0))]
    if not len(wanted):
        return held
    breaks = (np.diff(wanted) > CHUNK_ROWS // 4) | (np.diff(wanted // _LONGEST_READ) > 0)
    for left, right in itertools.pairwise([0, *(breaks.nonzero()[0] + 1).tolist(), len(wanted)]):
        start = int(wanted[left])
        block = rows.read(start, int(wanted[right - 1]) + 1)
        kept = slice(None) if len(block) == right - left else wanted[left:right] - start
        for target, source in zip(held, arrays(block), strict=True):
            target[left:right] = source[kept]
    return held


def _prefetched(items: Iterator[Any], ahead: int) -> Iterator[Any]:
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(ahead), threading.Event()

    def produce() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    thread = threading.Thread(target=produce, name="rankline-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        if thread is not threading.current_thread():
            # A thread that the interpreter's exit has frozen never ends.
            thread.join(timeout=10)
