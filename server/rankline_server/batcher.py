"""Joins the queries that wait at one moment into a batch. A lone query never waits for others."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from rankline_contract.pipeline import Steps
from rankline_contract.query import Answer, Query

from .engines import Engine

_LARGEST_BATCH = 16


class Batcher:
    def __init__(
        self, operation: Callable[[Sequence[Query]], Steps[list[Answer]]], engine: Engine
    ) -> None:
        self._operation, self._engine = operation, engine
        self._waiting: list[tuple[Query, asyncio.Future[Answer]]] = []
        self._runners: set[asyncio.Task[None]] = set()
        self._running = 0

    def submit(self, query: Query) -> asyncio.Future[Answer]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Answer] = loop.create_future()
        self._waiting.append((query, future))
        if self._running < self._engine.parallel_batches:
            self._running += 1
            runner = loop.create_task(self._run())
            # The loop holds its tasks only weakly.
            self._runners.add(runner)
            runner.add_done_callback(self._runners.discard)
        return future

    async def _run(self) -> None:
        try:
            while self._waiting:
                batch = self._waiting[:_LARGEST_BATCH]
                del self._waiting[:_LARGEST_BATCH]
                await self._answer(batch)
                if self._waiting:
                    # Lets the finished replies go out before the next batch holds the loop.
                    await asyncio.sleep(0)
        finally:
            self._running -= 1

    async def _answer(self, batch: list[tuple[Query, asyncio.Future[Answer]]]) -> None:
        try:
            answers = await self._engine.run(self._operation([query for query, _ in batch]))
        except Exception as error:  # Each request reports it.
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
            return
        for (_, future), answer in zip(batch, answers, strict=True):
            if not future.done():
                future.set_result(answer)
