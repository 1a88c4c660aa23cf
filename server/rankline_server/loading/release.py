"""A release that this process can answer from."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rankline_contract.base.times import iso_seconds
from rankline_contract.catalogue.conditions import ItemChange
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import RECOMMENDER, Release
from rankline_contract.recommender.history import ERASED_FILE, NO_HISTORY, History, read_erased
from rankline_contract.recommender.user_cache import UserCache
from rankline_releases.files.watching import Watch

from ..engines.batcher import RequestBatcher
from ..engines.engine import Engine
from ..engines.shedding import LoadShedder
from ..store.changes import Changes
from ..telemetry.metrics import Meter
from .counting import LiveCounts

DRAIN_SECONDS = 10
_DRAIN_POLL_SECONDS = 0.01


class LoadedRelease:
    """With its engine, and with what is true now of its items and users.

    It is not closed while a request is inside `with loaded`.
    """

    meter: Meter
    batchers: dict[str, RequestBatcher]
    """Both are set by `take_traffic`."""

    def __init__(
        self,
        release: Release,
        engine: Engine,
        changes: Changes | None = None,
        reads_erasures: bool = False,
    ) -> None:
        """Without a gateway's `changes`, it goes by what the repository records."""
        self.release, self.engine = release, engine
        self.name, self.kind = release.name, release.kind
        self.exported = iso_seconds(release.manifest.created)
        self.changes = changes or Changes(None)
        self.changes_applied = self._requests = self._erasures = 0
        self.counts: LiveCounts | None = None
        self._erased_file = self._read_erased() if reads_erasures or not changes else None
        if release.manifest.scoring:
            release.open_personal_files()
            release.scorer.sides.users.erased = self.changes.erased
        self.items = release.items
        if self.kind == RECOMMENDER:
            self.pipeline, self.catalogue = release.pipeline, release.pipeline.catalogue
            self.snapshot = release.open_snapshot()
            self._offer = release.follow_offer(self.changes.store is not None)
            if (store := self.changes.store) is not None:
                log_read = release.manifest.log_read or self.exported
                self.counts = LiveCounts(self.pipeline, log_read, store, self.changes)
                # Here, off the event loop.
                self.catalogue.by_key  # noqa: B018
        self.refresh()

    def take_traffic(self, meter: Meter, shedder: LoadShedder, cache_bytes: int = 0) -> None:
        self.meter, self.engine.on_stage = meter, meter.time_stage

        def batcher(run: Callable[[list[Any]], Awaitable[Sequence[Any]]]) -> RequestBatcher:
            return RequestBatcher(run, self.engine, shedder, partial(meter.time_stage, "queue"))

        def on_engine(operation: Callable[[list[Any]], Any], jobs: list[Any]) -> Awaitable[Any]:
            self.refresh()
            return self.engine.run(operation(jobs))

        async def one_by_one(operation: Callable[..., Any], jobs: list[Any]) -> list[Any]:
            self.refresh()
            return [operation(*job) for job in jobs]

        if self.kind != RECOMMENDER:
            self.batchers = {"score": batcher(partial(on_engine, self.release.scorer.score))}
            return
        self.pipeline.cache = UserCache(cache_bytes) if cache_bytes else None
        operations = self.pipeline.recommend, self.pipeline.retrieve, self.pipeline.rank
        self.batchers = {each.__name__: batcher(partial(on_engine, each)) for each in operations}
        for by_item in (self.pipeline.similar, self.pipeline.together):
            self.batchers[by_item.__name__] = batcher(partial(one_by_one, by_item))

    def refresh(self) -> None:
        """Call it before each answer, or batch of them."""
        if self.kind == RECOMMENDER:
            self._offer.refresh()
        if self._erased_file is not None and self._erased_file.changed():
            self._erased_file = self._read_erased()
        self.apply_changes()

    def apply_changes(self) -> None:
        """The part of that which a query needs, since it may name a new attribute."""
        if self.changes_applied != self.changes.serial:
            self.items.apply_changes(self.take_changes())

    def take_changes(self) -> list[ItemChange]:
        """Those that the catalogue has yet to get."""
        self.changes_applied, changes = self.changes.items_after(self.changes_applied)
        # What had visitors before the release's log ended is in the release, or was dropped.
        since = self.counts.since if self.counts else 0
        return [change for change in changes if not change.by_visitors or change.time > since]

    def poll_counts(self) -> None:
        if self.counts is not None:
            self.counts.poll()

    def forget_erased(self) -> None:
        """The cache cannot tell whose an entry is. A batch under way writes to the old one."""
        if self._erasures != self.changes.erasures:
            self._erasures = self.changes.erasures
            if self.kind == RECOMMENDER and (cache := self.pipeline.cache) is not None:
                self.pipeline.cache = UserCache(cache.most_bytes)

    def logged_history(self, user_id: str | int | None) -> History:
        if user_id is None:
            return NO_HISTORY
        return self.snapshot.find(str(user_id), self.changes.erased)

    def reopen_snapshot(self) -> None:
        """The system keeps a replaced file, erased users and all, while a process maps it."""
        with suppress(StorageError):
            if self.kind == RECOMMENDER:
                self.snapshot = self.release.open_snapshot()
            if self.release.manifest.scoring:
                self.release.scorer.sides.users.refresh()

    def __enter__(self) -> LoadedRelease:
        self._requests += 1
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._requests -= 1

    async def close(self) -> None:
        for _ in range(round(DRAIN_SECONDS / _DRAIN_POLL_SECONDS)):
            if not self._requests:
                break
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await self.engine.close()

    def _read_erased(self) -> Watch:
        (watch := Watch()).add([self.release.repository / ERASED_FILE])
        self.changes.add_erased(read_erased(self.release.repository))
        return watch
