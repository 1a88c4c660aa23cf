"""The default store. Reads run on the event loop, since in WAL mode they wait for no writer.

Writes run in one thread, and those that wait together share a commit.
"""

from __future__ import annotations

import asyncio
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rankline_contract.catalogue.visits import Visit
from rankline_contract.recommender.mapping import StoredEvent
from rankline_server.common.coalescing import CoalescingQueue

from ..base import (
    CHANGES_PAGE,
    FORMAT_VERSION,
    MOST_EVENTS_READ,
    SCAN_PAGE,
    VISITS_PAGE,
    Change,
    NewEvent,
    StoredChange,
    StoreError,
    WriteHealth,
)
from ..upkeep import Tidying
from . import writes
from .file import Writer, connect, is_frozen
from .layout import ERASURE, read_as_current, session_owner, user_owner
from .purge import purge

Write = Callable[[sqlite3.Connection], Any]

_DISK_SECONDS = 15.0
_PAUSES_WHEN_BUSY = (0.002, 0.02, 0.1)
# Other workers' writes get their turn in it.
_PAUSE_BETWEEN_CHORES = 0.02
_UNDER_WAY = "The store's file is still being cleared of the erased events."

_LATEST = f"ORDER BY time DESC, received DESC LIMIT {MOST_EVENTS_READ}"
_OF_USER = f"SELECT time, received, item_id, type, id FROM events WHERE owner = ? {_LATEST}"
_OF_SESSION = f"""SELECT time, received, item_id, type, id FROM events
    WHERE owner = (SELECT owner FROM sessions WHERE owner = ? AND expires > ?) {_LATEST}"""
_OF_BOTH = f"SELECT *, 0 FROM ({_OF_USER}) UNION ALL SELECT *, 1 FROM ({_OF_SESSION})"
_CHANGES = f"""SELECT key, value, version FROM changes
    WHERE version > ? ORDER BY version LIMIT {CHANGES_PAGE}"""
_VISITS = f"SELECT * FROM visits WHERE version > ? ORDER BY version LIMIT {VISITS_PAGE}"
_PAGE = """SELECT user_id, expires, owner, item_id, time, received, type, request_id, id, value
    FROM events LEFT JOIN users USING (owner) LEFT JOIN sessions USING (owner)
    WHERE events.rowid > ? AND events.rowid <= ? AND time >= ? AND received >= ?
    ORDER BY events.rowid"""
_NEWEST = "SELECT max(received) FROM events WHERE rowid > ? AND rowid <= ?"
_DISORDER_MICROSECONDS = 3_600 * 10**6
_ANY_EXPIRED = """SELECT 1 FROM sessions WHERE expires <= ?1
    UNION ALL SELECT 1 FROM receipts WHERE expires <= ?1 LIMIT 1"""


