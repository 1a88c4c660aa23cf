"""Helpers for the supervisor's loops, none of which may hold up another."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")
Say = Callable[[str], None]

UNSTABLE_SECONDS = 60.0
"""For this long after a crash, the next may well have the same cause."""
_CANCEL_AGAIN_SECONDS = 0.5


class Backoff:
    """No pause after a lone failure, and a doubling one while failures keep coming."""

    FIRST_SECONDS, LONGEST_SECONDS = 0.5, 30.0
    CALM_SECONDS = 30.0
    """This long without a failure forgives the earlier ones."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._pause = 0.0
        self._resumed = -float("inf")

    def after_failure(self) -> float:
        now = self._clock()
        if now - self._resumed > self.CALM_SECONDS:
            self._pause = 0.0
        else:
            self._pause = min(max(2 * self._pause, self.FIRST_SECONDS), self.LONGEST_SECONDS)
        self._resumed = now + self._pause
        return self._pause


def after(pause: float) -> str:
    """The end of a sentence that announces a restart."""
    return f" in {pause:g} s" if pause else ""


def in_thread(function: Callable[..., Result], *arguments: Any) -> Awaitable[Result]:
    """Like `asyncio.to_thread`, but the program can end without waiting for it."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def cancelled(*tasks: asyncio.Task[Any]) -> None:
    """Cancel until they end. `wait_for` and httpx drop a cancellation that comes with a result."""

    def insist(task: asyncio.Task[Any]) -> None:
        if task.cancel():
            task.get_loop().call_later(_CANCEL_AGAIN_SECONDS, insist, task)

    for task in tasks:
        insist(task)
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def running(*jobs: Awaitable[Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Run jobs beside the block, and cancel what is left of them at its end."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        yield tasks
    finally:
        await cancelled(*tasks)


async def first_of(*jobs: Awaitable[Any]) -> Any:
    """The outcome of the job that ends first. The others are cancelled."""
    async with running(*jobs) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()


async def all_of(*jobs: Awaitable[Any]) -> list[Any]:
    """The first failure cancels the other jobs."""
    async with running(*jobs) as tasks:
        return await asyncio.gather(*tasks)
