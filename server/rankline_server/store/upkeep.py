"""When and how both stores purge their files."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic

from ..common.background import cancelled
from .base import StoreError

_WAIT_SECONDS = 2.0
_REST_SECONDS = 30.0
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
            await cancelled(self._task)

    async def _obstacles(self) -> list[str]:
        try:
            await self._purge()
        except StoreError as error:
            self._rests_until = monotonic() + _REST_SECONDS
            return [str(error)]
        self._rests_until = 0.0
        return []
