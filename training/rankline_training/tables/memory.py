"""The rows that are in memory, in one array with no gaps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .compiled import copy_runs
from .index import Index
from .layout import HEAD, HEAD_CELLS, Layout
from .pool import Growing, Pool
from .rows import CHUNK, Rows, gather, starts_of


class MemoryTier:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._stride = HEAD_CELLS + layout.embed_size
        self._cells = Growing(np.float32)
        self._pool = Pool(layout.sizes)
        self._index = Index()
        self._count = 0
        self._found: tuple[np.ndarray, np.ndarray] | None = None
        self._view()

    def __len__(self) -> int:
        return self._count

    @property
    def heads(self) -> np.ndarray:
        return self._heads[: self._count]

    @property
    def store(self) -> tuple[Any, ...]:
        """The arrays as the kernels take them, valid until rows or vectors are added."""
        pool = self._pool
        return self._heads, self._cells.array, pool.values, pool.unit, self._layout.widths

    @property
    def nbytes(self) -> int:
        return 4 * self._stride * self._count + self._pool.nbytes + self._index.nbytes

    def find(self, keys: np.ndarray) -> np.ndarray:
        # A push usually brings the very array of the last pull.
        if self._found is None or self._found[0] is not keys:
            self._found = keys, self._index.find(self._heads, keys)
        return self._found[1].copy()

    def create(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Add short rows of zeros for distinct new keys, and return their numbers."""
        first, end = self._count, self._count + len(keys)
        if end > len(self._heads):
            self._cells.reserve(end * self._stride, first * self._stride)
            self._view()
        self._grid[first:end] = 0
        self._heads["key"][first:end], self._heads["feature"][first:end] = keys, features
        self._index.add(self._heads, first, end)
        self._count, self._found = end, None
        return np.arange(first, end)

    def admit(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        """Give short rows the start of `vectors` [n, widest], and fresh optimiser state."""
        features = self._heads["feature"][rows]
        sizes, widths = self._layout.sizes[features], self._layout.widths[features]
        values = np.zeros(sizes.sum(), np.float32)
        origins = np.arange(len(rows)) * vectors.shape[1]
        copy_runs(vectors.ravel(), origins, values, starts_of(sizes), widths)
        self._attach(rows, sizes, values)

    def insert(self, rows: Rows) -> None:
        first = self._count
        places = self.create(rows["key"], rows["feature"])
        for name in ("show", "click", "earned", "unseen_days"):
            self.heads[name][first:] = rows[name]
        self._grid[first : self._count, HEAD_CELLS:] = rows["embed"]
        self._attach(places, rows["size"], rows.values)

    def copy(self, places: np.ndarray) -> Rows:
        grid = self._grid.take(places, axis=0)
        heads = np.ascontiguousarray(grid[:, :HEAD_CELLS]).view(HEAD)[:, 0]
        columns = {name: heads[name].copy() for name in HEAD.names or () if name != "block"}
        columns |= {"size": self._sizes(heads), "embed": grid[:, HEAD_CELLS:].copy()}
        starts = self._pool.starts(heads["block"])
        return Rows(columns, gather(self._pool.values, starts, columns["size"]))

    def chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, self._count, CHUNK):
            yield np.arange(start, min(start + CHUNK, self._count))

    def sweep(self, keep: Callable[[Any], np.ndarray]) -> int:
        """Call `keep` on each chunk of heads, which it may change. Drop the rows that it marks
        false, and return how many those are."""
        end, freed = 0, []
        for start in range(0, self._count, CHUNK):
            heads = self.heads[start : start + CHUNK]
            kept = keep(heads)
            dropped, staying = heads[~kept & (heads["block"] > 0)], np.flatnonzero(kept)
            freed.append((dropped["block"].copy(), self._sizes(dropped)))
            if end < start or len(staying) < len(heads):
                self._grid[end : end + len(staying)] = self._grid.take(start + staying, axis=0)
            end += len(staying)
        removed, self._count = self._count - end, end
        if removed:
            self._found = None
            self._pool.free(*map(np.concatenate, zip(*freed, strict=True)))
            self._cells.release(end * self._stride)
            self._index.rebuild(self._heads, end)
        return removed

    def _sizes(self, heads: np.ndarray) -> np.ndarray:
        return self._layout.sizes[heads["feature"]] * (heads["block"] > 0)

    def _attach(self, rows: np.ndarray, sizes: np.ndarray, values: np.ndarray) -> None:
        self._heads["block"][rows] = blocks = self._pool.allocate(sizes)
        copy_runs(values, starts_of(sizes), self._pool.values, self._pool.starts(blocks), sizes)

    def _view(self) -> None:
        cells = self._cells.array
        self._grid = cells[: len(cells) - len(cells) % self._stride].reshape(-1, self._stride)
        self._heads: np.ndarray = np.ndarray(
            len(self._grid), HEAD, cells, strides=(4 * self._stride,)
        )
