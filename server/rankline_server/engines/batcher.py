"""Joins the jobs that wait at one moment into a batch. A lone job never waits for others."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from rankline_contract.errors import ServingError

from ..http.connections import Connections
from .engine import Engine
from .shedding import Gate, Overloaded

_LARGEST_BATCH = 16
# While a batch holds the event loop, nothing is read, answered or refused.
_LONGEST_HOLD = 0.02

_Waiting = tuple[Any, asyncio.Future[Any], float]


@dataclass(frozen=True)
class Pacing:
    """What the batchers of one release share."""

    engine: Engine
    gate: Gate
    connections: Connections
    deadline_seconds: float
    observe_wait: Callable[[float], None]


class Batcher:
    def __init__(self, run: Callable[[list[Any]], Awaitable[Sequence[Any]]], pacing: Pacing):
        self._run, self._pacing = run, pacing
        self._parallel = pacing.engine.parallel_batches
        self._waiting: list[_Waiting] = []
        self._runners: set[asyncio.Task[None]] = set()
        self._running = 0

    def submit(self, job: Any, arrived: float) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._waiting.append((job, future, arrived))
        if self._running < self._parallel:
            self._running += 1
            runner = loop.create_task(self._run_all())
            # The loop holds its tasks only weakly.
            self._runners.add(runner)
            runner.add_done_callback(self._runners.discard)
        return future

    async def _run_all(self) -> None:
        connections, gate = self._pacing.connections, self._pacing.gate
        try:
            while self._waiting:
                size = _LARGEST_BATCH
                if self._parallel == 1:
                    if connections.arriving:
                        await connections.take_in()
                    if gate.seconds_each * size > _LONGEST_HOLD:
                        size = max(int(_LONGEST_HOLD / gate.seconds_each), 1)
                batch = self._waiting[:size]
                del self._waiting[:size]
                await self._answer(batch)
                if self._waiting:
                    # Lets the finished replies go out before the next batch holds the loop.
                    await asyncio.sleep(0)
        finally:
            self._running -= 1

    async def _answer(self, batch: list[_Waiting], again: bool = False) -> None:
        pacing, started, due = self._pacing, monotonic(), []
        for waiting in batch:
            waited = started - waiting[2]
            if not again:
                pacing.observe_wait(waited)
            if waited <= pacing.deadline_seconds:
                due.append(waiting)
            else:
                _fail([waiting], Overloaded("this request waited past its deadline"))
        if not due:
            return
        try:
            answers = await self._run([job for job, _, _ in due])
        except Exception as error:  # Each request reports it.
            if len(due) == 1 or (isinstance(error, ServingError) and not pacing.engine.healthy):
                return _fail(due, error)
        else:
            pacing.gate.learn((monotonic() - started) / (len(due) * self._running))
            for (_, future, _), answer in zip(due, answers, strict=True):
                if not future.done():
                    future.set_result(answer)
            return
        # One job may be at fault, and must not fail the others.
        for waiting in due:
            await self._answer([waiting], again=True)


def _fail(batch: list[_Waiting], error: Exception) -> None:
    for _, future, _ in batch:
        if not future.done():
            future.set_exception(error)
