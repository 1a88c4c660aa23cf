"""What one worker's routes share, and the chores that keep it current."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from rankline_contract.manifest.release import Release

from ..common.options import GatewayOptions
from ..engines.batcher import Pacing
from ..engines.engine import Engine
from ..engines.heavy import Lane
from ..engines.shedding import Gate
from ..experiments.impression_log import ShownLog
from ..loading.served import Served
from ..loading.switching import Prepare, Releases
from ..store import open_store
from ..store.availability import keep_publishing
from ..store.changes import Changes
from ..store.erasure import Eraser
from ..telemetry.ledger import Ledger, counts_file, gauges_file, prune_ledgers, read_ledgers
from ..telemetry.logs import Log
from ..telemetry.metrics import Meter
from .connections import Connections
from .keys import Keys

_SWEEP_SECONDS = 0.25


class Runtime:
    releases: Releases
    eraser: Eraser
    """Both are set by `running`."""

    def __init__(self, open_releases: Callable[[Prepare], Releases], options: GatewayOptions):
        self.options, self.log = options, Log()
        self.keys = Keys(options.read_keys, options.write_keys)
        self.reads, self.writes = Gate(options.queue_seconds), Gate(options.queue_seconds)
        self.last_ordinary = -math.inf
        """When the latest request that was not heavy arrived."""
        self.heavy_reads, self.heavy_writes = (
            Lane(gate, options.deadline_seconds, lambda: self.last_ordinary)
            for gate in (self.reads, self.writes)
        )
        self.connections = Connections(
            options.max_connections,
            options.client_seconds,
            options.idle_seconds,
            lambda reason: self.served.meter.count("connections_dropped", reason),
        )
        self.store = open_store(options.store, options.session_seconds)
        self.changes = Changes(self.store, self.log)
        folder = options.metrics_folder
        self.gauges = Ledger(folder and gauges_file(folder, os.getpid()))
        self._open_releases = open_releases
        self._drops_counted = 0
        self.shown = ShownLog(Path(options.shown_log), self.log) if options.shown_log else None

    @property
    def served(self) -> Served:
        return self.releases.current.state

    @property
    def writes_fail(self) -> bool:
        """In any worker, since with SQLite only one whose write has failed knows."""
        folder = self.options.metrics_folder
        entries = read_ledgers(folder, counts=False) if folder else ()
        others = (numbers[0] for name, _, numbers in entries if name == "workers_unable_to_write")
        return self._cannot_write or any(others)

    @property
    def _cannot_write(self) -> bool:
        return self.store is not None and self.store.health.failure is not None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self.store is not None:
                stack.push_async_callback(self.store.close)
            await self.changes.catch_up()
            self.releases = self._open_releases(self._prepare)
            stack.push_async_callback(self.releases.close)
            await self.releases.start()
            self.log.start()
            stack.callback(self.log.stop)
            if self.shown is not None:
                self.shown.start()
                stack.callback(self.shown.stop)
            self.eraser = Eraser(
                self.served.release.repository, self.store, self.changes, self.log, self.shown
            )
            self.changes.on_items = self._apply_item_changes
            self.eraser.on_files_changed = self._reopen_snapshots
            chores = [self.changes.keep_up(), self.eraser.keep_up(), self._keep_sweeping()]
            chores += [] if self.store is None else [self.store.health.keep_up()]
            chores.append(keep_publishing(self.changes, self.served.release.repository))
            for chore in chores:
                # The stack holds each task, which the loop does only weakly.
                stack.callback(asyncio.create_task(chore).cancel)
            yield

    def _prepare(self, release: Release, engine: Engine) -> Served:
        folder = self.options.metrics_folder
        meter = Meter(Ledger(folder and counts_file(folder, release.name)), release.name)
        if folder is not None and hasattr(self.releases, "current"):
            prune_ledgers(folder, *self.releases.ordered)
        engine.on_stage = lambda stage, seconds: meter.stage(stage)(seconds)
        deadline = self.options.deadline_seconds
        pacing = Pacing(engine, self.reads, self.connections, deadline, meter.stage("queue"))
        return Served(release, pacing, meter, self.changes)

    def _apply_item_changes(self) -> None:
        """Ahead of the requests, which would otherwise catch up by themselves."""
        for loaded in self.releases.loaded:
            loaded.state.apply_changes()

    def _reopen_snapshots(self) -> None:
        for loaded in self.releases.loaded:
            loaded.state.reopen_snapshot()

    async def _keep_sweeping(self) -> None:
        self.gauges.series("workers")[0] = 1
        while True:
            self.connections.sweep()
            self.gauges.series("connections")[0] = len(self.connections.open)
            self.gauges.series("workers_unable_to_write")[0] = self._cannot_write
            waiting = self.heavy_reads.waiting + self.heavy_writes.waiting
            inside = self.reads.inside + self.writes.inside
            self.gauges.series("requests_in_progress")[0] = inside + waiting
            dropped, self._drops_counted = self.log.dropped - self._drops_counted, self.log.dropped
            self.served.meter.count("log_lines_dropped", amount=dropped)
            if self.shown is not None:
                self.served.meter.count("shown_lines_dropped", amount=self.shown.take_dropped())
            await asyncio.sleep(_SWEEP_SECONDS)
