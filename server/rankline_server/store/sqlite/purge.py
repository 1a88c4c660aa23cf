"""Clears a SQLite store's files of deleted rows, while writes go on.

`secure_delete` zeroes a row where it stands. But the log holds earlier versions of its page, and
when SQLite moves rows between pages it leaves copies in the unallocated space of each. VACUUM would
clear those, and stop all writes while it copies the whole store. So that space is zeroed here, in
place. SQLite never reads it, so neither a reader nor a crash can notice. The layouts of a page and
of the log are in sqlite.org/fileformat2.html.
"""

from __future__ import annotations

import fcntl
import os
import sqlite3
import struct
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from ..base import StoreError
from .file import LOCK_SECONDS, PURGE_LOCK, Writer, beside, connect, open_lock

_PAGES_AT_ONCE = 256
# By a b-tree page's first byte. Any other page starts with a page number, whose first byte is less
# than these in a file of fewer than `_MOST_PAGES`.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_MOST_PAGES = 2 << 24
_CELLS_AND_CONTENT = struct.Struct(">3xHH")
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24

# Closing any descriptor of a file drops all of the process's locks on it, and SQLite's with them.
_never_closed: dict[tuple[int, int], int] = {}


def purge(path: Path, stop: threading.Event) -> None:
    """Do the purges that are due, unless another worker is at it."""
    with ExitStack() as stack:
        stack.callback(os.close, lock := open_lock(path, PURGE_LOCK))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        writer = stack.enter_context(closing(Writer(path)))
        reader = stack.enter_context(closing(connect(path, LOCK_SECONDS)))
        with writer.locked() as database:
            due = database.execute("SELECT * FROM purges WHERE due <= ?", (time.time(),)).fetchall()
            if not due:
                return
            size, pages, has_maps = database.execute(
                "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
            ).fetchone()
            # In such a file the first byte does not tell a page's kind.
            if vacuumed := has_maps or pages >= _MOST_PAGES:
                database.execute("VACUUM")
            _empty_log(database, path)
            # While a read that began on an empty log lasts, no checkpoint can change the file.
            reader.executescript("BEGIN; SELECT count(*) FROM purges")
            database.execute("ROLLBACK")
        if not vacuumed:
            starts = range(0, pages, _PAGES_AT_ONCE)
            _zero_pages(path, (at for at in starts if not stop.is_set()), _PAGES_AT_ONCE, size)
        if stop.is_set():
            return
        with writer.locked() as database:
            # A write meanwhile may have copied a page to the log before it was zeroed.
            logged = set() if vacuumed else _logged_pages_to_zero(path, size)
            reader.execute("ROLLBACK")
            _empty_log(database, path)
            _zero_pages(path, sorted(logged), 1, size)
            database.executemany("DELETE FROM purges WHERE due = ? AND asked = ?", due)
            database.execute("COMMIT")


def _empty_log(database: sqlite3.Connection, path: Path) -> None:
    """Also begins a write, to keep it empty. Other connections then drop their cached pages."""
    # Other writers wait as long as this does, and a reader may stay for hours.
    database.execute("PRAGMA busy_timeout = 200")
    busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if not busy:
        database.execute("BEGIN IMMEDIATE")
    if busy or beside(path, "-wal").stat().st_size:
        raise StoreError("Another process is using the store's write-ahead log.")


def _logged_pages_to_zero(path: Path, size: int) -> set[int]:
    found, frame = set(), _FRAME_HEADER_BYTES + size
    with beside(path, "-wal").open("rb") as log:
        log.seek(_LOG_HEADER_BYTES)
        while part := bytearray(log.read(_PAGES_AT_ONCE * frame)):
            for at in range(0, len(part) - frame + 1, frame):
                if _zero_unallocated(part, at + _FRAME_HEADER_BYTES, size):
                    found.add(int.from_bytes(part[at : at + 4], "big") - 1)
    return found


def _zero_pages(path: Path, starts: Iterable[int], count: int, size: int) -> None:
    status = path.stat()
    if (key := (status.st_dev, status.st_ino)) not in _never_closed:
        _never_closed[key] = os.open(path, os.O_RDWR)
    file = _never_closed[key]
    for start in starts:
        part = bytearray(os.pread(file, count * size, start * size))
        changed = [_zero_unallocated(part, at, size) for at in range(0, len(part), size)]
        if any(changed) and os.pwrite(file, part, start * size) < len(part):
            raise OSError("a write was cut short")
    os.fsync(file)


def _zero_unallocated(part: bytearray, page: int, size: int) -> bool:
    """The file's first page is passed over: it starts with a text, and holds only the schema."""
    if (header := _HEADER_BYTES.get(part[page])) is None:
        return False
    cells, content = _CELLS_AND_CONTENT.unpack_from(part, page)
    start, end = page + header + 2 * cells, page + min(content or size, size)
    if start >= end or part.startswith(zeros := bytes(end - start), start):
        return False
    part[start:end] = zeros
    return True
