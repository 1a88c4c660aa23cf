"""The default store. Reads run on the event loop, since in WAL mode they wait for no writer.

Writes run in one thread, and those that wait together share a commit.
"""

from __future__ import annotations

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

from rankline_contract.mapping import StoredEvent

from .base import (
    CHANGES_PAGE,
    MOST_EVENTS_READ,
    RECEIPT_SECONDS,
    SCAN_PAGE,
    Change,
    NewEvent,
    StoreError,
    fingerprint,
    logins,
)
from .grouping import Grouped
from .sqlite_file import connect, session_owner, user_owner

Write = Callable[[sqlite3.Connection], Any]

_LOCK_SECONDS = 2.0
_DISK_SECONDS = 15.0
_PAUSES_WHEN_BUSY = (0.002, 0.02, 0.1)
_ROWS_A_STATEMENT = 1_000
_EXPIRED_A_TIDY = 20_000

_LATEST = f"ORDER BY time DESC, received DESC LIMIT {MOST_EVENTS_READ}"
_OF_USER = f"SELECT time, received, item_id, type FROM events WHERE owner = ? {_LATEST}"
_OF_SESSION = f"""SELECT time, received, item_id, type FROM events
    WHERE owner = (SELECT owner FROM sessions WHERE owner = ? AND expires > ?) {_LATEST}"""
_OF_BOTH = f"SELECT *, 0 FROM ({_OF_USER}) UNION ALL SELECT *, 1 FROM ({_OF_SESSION})"
_CHANGES = f"SELECT * FROM changes WHERE version > ? ORDER BY version LIMIT {CHANGES_PAGE}"
_PAGE = f"""SELECT events.rowid, user_id, owner, expires, item_id, time, received, type, request_id
    FROM events LEFT JOIN users USING (owner) LEFT JOIN sessions USING (owner)
    WHERE events.rowid > ? AND events.rowid <= ? ORDER BY events.rowid LIMIT {SCAN_PAGE}"""
_ANY_EXPIRED = """SELECT 1 FROM sessions WHERE expires <= ?1
    UNION ALL SELECT 1 FROM receipts WHERE expires <= ?1 LIMIT 1"""


