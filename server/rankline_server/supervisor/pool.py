"""The supervisor's side of the workers: it says what to serve, and replaces a worker that fails."""

from __future__ import annotations

import asyncio
import multiprocessing
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from prometheus_client.multiprocess import mark_process_dead

from rankline_contract.errors import ServingError

from ..common.background import UNSTABLE_SECONDS, Backoff, Say, after, all_of, first_of
from ..common.options import WorkerSetup
from ..common.worker_protocol import (
    ControlSocket,
    DesiredState,
    Routing,
    Status,
    VerifiedRelease,
    WorkerState,
)
from ..loading.release import DRAIN_SECONDS
from ..telemetry.metrics import keep_only_counts_of
from .worker import work

_POLL_SECONDS = 0.01
_PING_SECONDS = 1.0
_RELEASES_IN_METRICS = 4
_KEEP_ENDING = "Workers keep ending while they load it. Is memory short?"
_SILENT_PINGS, _SILENT_PINGS_AT_START = 60, 600


@dataclass
class _Worker:
    process: BaseProcess
    control: ControlSocket | None = None
    report: WorkerState = field(default_factory=WorkerState)


class WorkerPool:
    def __init__(self, setup: WorkerSetup, listener: socket.socket, size: int, say: Say) -> None:
        self._setup, self._listener, self._size, self._say = setup, listener, size, say
        self._workers: dict[int, _Worker] = {}
        self._desired = DesiredState()
        self._verified: dict[str, VerifiedRelease] = {}
        self._started = False
        self._loaded_last: list[str] = []
        self._last_failure = -float("inf")
        self._ended_loading: Counter[str] = Counter()
        """How many workers each release has taken with it."""

    @property
    def status(self) -> Status:
        return self._desired.status

    def note(self, **changes: Any) -> None:
        """Change the status that every worker shows."""
        if (status := replace(self.status, **changes)) != self.status:
            self._ask(status=status)

    async def keep_running(self) -> None:
        """Ends only if a worker fails before all have started."""
        await all_of(*map(self._keep, range(self._size)))

    @contextmanager
    def switching_to(self, name: str, verified: VerifiedRelease) -> Iterator[None]:
        """The served release may be what ends the workers. So that it cannot block or outlast its
        own rollback, those that start meanwhile take the new one alone. The others serve on."""
        hold, serve = self._desired.hold, self._desired.serve
        if time.monotonic() - self._last_failure <= UNSTABLE_SECONDS:
            self._ask(hold={name: verified}, serve=None)
        try:
            yield
        except BaseException:
            self._ask(hold=hold | self._desired.hold, serve=serve)
            raise

    async def load(self, name: str, verified: VerifiedRelease) -> None:
        """Return once every worker could serve this release, or raise why one cannot."""
        self._verified[name] = verified
        del self._ended_loading[name]
        serial = self._ask(hold=self._desired.hold | {name: verified})
        restarts = self.status.worker_restarts
        while True:
            reports = [w.report for w in self._workers.values() if w.report.serial >= serial]
            for report in reports:
                if name in report.failed:
                    raise ServingError(report.failed[name])
            if sum(name in report.ready for report in reports) == self._size:
                others = [other for other in self._loaded_last if other != name]
                self._loaded_last = [name, *others][:_RELEASES_IN_METRICS]
                return
            if self.status.worker_restarts - restarts > self._size:
                raise ServingError(_KEEP_ENDING)
            await asyncio.sleep(_POLL_SECONDS)

    def route(self, live: str, routing: Routing) -> None:
        """Send requests to releases that are loaded."""
        if (live, routing) != (self._desired.serve, self._desired.routing):
            self._ask(serve=live, routing=routing)

    async def keep_only(self, names: list[str]) -> None:
        """Return once no request uses another release. A new worker loads them in this order."""
        self._verified = {name: self._verified[name] for name in names}
        serial = self._ask(hold=dict(self._verified))
        await self._until(lambda r: not r.held or (r.serial >= serial and {*r.held} <= {*names}))
        keep_only_counts_of({*names, *self._loaded_last}, self._setup.metrics_folder)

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

    def _ask(self, **changes: Any) -> int:
        self._desired = replace(self._desired, serial=self._desired.serial + 1, **changes)
        for worker in self._workers.values():
            if worker.control is not None:
                worker.control.send(self._desired)
        return self._desired.serial

    async def _until(self, condition: Callable[[WorkerState], bool]) -> None:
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
            given = replace(self._setup, place=place), self._listener, theirs
            process = multiprocessing.get_context("spawn").Process(target=work, args=given)
            process.start()
        worker = self._workers[place] = _Worker(process)
        worker.control = await ControlSocket.open(ours)
        responsive = await self._attend(worker, worker.control)
        fatal, loading, worker.report = worker.report.fatal, worker.report.loading, WorkerState()
        if loading is not None:
            self._ended_loading[loading] += 1
        await self._bury(worker, DRAIN_SECONDS if responsive else 0)
        del self._workers[place]
        # Its gauges go. Its counts stay, so that no total falls.
        mark_process_dead(place, self._setup.metrics_folder)
        # The first release to be held is the live one, and a variant's cannot stop the start.
        if not self._started and loading not in list(self._desired.hold)[1:]:
            raise ServingError(fatal or "A gateway worker failed to start. Its error is above.")
        if not responsive:
            return "A worker stopped responding, was killed"
        return f"A worker ended with code {process.exitcode}" + (f" ({fatal})" if fatal else "")

    async def _attend(self, worker: _Worker, control: ControlSocket) -> bool:
        """Read its reports until it ends (True) or falls silent (False)."""
        control.send(self._desired)
        while True:
            limit = _SILENT_PINGS if worker.report.accepting else _SILENT_PINGS_AT_START
            message = await first_of(control.receive(), self._ping(control, limit))
            if not message:
                return message is None
            last, worker.report = worker.report, WorkerState(**message)
            if last.loading in worker.report.ready:
                del self._ended_loading[last.loading]
            name = self._desired.serve
            if name is not None and name in worker.report.failed.keys() - last.failed.keys():
                self._say(f"A worker cannot load release {name}. {worker.report.failed[name]}")

    async def _ping(self, control: ControlSocket, limit: int) -> bool:
        await asyncio.sleep(_PING_SECONDS)
        control.send(self._desired)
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
        if worker.control is not None:
            worker.control.close()
