"""Lets the calls that wait at one moment share a commit, or a round trip."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

# In events or changes. A larger commit would keep other workers from the store for too long.
_LARGEST_GROUP = 5_000
_LEAST_SIZE = 20


class Grouped(Generic[Job, Result]):
    def __init__(self, run: Callable[[list[Job]], Awaitable[Sequence[Result]]]) -> None:
        self._run = run
        self._waiting: deque[tuple[Job, asyncio.Future[Result], int]] = deque()
        self._runner: asyncio.Task[None] | None = None

    def submit(self, job: Job, size: int = 0) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((job, future, max(size, _LEAST_SIZE)))
        if self._runner is None:
            self._runner = loop.create_task(self._run_all())
        return future

    async def _run_all(self) -> None:
        try:
            while self._waiting:
                group, room = [], _LARGEST_GROUP
                while self._waiting and room > 0:
                    group.append(self._waiting.popleft())
                    room -= group[-1][2]
                try:
                    results = await self._run([job for job, _, _ in group])
                except Exception as error:  # Each caller reports it.
                    # Those behind fail too, or the last would sit through everyone's timeouts.
                    for _, future, _ in (*group, *self._waiting):
                        if not future.done():
                            future.set_exception(error)
                    return self._waiting.clear()
                for (_, future, _), result in zip(group, results, strict=True):
                    if not future.done():
                        future.set_result(result)
        finally:
            self._runner = None
