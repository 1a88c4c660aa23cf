"""What one worker's routes share, and the chores that keep it current."""

from __future__ import annotations

import asyncio
import math
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from rankline_contract.manifest.release import Release
from rankline_contract.recommender.mapping import StoredEvent

from ..common.options import WorkerSetup
from ..engines.engine import Engine
from ..engines.heavy import Lane
from ..engines.shedding import LoadShedder, Overloaded
from ..experiments.impression_log import ImpressionLog
from ..loading.release import LoadedRelease
from ..loading.switching import Releases
from ..store import open_store
from ..store.base import StoreError
from ..store.changes import Changes
from ..store.erasure import Eraser
from ..store.publishing import Publisher
from ..telemetry.logs import JsonLog
from ..telemetry.metrics import Meter, gauge_total
from .connections import Connections
from .keys import Keys

_SWEEP_SECONDS, _COUNTING_SECONDS = 0.25, 0.1
_BYTES_IN_ALL_BODIES = 128 << 20
# Large bodies never take the room of ordinary ones.
_SMALL_BODY_BYTES = 64 << 10


class Runtime:
    eraser: Eraser
    publisher: Publisher
    """Both are set by `running`."""

    def __init__(self, setup: WorkerSetup, supervisor: socket.socket | None) -> None:
        self.setup, self.options = setup, setup.options
        options = setup.options
        self.log = JsonLog(partial(self.count, "log_lines_dropped"))
        self.keys = Keys(options.read_keys, options.write_keys, options.cors_origins)
        self.reads, self.writes = (
            LoadShedder(options.queue_seconds, options.deadline_seconds) for _ in range(2)
        )
        self.body_bytes = 0
        self.last_received = 0
        """The epoch microsecond given to the latest posted event."""
        self.last_ordinary = -math.inf
        """When the latest request that was not heavy arrived."""
        self.heavy_reads, self.heavy_writes = (
            Lane(shedder, lambda: self.last_ordinary) for shedder in (self.reads, self.writes)
        )
        on_drop = partial(self.count, "connections_dropped")
        self.connections = Connections(options, self.reads, on_drop)
        self.store = open_store(options.store, options.session_seconds)
        self.changes = Changes(self.store)
        self.releases = Releases(setup, self._prepare, supervisor)
        self.impressions = None
        if options.impression_log:
            path, on_drop = Path(options.impression_log), partial(self.count, "shown_lines_dropped")
            self.impressions = ImpressionLog(path, self.changes.erased, on_drop)
        # A release may come back while it still drains, and its files take one writer.
        self._meters: WeakValueDictionary[str, Meter] = WeakValueDictionary()

    def count(self, metric: str, *labels: str) -> None:
        """For what concerns no one release. Any thread may call it."""
        if self.releases.by_variant:
            self.releases.current.meter.series(metric, *labels).inc()

    def hold_body(self, size: int, held: int = 0) -> int:
        """Make room for more of a body. The caller takes it off `body_bytes` again."""
        if held + size > _SMALL_BODY_BYTES and self.body_bytes + size > _BYTES_IN_ALL_BODIES:
            raise Overloaded("it holds too many large requests")
        self.body_bytes += size
        return size

    async def read_events(
        self, user_id: str, session_id: str = ""
    ) -> tuple[list[StoredEvent], list[StoredEvent]] | None:
        """Those of the user and of the session, or None if the store fails."""
        if self.store is None or not (user_id or session_id):
            return [], []
        with suppress(StoreError):
            if not self.changes.failing:
                return await self.store.read(user_id, session_id)
        return None

    @property
    def writes_fail(self) -> bool:
        """In any worker, since with SQLite only one whose write has failed knows."""
        others = gauge_total(self.setup.metrics_folder, "workers_unable_to_write")
        return self._cannot_write or others > 0

    @property
    def _cannot_write(self) -> bool:
        return self.store is not None and self.store.health.failure is not None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        repository, impressions = self.setup.repository, self.impressions
        async with AsyncExitStack() as stack:
            stack.enter_context(self.log.installed())
            if self.store is not None:
                stack.push_async_callback(self.store.close)
            await self.changes.catch_up()
            stack.push_async_callback(self.releases.close)
            await self.releases.start()
            if impressions is not None:
                impressions.start()
                stack.callback(impressions.stop)
            own_log = None if impressions is None else impressions.path
            self.eraser = Eraser(repository, self.store, self.changes, own_log)
            self.publisher = Publisher(self.changes, lambda: self.releases.current.release)
            # Ahead of the requests, which would otherwise catch up by themselves.
            self.changes.on_items = partial(self.releases.for_each, LoadedRelease.refresh)
            self.eraser.on_files_changed = partial(
                self.releases.for_each, LoadedRelease.reopen_snapshot
            )
            chores = [self.changes.keep_up(), self.eraser.keep_up(), self._keep_sweeping()]
            if self.store is not None:
                chores += self.store.health.keep_up(), self._keep_counting()
            for chore in (*chores, self.publisher.keep_up()):
                # The stack holds each task, which the loop does only weakly.
                stack.callback(asyncio.create_task(chore).cancel)
            self.releases.report_accepting()
            yield

    def _prepare(self, release: Release, engine: Engine) -> LoadedRelease:
        loaded = LoadedRelease(release, engine, self.changes)
        if (meter := self._meters.get(release.name)) is None:
            meter = Meter(self.setup.metrics_folder, self.setup.place, release.name)
            self._meters[release.name] = meter
        if self.impressions is not None:
            meter.series("shown_lines_dropped")
        loaded.take_traffic(meter, self.reads, self.options.user_cache_bytes)
        return loaded

    async def _keep_counting(self) -> None:
        while True:
            self.releases.for_each(LoadedRelease.poll_counts)
            await asyncio.sleep(_COUNTING_SECONDS)

    async def _keep_sweeping(self) -> None:
        gauge = Meter(self.setup.metrics_folder, self.setup.place).series
        gauge("workers").set(1)
        while True:
            self.connections.sweep()
            self.releases.for_each(LoadedRelease.forget_erased)
            gauge("connections").set(len(self.connections.open))
            gauge("workers_unable_to_write").set(self._cannot_write)
            waiting = self.heavy_reads.waiting + self.heavy_writes.waiting
            gauge("requests_in_progress").set(self.reads.inside + self.writes.inside + waiting)
            await asyncio.sleep(_SWEEP_SECONDS)
