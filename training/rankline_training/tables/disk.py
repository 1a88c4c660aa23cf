"""Cold rows, in LMDB. This is working space: checkpoints hold these rows too.

LMDB takes one key at a time, so its calls are driven by `map`, which loops in C.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from rankline_contract.errors import StorageError

from .compiled import copy_runs
from .layout import Layout
from .rows import CHUNK, Rows, gather, shards_of, starts_of

_ADDRESS = np.dtype([("shard", ">u2"), ("key", ">u8")])  # So a scan goes shard by shard.


class DiskTier:
    def __init__(self, layout: Layout, shard_num: int, folder: Path | None) -> None:
        self._record, self._shard_num = layout.record, shard_num
        self._cells = layout.record.itemsize // 4
        self._folder = Path(folder or tempfile.gettempdir())
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".lmdb", "rankline-", self._folder)
            os.close(descriptor)
            try:
                self._store = lmdb.open(
                    name, 1 << 20, subdir=False, lock=False, sync=False, readahead=False
                )
            finally:
                Path(name).unlink()  # The space returns however the process ends.
        except (OSError, lmdb.Error) as error:
            raise self._failure(error) from error

    def __len__(self) -> int:
        return self._store.stat()["entries"]

    def put(self, rows: Rows) -> None:
        items = list(zip(self._addresses(rows["key"]), self._encode(rows), strict=True))
        self._write(lambda transaction: transaction.cursor().putmulti(items))

    def pop(self, keys: np.ndarray) -> Rows:
        """Remove and return the rows of those `keys` that are here."""
        addresses = self._addresses(keys)
        found = self._write(lambda transaction: list(map(transaction.pop, addresses)))
        return self._decode(list(filter(None, found)))

    def chunks(self) -> Iterator[Rows]:
        """The caller may change or remove the rows that it has been given."""
        after = b"\0"
        while True:
            with self._store.begin() as transaction:
                cursor = transaction.cursor()
                if not cursor.set_range(after):
                    return
                rows = self._decode(list(islice(cursor.iternext(keys=False), CHUNK)))
            after = self._addresses(rows["key"][-1:])[0] + b"\0"
            yield rows

    def sweep(self, keep: Callable[[Any], np.ndarray]) -> int:
        """As `MemoryTier.sweep`."""
        before = len(self)
        for rows in self.chunks():
            kept = keep(rows)
            self.pop(rows["key"][~kept])
            self.put(rows.take(kept))
        return before - len(self)

    def _write(self, change: Callable[[Any], Any]) -> Any:
        while True:
            try:
                with self._store.begin(write=True) as transaction:
                    return change(transaction)
            except lmdb.MapFullError:
                self._store.set_mapsize(2 * self._store.info()["map_size"])
            except lmdb.Error as error:
                raise self._failure(error) from error

    def _failure(self, error: Exception) -> StorageError:
        return StorageError(
            f"The disk tier cannot write in {self._folder}: {error}. Make room there, or choose "
            "another disk_folder."
        )

    def _addresses(self, keys: np.ndarray) -> list[bytes]:
        addresses = np.empty(len(keys), _ADDRESS)
        addresses["shard"], addresses["key"] = shards_of(keys, self._shard_num), keys
        return addresses.view(f"V{_ADDRESS.itemsize}").tolist()

    def _encode(self, rows: Rows) -> Iterator[bytes]:
        records = np.empty(len(rows), self._record)
        for name, column in rows.columns.items():
            records[name] = column
        fixed, sizes = np.full(len(rows), self._cells), rows["size"]
        starts, cells = starts_of(fixed + sizes), np.empty((fixed + sizes).sum(), np.float32)
        copy_runs(records.view(np.float32), starts_of(fixed), cells, starts, fixed)
        copy_runs(rows.values, starts_of(sizes), cells, starts + fixed, sizes)
        spans = map(slice, (4 * starts).tolist(), (4 * (starts + fixed + sizes)).tolist())
        return map(cells.tobytes().__getitem__, spans)

    def _decode(self, encoded: list[bytes]) -> Rows:
        cells = np.frombuffer(b"".join(encoded), np.float32)
        starts = starts_of(np.fromiter(map(len, encoded), np.int64) // 4)
        records = gather(cells, starts, np.full(len(starts), self._cells)).view(self._record)
        columns = {name: records[name].copy() for name in self._record.names or ()}
        return Rows(columns, gather(cells, starts + self._cells, columns["size"]))
