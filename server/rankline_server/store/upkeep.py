"""The chores that both stores have: purging their files, and knowing whether writes work."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from .base import StoreError

_WAIT_SECONDS = 2.0
_REST_SECONDS = 30.0
_PROBE_SECONDS = 1.0
_LONGEST_PURGE_INTERVAL = 3_600


def purge_time(expiry: float, session_seconds: float) -> int:
    """A purge goes through the whole store, so the sessions that expire in an hour share one."""
    interval = min(math.ceil(session_seconds), _LONGEST_PURGE_INTERVAL) or 1
    return (int(expiry) // interval + 1) * interval


class Tidying:
    """Waits a moment for a purge, which goes on in the background if it takes longer."""

    def __init__(
        self,
        purge: Callable[[], Awaitable[None]],
        holds_erased: Callable[[], Awaitable[bool]],
        under_way: str,
    ) -> None:
        """`purge` returns when nothing is due, or raises a StoreError that says what hinders it."""
        self._purge, self._holds_erased, self._under_way = purge, holds_erased, under_way
        self._task: asyncio.Task[list[str]] | None = None
        self._rests_until = 0.0

    async def run(self) -> list[str]:
        # A try that fails can cost a fork, or hold up writes. Only an erasure is worth that often.
        if monotonic() < self._rests_until and not await self._holds_erased():
            return []
        deadline = monotonic() + _WAIT_SECONDS
        # A purge that was just ending may have missed the latest erasure, hence the loop.
        while (left := deadline - monotonic()) > 0:
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._obstacles())
            done, _ = await asyncio.wait([self._task], timeout=left)
            obstacles = done.pop().result() if done else []
            if not await self._holds_erased():
                return []
            if obstacles:
                return obstacles
        return [self._under_way]

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _obstacles(self) -> list[str]:
        try:
            await self._purge()
        except StoreError as error:
            self._rests_until = monotonic() + _REST_SECONDS
            return [str(error)]
        self._rests_until = 0.0
        return []


class WriteHealth:
    def __init__(self, try_a_write: Callable[[], Awaitable[None]], always: bool) -> None:
        """Unless `always`, a write is tried only after one has failed."""
        self._try_a_write, self._always = try_a_write, always
        self.failure: str | None = None
        """Why this worker's writes fail, or None while they work."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.failure = str(error)
            raise

    async def keep_up(self) -> None:
        while True:
            if self._always or self.failure:
                with suppress(StoreError), self.watching():
                    await self._try_a_write()
                    self.failure = None
            await asyncio.sleep(_PROBE_SECONDS)
