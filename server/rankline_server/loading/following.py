"""Follows a gateway's store from a program that has no event loop, or one of its own."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rankline_contract.manifest.release import Release
from rankline_contract.recommender.history import user_digest
from rankline_contract.recommender.mapping import StoredEvent

from ..engines.engine import Engine
from ..store.base import Store, StoreError
from ..store.changes import Changes
from ..store.scanning import void_before
from .release import LoadedRelease

Result = TypeVar("Result")
_COUNTING_SECONDS = 600


class Follower:
    """It only reads, and only when asked. Threads may share it."""

    def __init__(self, release: Release, engine: Engine, store: Store | None) -> None:
        self._store, self._changes, self._lock = store, Changes(store), threading.Lock()
        self.loaded = LoadedRelease(release, engine, self._changes, reads_erasures=True)
        if store is not None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, _close, self._loop, store)

    def events(self, visitors: Sequence[tuple[str, str]]) -> list[list[StoredEvent]]:
        """Of each user and session. The release is then as up to date as a gateway's."""
        with self._lock:
            if self._store is None:
                self.loaded.refresh()
                return [[] for _ in visitors]
            return _wait(self._loop, self._events(self._store, visitors))

    def user_ids(self) -> set[str]:
        """Those with stored events."""

        async def scan(store: Store) -> set[str]:
            return {e.user_id async for page in store.scan() for e in page if e.user_id}

        with self._lock:
            return set() if self._store is None else _wait(self._loop, scan(self._store))

    async def _events(
        self, store: Store, visitors: Sequence[tuple[str, str]]
    ) -> list[list[StoredEvent]]:
        changes, loaded = self._changes, self.loaded
        # After a failure, this makes it try again.
        changes.store_answered()
        await changes.catch_up()
        if changes.failure is not None:
            raise StoreError(f"{changes.failure} To do without it, give the store as none.")
        loaded.refresh()
        if loaded.counts is not None:
            await loaded.counts.catch_up(_COUNTING_SECONDS)

        async def read(user: str, session: str) -> list[StoredEvent]:
            of_user, of_session = await store.read(user, session) if user or session else ([], [])
            # The store may be a copy from before an erasure.
            if until := changes.erased.get(user_digest(user)):
                of_user = [event for event in of_user if event[1] >= void_before(until)]
            return of_user + of_session

        return await asyncio.gather(*(read(*visitor) for visitor in visitors))


def _wait(loop: asyncio.AbstractEventLoop, work: Awaitable[Result]) -> Result:
    """A thread that runs a loop, as a notebook's does, cannot run another."""
    if _is_in_a_loop():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(loop.run_until_complete, work).result()
    return loop.run_until_complete(work)


def _is_in_a_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def _close(loop: Any, store: Store) -> None:
    # At exit no thread can be started, and the system closes everything anyway.
    if threading.main_thread().is_alive():
        _wait(loop, store.close())
    loop.close()