class SqliteStore:
    def __init__(self, path: Path, session_seconds: float) -> None:
        self._path, self._session_seconds = path, session_seconds
        self._reader: sqlite3.Connection | None = None
        self._writer: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "store")
        self._write = Grouped(self._commit).submit
        # An earlier worker may have been killed between an erasure and emptying the log.
        self._erasures, self._erasures_out_of_log = 1, 0

    async def add(self, events: Sequence[NewEvent]) -> int:
        lifetime = self._session_seconds
        return await self._write(lambda database: _add(database, events, lifetime), len(events))

    async def read(
        self, user_id: str | None, session_id: str | None
    ) -> tuple[list[StoredEvent], list[StoredEvent]]:
        if not session_id:
            return await self._select(_OF_USER, user_owner(user_id or "")), []
        session = session_owner(session_id), time.time()
        if not user_id:
            return [], await self._select(_OF_SESSION, *session)
        rows = await self._select(_OF_BOTH, user_owner(user_id), *session)
        return [row[:4] for row in rows if not row[4]], [row[:4] for row in rows if row[4]]

    async def scan(self, since: int | None = None) -> AsyncIterator[list[NewEvent]]:
        # One long read would keep erased data in the log. A merge leaves each row in its place, so
        # short reads by rowid meet every event once.
        [(last,)] = await self._select("SELECT max(rowid) FROM events")
        now, place = time.time(), 0
        while rows := await self._select(_PAGE, place, last or 0):
            place, page = rows[-1][0], []
            for _, user, owner, expires, item_id, moment, received, kind, request_id in rows:
                if (user or (expires or 0) > now) and (since is None or moment >= since):
                    user, session = (user.decode(), None) if user else (None, owner[1:].hex())
                    page.append(
                        NewEvent(user, session, item_id, moment, received, kind, None, request_id)
                    )
            if page:
                yield page
            await asyncio.sleep(0)

    async def merge(self, session_id: str, user_id: str) -> None:
        await self._write(lambda database: _merge(database, session_id, user_id))

    async def erase(self, user_id: str, tombstone: Change) -> None:
        def write(database: sqlite3.Connection) -> None:
            owner = (user_owner(user_id),)
            database.execute("DELETE FROM events WHERE owner = ?", owner)
            database.execute(
                "UPDATE users SET user_id = zeroblob(length(user_id)) WHERE owner = ?", owner
            )
            _put_changes(database, [tombstone])

        await self._write(write)
        self._erasures += 1

    async def put_changes(self, changes: Sequence[Change]) -> None:
        await self._write(lambda database: _put_changes(database, changes), len(changes))

    async def changes_after(self, version: int) -> tuple[int, list[Change]]:
        rows = await self._select(_CHANGES, version)
        return (rows[-1][0], [row[1:] for row in rows]) if rows else (version, [])

    async def tidy(self) -> bool:
        if await self._select(_ANY_EXPIRED, time.time()):
            await self._write(_drop_expired)
        erasures = self._erasures
        if erasures > self._erasures_out_of_log and await self._in_thread(self._empty_log):
            self._erasures_out_of_log = max(erasures, self._erasures_out_of_log)
        return erasures <= self._erasures_out_of_log

    async def close(self) -> None:
        self._close_reader()
        await self._in_thread(self._close_writer)
        self._thread.shutdown(wait=False)

    async def _select(self, statement: str, *values: Any) -> list[Any]:
        tries = 0
        while True:
            try:
                if self._reader is None:
                    self._reader = connect(self._path, lock_seconds=0)
                return self._reader.execute(statement, values).fetchall()
            except sqlite3.Error as error:
                self._close_reader()
                # Another process may hold the file for a moment, to recover or remove its log.
                if "locked" not in str(error) or tries == len(_PAUSES_WHEN_BUSY):
                    raise StoreError(f"The store cannot be read: {error}.") from error
            await asyncio.sleep(_PAUSES_WHEN_BUSY[tries])
            tries += 1

    async def _commit(self, writes: list[Write]) -> list[Any]:
        def transaction() -> list[Any]:
            database = self._open_writer()
            database.execute("BEGIN IMMEDIATE")
            try:
                results = [write(database) for write in writes]
                database.execute("COMMIT")
            except BaseException:
                # This rolls back, whatever state the failure left.
                self._close_writer()
                raise
            return results

        return await self._in_thread(transaction)

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        work = asyncio.get_running_loop().run_in_executor(self._thread, function)
        try:
            return await asyncio.wait_for(work, _DISK_SECONDS)
        except asyncio.TimeoutError:
            raise StoreError(f"The store's disk did not answer in {_DISK_SECONDS:g} s.") from None
        except sqlite3.Error as error:
            raise StoreError(f"The store cannot be written: {error}.") from error

    def _open_writer(self) -> sqlite3.Connection:
        if self._writer is None:
            database = connect(self._path, _LOCK_SECONDS)
            database.execute("PRAGMA synchronous = FULL")
            database.execute("PRAGMA secure_delete = ON")
            self._writer = database
        return self._writer

    def _empty_log(self) -> bool:
        """The log holds earlier versions of pages, and so what has been erased."""
        database = self._open_writer()
        # Other writers wait as long as this does, and a reader may stay for hours.
        database.execute("PRAGMA busy_timeout = 200")
        try:
            busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        finally:
            database.execute(f"PRAGMA busy_timeout = {_LOCK_SECONDS * 1000:.0f}")
        return not busy

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def _close_writer(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


def _add(database: sqlite3.Connection, events: Sequence[NewEvent], session_seconds: float) -> int:
    now, new = time.time(), _not_yet_received(database, events)
    sessions = {e.session_id: session_owner(e.session_id or "") for e in new if not e.user_id}
    users = _register(database, {e.user_id for e in new if e.user_id})
    for owners in _parts(list(sessions.values())):
        # A visitor who returns after the expiry starts afresh, whether or not it has been tidied.
        database.execute(
            "DELETE FROM events WHERE owner IN (SELECT owner FROM sessions"
            f" WHERE expires <= ? AND owner IN ({_marks(owners)}))",
            (now, *owners),
        )
    renewed = [(owner, now + session_seconds) for owner in sessions.values()]
    _insert(database, "REPLACE INTO sessions VALUES {}", renewed)
    rows = []
    for e in new:
        owner = users[e.user_id] if e.user_id else sessions[e.session_id]
        rows.append((owner, e.time, e.received, e.item_id, e.type, e.request_id))
    _insert(database, "INSERT INTO events VALUES {}", rows)
    for session_id, user_id in logins(events):
        _merge(database, session_id, user_id)
    return len(new)


def _not_yet_received(database: sqlite3.Connection, events: Sequence[NewEvent]) -> list[NewEvent]:
    receipts = [fingerprint(event.event_id) if event.event_id else None for event in events]
    known: set[bytes] = set()
    for part in _parts([receipt for receipt in receipts if receipt]):
        found = database.execute(
            f"SELECT event FROM receipts WHERE event IN ({_marks(part)})", part
        )
        known.update(chain.from_iterable(found))
    new, rows, expires = [], [], int(time.time()) + RECEIPT_SECONDS
    for event, receipt in zip(events, receipts, strict=True):
        if receipt not in known:
            new.append(event)
            if receipt:
                known.add(receipt)
                rows.append((receipt, expires))
    _insert(database, "INSERT INTO receipts VALUES {}", rows)
    return new


def _register(database: sqlite3.Connection, user_ids: set[str]) -> dict[str, bytes]:
    owners = {user_id: user_owner(user_id) for user_id in user_ids}
    _insert(
        database,
        "INSERT INTO users VALUES {} ON CONFLICT (owner)"
        " DO UPDATE SET user_id = excluded.user_id WHERE user_id != excluded.user_id",
        [(owner, user_id.encode()) for user_id, owner in owners.items()],
    )
    return owners


def _merge(database: sqlite3.Connection, session_id: str, user_id: str) -> None:
    session = session_owner(session_id)
    ended = "DELETE FROM sessions WHERE owner = ? AND expires > ?"
    if database.execute(ended, (session, time.time())).rowcount:
        user = _register(database, {user_id})[user_id]
        database.execute("UPDATE events SET owner = ? WHERE owner = ?", (user, session))


def _put_changes(database: sqlite3.Connection, changes: Sequence[Change]) -> None:
    (latest,) = database.execute("SELECT max(version) FROM changes").fetchone()
    first = max((latest or 0) + 1, time.time_ns() // 1000)
    rows = [(version, *change) for version, change in enumerate(changes, first)]
    _insert(database, "REPLACE INTO changes VALUES {}", rows)


def _drop_expired(database: sqlite3.Connection) -> None:
    now = (time.time(),)
    oldest = f"WHERE expires <= ? ORDER BY expires LIMIT {_EXPIRED_A_TIDY}"
    for table in ("events", "sessions"):
        database.execute(
            f"DELETE FROM {table} WHERE owner IN (SELECT owner FROM sessions {oldest})", now
        )
    database.execute(
        f"DELETE FROM receipts WHERE event IN (SELECT event FROM receipts {oldest})", now
    )


def _insert(database: sqlite3.Connection, statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """`executemany` would win the GIL back from a busy event loop for each row."""
    for part in _parts(rows):
        values = ",".join([f"({_marks(part[0])})"] * len(part))
        database.execute(statement.format(values), list(chain.from_iterable(part)))


def _parts(rows: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (rows[at : at + _ROWS_A_STATEMENT] for at in range(0, len(rows), _ROWS_A_STATEMENT))


def _marks(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))
