"""Joins requests into batches for a release's models."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any

from rankline_contract.errors import ServingError

from ..common.coalescing import CoalescingQueue, Waiting, fail
from .engine import Engine
from .shedding import LoadShedder, Overloaded

_LARGEST_BATCH = 16
# While a batch holds the event loop, nothing is read, answered or refused.
_LONGEST_HOLD = 0.02


class RequestBatcher(CoalescingQueue[tuple[Any, float], Any]):
    """A job is what `operation` takes for one request, and when that request arrived."""

    def __init__(
        self,
        operation: Callable[[list[Any]], Awaitable[Sequence[Any]]],
        engine: Engine,
        shedder: LoadShedder,
        observe_wait: Callable[[float], None],
    ) -> None:
        super().__init__(self._run_batch, _LARGEST_BATCH, engine.parallel_batches)
        self._operation, self._engine = operation, engine
        self._shedder, self._observe_wait = shedder, observe_wait

    async def _next_most(self) -> int:
        if self._at_once == 1:
            if self._shedder.connections_arriving:
                await self._shedder.accept_backlog()
            if (each := self._shedder.seconds_each) * self._most > _LONGEST_HOLD:
                return max(int(_LONGEST_HOLD / each), 1)
        return self._most

    async def _answer(self, group: list[Waiting], again: bool = False) -> None:
        now, due = monotonic(), []
        for waiting in group:
            waited = now - waiting[0][1]
            if not again:
                self._observe_wait(waited)
            if waited <= self._shedder.deadline_seconds:
                due.append(waiting)
            else:
                fail([waiting], Overloaded("this request waited past its deadline"))
        if due:
            await super()._answer(due)

    async def _run_batch(self, jobs: list[tuple[Any, float]]) -> Sequence[Any]:
        started = monotonic()
        answers = await self._operation([job for job, _ in jobs])
        self._shedder.learn((monotonic() - started) / (len(jobs) * len(self._runners)))
        return answers

    async def _recover(self, group: list[Waiting], error: Exception) -> None:
        if len(group) == 1 or (isinstance(error, ServingError) and not self._engine.healthy):
            return fail(group, error)
        # One job may be at fault, and must not fail the others.
        for waiting in group:
            await self._answer([waiting], again=True)
