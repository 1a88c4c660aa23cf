"""Reads a whole store from a command, beside the gateways that write to it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import orjson

from rankline_contract.base.times import CLOCK_SKEW_SECONDS
from rankline_contract.recommender.history import Erased, session_digest, user_digest

from .base import CHANGES_PAGE, ERASED, NewEvent, Store


def void_before(tombstone: int) -> int:
    """The epoch microsecond of receipt from which an erased user's events count again."""
    return (tombstone - CLOCK_SKEW_SECONDS + 1) * 1_000_000


class Scan:
    """One pass over a store, which it closes at the end."""

    def __init__(self, store: Store, recorded: Callable[[], Erased]) -> None:
        """`recorded` reads the repository's tombstones."""
        self._store, self._recorded = store, recorded
        self._version = 0
        self.erased: dict[int, int] = {}
        """The tombstones of the store and of the repository."""
        self.void: dict[int, int] = {}
        """For a user's digest, the epoch microsecond before which received events do not count.

        An erasure deletes the user's events from the store. These are the other cases: it came
        during the scan, when earlier pages may have had the user, or the store is an older copy.
        """

    def pages(self, since: int | None, received: int = 0) -> Iterator[list[NewEvent]]:
        pages = self._store.scan(since, received)
        with self._running() as run:
            while (page := run(anext(pages, None))) is not None:
                self._take(run(self._new_tombstones()))
                if page := [event for event in page if self._counts(event)]:
                    yield page
            self._take(run(self._new_tombstones()))
            self._take_recorded()

    def tombstones(self) -> dict[int, int]:
        with self._running():
            return self.erased

    @contextmanager
    def _running(self) -> Iterator[Callable[[Any], Any]]:
        loop = asyncio.new_event_loop()
        run = loop.run_until_complete
        try:
            self.erased.update(run(self._new_tombstones()))
            self._take_recorded()
            yield run
        finally:
            run(loop.shutdown_asyncgens())
            run(self._store.close())
            loop.close()

    def _counts(self, event: NewEvent) -> bool:
        if not self.void:
            return True
        user = event.user_id
        digest = user_digest(user) if user else session_digest(event.session_id or "")
        return event.received >= self.void.get(digest, -math.inf)

    def _take_recorded(self) -> None:
        recorded = self._recorded().items()
        self._take({u: until for u, until in recorded if until > self.erased.get(u, -math.inf)})

    def _take(self, tombstones: Erased) -> None:
        for user, until in tombstones.items():
            self.erased[user] = max(until, self.erased.get(user, until))
            self.void[user] = void_before(self.erased[user])

    async def _new_tombstones(self) -> dict[int, int]:
        found = {}
        while True:
            self._version, page = await self._store.changes_after(self._version)
            for key, value, _ in page:
                kind, *names = orjson.loads(key)
                if kind == ERASED:
                    found[names[0]] = orjson.loads(value)
            if len(page) < CHANGES_PAGE:
                return found