class SqliteStore:
    def __init__(self, path: Path, session_seconds: float) -> None:
        self._path, self._session_seconds = path, session_seconds
        self._reader: sqlite3.Connection | None = None
        self._writer = Writer(path)
        self._thread = ThreadPoolExecutor(1, "store")
        self._closing = threading.Event()
        self._write = CoalescingQueue(self._commit).submit
        self._tidying = Tidying(self._purge, self._holds_erased, _UNDER_WAY)
        self.health = WriteHealth(self._try_a_write, always=False)

    async def add(self, events: Sequence[NewEvent]) -> int:
        lifetime = self._session_seconds
        return await self._write(lambda db: writes.add(db, events, lifetime), len(events))

    async def read(
        self, user_id: str | None, session_id: str | None
    ) -> tuple[list[StoredEvent], list[StoredEvent]]:
        if not session_id:
            return await self._select(_OF_USER, user_owner(user_id or "")), []
        session = session_owner(session_id), time.time()
        if not user_id:
            return [], await self._select(_OF_SESSION, *session)
        rows = await self._select(_OF_BOTH, user_owner(user_id), *session)
        return [row[:5] for row in rows if not row[5]], [row[:5] for row in rows if row[5]]

    async def scan(
        self, since: int | None = None, received: int = 0
    ) -> AsyncIterator[list[NewEvent]]:
        # One long read would keep erased data in the log. A merge leaves each row in its place, so
        # short reads by rowid meet every event once.
        [(last,)] = await self._select("SELECT coalesce(max(rowid), 0) FROM events")
        now, limits = time.time(), (-(2**62) if since is None else since, received)
        for place in range(await self._last_before(received, last), last, SCAN_PAGE):
            rows = await self._select(_PAGE, place, min(place + SCAN_PAGE, last), *limits)
            page = []
            for user, expires, owner, item_id, at, came, kind, *rest in rows:
                if user or (expires or 0) > now:
                    user, session = (user.decode(), None) if user else (None, owner[1:].hex())
                    page.append(NewEvent(user, session, item_id, at, came, kind, None, *rest))
            if page:
                yield page
            await asyncio.sleep(0)

    async def _last_before(self, received: int, place: int) -> int:
        """Rows are in order of receipt, but for the workers' batches and a clock that was set."""
        while received and place > 0:
            [(newest,)] = await self._select(_NEWEST, place - SCAN_PAGE, place)
            if newest is not None and newest < received - _DISORDER_MICROSECONDS:
                return place
            place -= SCAN_PAGE
        return 0

    async def merge(self, session_id: str, user_id: str) -> None:
        await self._write(lambda database: writes.merge(database, [(session_id, user_id)]))

    async def erase(self, user_id: str, until: int) -> dict[int, int]:
        return await self._write(lambda database: writes.erase(database, user_id, until))

    async def put_changes(self, changes: Sequence[Change]) -> None:
        await self._write(lambda database: writes.put_changes(database, changes), len(changes))

    async def changes_after(self, version: int) -> tuple[int, list[StoredChange]]:
        rows = await self._select(_CHANGES, version)
        return rows[-1][2] if rows else version, rows

    async def visits_after(self, version: int) -> list[Visit]:
        return await self._select(_VISITS, version)

    async def tidy(self) -> list[str]:
        return await self._tidying.run()

    async def close(self) -> None:
        self._closing.set()
        await self._tidying.stop()
        self._close_reader()
        await self._in_thread(self._writer.close)
        self._thread.shutdown(wait=False)

    async def _holds_erased(self) -> bool:
        return bool(await self._select("SELECT 1 FROM purges WHERE due = ?", ERASURE))

    async def _purge(self) -> None:
        while True:
            if expired := await self._select(_ANY_EXPIRED, time.time()):
                await self._write(lambda db: writes.drop_some_expired(db, self._session_seconds))
            if await self._select("SELECT 1 FROM purges WHERE due <= ?", time.time()):
                with _as_store_error():
                    await asyncio.to_thread(purge, self._path, self._closing)
            elif not expired:
                return
            await asyncio.sleep(_PAUSE_BETWEEN_CHORES)

    async def _try_a_write(self) -> None:
        await self._write(lambda db: db.execute(f"PRAGMA user_version = {FORMAT_VERSION}").rowcount)

    async def _select(self, statement: str, *values: Any) -> list[Any]:
        tries = 0
        while True:
            try:
                if frozen := self._reader is None and is_frozen(self._path):
                    # Such a connection would never notice a gateway that starts later.
                    with closing(self._connect(frozen)) as reader:
                        return reader.execute(statement, values).fetchall()
                self._reader = self._reader or self._connect(frozen)
                return self._reader.execute(statement, values).fetchall()
            except sqlite3.Error as error:
                self._close_reader()
                # Another process may hold the file for a moment, to recover or remove its log.
                if "locked" not in str(error) or tries == len(_PAUSES_WHEN_BUSY):
                    raise StoreError(f"The store cannot be read: {error}.") from error
            await asyncio.sleep(_PAUSES_WHEN_BUSY[tries])
            tries += 1

    def _connect(self, frozen: bool) -> sqlite3.Connection:
        read_as_current(reader := connect(self._path, 0, frozen))
        return reader

    async def _commit(self, group: list[Write]) -> list[Any]:
        def transaction() -> list[Any]:
            with self._writer.locked() as database:
                database.execute("BEGIN IMMEDIATE")
                results = [write(database) for write in group]
                database.execute("COMMIT")
            return results

        with self.health.watching():
            return await self._in_thread(transaction)

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        work = asyncio.get_running_loop().run_in_executor(self._thread, function)
        with _as_store_error():
            try:
                return await asyncio.wait_for(work, _DISK_SECONDS)
            except asyncio.TimeoutError:
                late = f"The store's disk did not answer in {_DISK_SECONDS:g} s."
                raise StoreError(late) from None

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"The store cannot be written: {error}.") from error
