"""The supervisor's side of the workers: it gives the orders, and replaces a worker that fails."""

from __future__ import annotations

import asyncio
import multiprocessing
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from rankline_contract.errors import ServingError

from ..common.background import UNSTABLE_SECONDS, Backoff, Say, after, all_of, first_of
from ..common.options import worker_died
from ..common.worker_protocol import Link, Orders, Report, Split, Status, Ticket
from ..loading.switching import DRAIN_SECONDS
from .worker import Job, work

_POLL_SECONDS = 0.01
_PING_SECONDS = 1.0
_KEEP_ENDING = "Workers keep ending while they load it. Is memory short?"
_SILENT_PINGS, _SILENT_PINGS_AT_START = 60, 600


@dataclass
class _Worker:
    process: BaseProcess
    link: Link | None = None
    report: Report = field(default_factory=Report)


class Pool:
    def __init__(self, job: Job, listener: socket.socket, size: int, say: Say) -> None:
        self._job, self._listener, self._size, self._say = job, listener, size, say
        self._workers: dict[int, _Worker] = {}
        self._orders = Orders()
        self._started = False
        self._last_failure = -float("inf")
        self._ended_loading: Counter[str] = Counter()
        """How many workers each release has taken with it."""

    @property
    def status(self) -> Status:
        return self._orders.status

    def note(self, **changes: Any) -> None:
        """Change the status that every worker shows."""
        if (status := replace(self.status, **changes)) != self.status:
            self._order(status=status)

    async def keep_running(self) -> None:
        """Ends only if a worker fails before all have started."""
        await all_of(*map(self._keep, range(self._size)))

    async def load(self, name: str, ticket: Ticket, as_live: bool = False) -> None:
        """Return once every worker could serve this release, or raise why one cannot."""
        hold, serve = self._orders.hold | {name: ticket}, self._orders.serve
        del self._ended_loading[name]
        if not as_live or time.monotonic() - self._last_failure > UNSTABLE_SECONDS:
            return await self._until_loaded(name, self._order(hold=hold))
        # The served release may be what ends the workers. So that it cannot block its own rollback,
        # those that start meanwhile take the new one alone. The others serve on.
        try:
            await self._until_loaded(name, self._order(hold={name: ticket}, serve=None))
        finally:
            self._order(hold=hold, serve=serve)

    async def _until_loaded(self, name: str, serial: int) -> None:
        restarts = self.status.worker_restarts
        while True:
            reports = [w.report for w in self._workers.values() if w.report.serial >= serial]
            for report in reports:
                if name in report.failed:
                    raise ServingError(report.failed[name])
            if sum(name in report.ready for report in reports) == self._size:
                return
            if self.status.worker_restarts - restarts > self._size:
                raise ServingError(_KEEP_ENDING)
            await asyncio.sleep(_POLL_SECONDS)

    def route(self, live: str, split: Split) -> None:
        """Send requests to releases that are loaded."""
        if (live, split) != (self._orders.serve, self._orders.split):
            self._order(serve=live, split=split)

    async def keep_only(self, names: list[str]) -> None:
        """Return once no request uses another release. A new worker loads them in this order."""
        serial = self._order(hold={name: self._orders.hold[name] for name in names})
        await self._until(lambda r: not r.held or (r.serial >= serial and {*r.held} <= {*names}))

    def faults(self) -> dict[str, str]:
        """Why a release cannot be loaded by some worker, by its name."""
        found = {n: _KEEP_ENDING for n, count in self._ended_loading.items() if count > self._size}
        for worker in self._workers.values():
            found |= worker.report.failed
        return found

    async def wait_until_accepting(self) -> None:
        await self._until(lambda report: report.accepting)
        self._started = True

    async def stop(self) -> None:
        """Let the workers answer the requests that they have accepted."""
        self._listener.close()
        for worker in self._workers.values():
            # One that still waits for its first release would not heed SIGTERM.
            (worker.process.terminate if worker.report.accepting else worker.process.kill)()
        await all_of(*(self._bury(worker, DRAIN_SECONDS + 2) for worker in self._workers.values()))

    def _order(self, **changes: Any) -> int:
        self._orders = replace(self._orders, serial=self._orders.serial + 1, **changes)
        for worker in self._workers.values():
            if worker.link is not None:
                worker.link.send(self._orders)
        return self._orders.serial

    async def _until(self, condition: Callable[[Report], bool]) -> None:
        while not all(condition(worker.report) for worker in self._workers.values()):
            await asyncio.sleep(_POLL_SECONDS)

    async def _keep(self, place: int) -> NoReturn:
        backoff = Backoff()
        while True:
            try:
                fault = await self._run_one(place)
            except OSError as error:
                if not self._started:
                    raise
                fault = f"A worker could not be started ({error})"
            pause, self._last_failure = backoff.after_failure(), time.monotonic()
            self._say(f"{fault}, and is starting again{after(pause)}.")
            self.note(worker_restarts=self.status.worker_restarts + 1)
            await asyncio.sleep(pause)

    async def _run_one(self, place: int) -> str:
        ours, theirs = socket.socketpair()
        with theirs:
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=work, args=(self._job, self._listener, theirs))
            process.start()
        worker = self._workers[place] = _Worker(process)
        worker.link = await Link.open(ours)
        responsive = await self._attend(worker, worker.link)
        fatal, loading, worker.report = worker.report.fatal, worker.report.loading, Report()
        if loading is not None:
            self._ended_loading[loading] += 1
        await self._bury(worker, DRAIN_SECONDS if responsive else 0)
        del self._workers[place]
        # The first release to be held is the live one, and a variant's cannot stop the start.
        if not self._started and loading not in list(self._orders.hold)[1:]:
            raise ServingError(fatal or "A gateway worker failed to start. Its error is above.")
        if not responsive:
            return "A worker stopped responding, was killed"
        return f"A worker ended with code {process.exitcode}" + (f" ({fatal})" if fatal else "")

    async def _attend(self, worker: _Worker, link: Link) -> bool:
        """Read its reports until it ends (True) or falls silent (False)."""
        link.send(self._orders)
        while True:
            limit = _SILENT_PINGS if worker.report.accepting else _SILENT_PINGS_AT_START
            message = await first_of(link.receive(), self._ping(link, limit))
            if not message:
                return message is None
            last, worker.report = worker.report, Report(**message)
            if last.loading in worker.report.ready:
                del self._ended_loading[last.loading]
            name = self._orders.serve
            if name is not None and name in worker.report.failed.keys() - last.failed.keys():
                self._say(f"A worker cannot load release {name}. {worker.report.failed[name]}")

    async def _ping(self, link: Link, limit: int) -> bool:
        await asyncio.sleep(_PING_SECONDS)
        link.send(self._orders)
        # In steps, so that time for which the whole machine was paused does not count.
        for _ in range(limit):
            await asyncio.sleep(_PING_SECONDS)
        return False

    async def _bury(self, worker: _Worker, patience: float) -> None:
        for _ in range(round(patience / _POLL_SECONDS)):
            if not worker.process.is_alive():
                break
            await asyncio.sleep(_POLL_SECONDS)
        worker.process.kill()
        while worker.process.is_alive():
            await asyncio.sleep(_POLL_SECONDS)
        if worker.link is not None:
            worker.link.close()
        assert worker.process.pid is not None
        worker_died(self._job.options, worker.process.pid)
