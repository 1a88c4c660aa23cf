"""Lets the jobs that wait at one moment share a call. A lone job never waits for others."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
Waiting = tuple[Any, asyncio.Future[Any], int]
"""A job, where its result goes, and its size."""

# In events or changes. A larger commit would keep other workers from the store for too long.
_LARGEST_SIZE = 5_000


class CoalescingQueue(Generic[Job, Result]):
    """`run` takes a group of `most` jobs or fewer, and gives a result for each."""

    def __init__(
        self,
        run: Callable[[list[Job]], Awaitable[Sequence[Result]]],
        most: int = 250,
        at_once: int = 1,
    ) -> None:
        self._run, self._most, self._at_once = run, most, at_once
        self._waiting: deque[Waiting] = deque()
        # The loop holds its tasks only weakly.
        self._runners: set[asyncio.Task[None] | None] = set()

    def submit(self, job: Job, size: int = 0) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._waiting.append((job, future, size))
        if len(self._runners) < self._at_once:
            self._runners.add(loop.create_task(self._run_all()))
        return future

    async def _run_all(self) -> None:
        try:
            while self._waiting:
                group: list[Waiting] = []
                most, room = await self._next_most(), _LARGEST_SIZE
                while self._waiting and room > 0 and len(group) < most:
                    group.append(self._waiting.popleft())
                    room -= group[-1][2]
                await self._answer(group)
                if self._waiting:
                    # Lets the finished replies go out before the next group holds the loop.
                    await asyncio.sleep(0)
        finally:
            self._runners.discard(asyncio.current_task())

    async def _next_most(self) -> int:
        return self._most

    async def _answer(self, group: list[Waiting]) -> None:
        try:
            results = await self._run([job for job, _, _ in group])
        except Exception as error:  # Each caller reports it.
            return await self._recover(group, error)
        for (_, future, _), result in zip(group, results, strict=True):
            if not future.done():
                future.set_result(result)

    async def _recover(self, group: list[Waiting], error: Exception) -> None:
        """Those behind fail too, or the last would sit through everyone's timeouts."""
        fail((*group, *self._waiting), error)
        self._waiting.clear()


def fail(group: Iterable[Waiting], error: Exception) -> None:
    for _, future, _ in group:
        if not future.done():
            future.set_exception(error)
