"""Clears a SQLite store's files of deleted rows, a part at a time.

`secure_delete` zeroes a row where it stands. But the log holds earlier versions of its page, and
when SQLite moves rows between pages it leaves copies in the unallocated space of each. VACUUM would
clear those, and stop all writes while it copies the whole store. So that space is zeroed here, in
place. SQLite never reads it, so neither a reader nor a crash can notice. The layout of a page is in
sqlite.org/fileformat2.html#b_tree_pages.
"""

from __future__ import annotations

import os
import sqlite3
import struct
import time
from contextlib import closing
from pathlib import Path

from .base import StoreError
from .sqlite_file import Writer, beside

_PAGES_A_STEP = 1_024
# By a b-tree page's first byte. Any other page starts with a page number, whose first byte is less
# than these in a file of fewer than `_MOST_PAGES`.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_MOST_PAGES = 2 << 24
_CELLS_AND_CONTENT = struct.Struct(">3xHH")

# Closing any descriptor of a file drops all of the process's locks on it, and SQLite's with them.
_never_closed: dict[tuple[int, int], int] = {}


def purge_some(writer: Writer) -> None:
    """Take the next step of the purge that has come furthest, whichever worker began it."""
    # The connection goes too, since it may have cached pages as they were.
    with closing(writer), writer.locked() as database:
        due = {"now": time.time()}
        (first,) = database.execute(
            "SELECT max(page) FROM purges WHERE due <= :now", due
        ).fetchone()
        if first is None:
            return
        size, pages, has_maps = database.execute(
            "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
        ).fetchone()
        # Here the first byte does not tell a page's kind.
        if whole := has_maps or pages >= _MOST_PAGES:
            database.execute("VACUUM")
        _begin_with_an_empty_log(database, writer.path)
        if not whole:
            _zero_unallocated(_descriptor(writer.path), first, size)
        these = "WHERE due <= :now AND page = :first"
        if whole or first + _PAGES_A_STEP >= pages:
            database.execute(f"DELETE FROM purges {these}", due | {"first": first})
        else:
            step = f"UPDATE purges SET page = page + {_PAGES_A_STEP} {these}"
            database.execute(step, due | {"first": first})
        database.execute("COMMIT")


def _begin_with_an_empty_log(database: sqlite3.Connection, path: Path) -> None:
    """Then the file holds every page, and no program can change one until the commit."""
    # Other writers wait as long as this does, and a reader may stay for hours.
    database.execute("PRAGMA busy_timeout = 200")
    busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if not busy:
        database.execute("BEGIN IMMEDIATE")
    if busy or beside(path, "-wal").stat().st_size:
        raise StoreError("Another process is using the store's write-ahead log.")


def _zero_unallocated(file: int, first: int, size: int) -> None:
    part, zeros = os.pread(file, _PAGES_A_STEP * size, first * size), bytes(size)
    changed = False
    # The first page of all starts with the file's header, and holds only the schema.
    for page in range(0, len(part) - size + 1, size):
        if header := _HEADER_BYTES.get(part[page]):
            cells, content = _CELLS_AND_CONTENT.unpack_from(part, page)
            start, end = page + header + 2 * cells, page + min(content or 65_536, size)
            if start < end and part[start:end] != zeros[: end - start]:
                if os.pwrite(file, zeros[: end - start], first * size + start) < end - start:
                    raise OSError("a write was cut short")
                changed = True
    if changed:
        os.fsync(file)


def _descriptor(path: Path) -> int:
    status = path.stat()
    key = status.st_dev, status.st_ino
    if key not in _never_closed:
        _never_closed[key] = os.open(path, os.O_RDWR)
    return _never_closed[key]
