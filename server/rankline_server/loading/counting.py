"""Keeps one release's trends in line with the visits in the store."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

from rankline_contract.catalogue.counts import SEVERAL_VISITORS
from rankline_contract.catalogue.trends import item_key
from rankline_contract.catalogue.visits import PostedCounts, Visit
from rankline_contract.recommender.mapping import predicted_types
from rankline_contract.recommender.pipeline import Pipeline

from ..common.coalescing import CoalescingQueue
from ..engines.heavy import aside
from ..store.base import VISITS_PAGE, Store, StoreError
from ..store.changes import Changes

_POLL_SECONDS, _LONGEST_PAUSE = 0.25, 1.2
# A large catalogue's trends are made less often, so that they take about a tenth of the time.
_REST_FACTOR = 10
# From this size, they would keep requests waiting.
_ITEMS_ASIDE = 30_000
_MOST_UNCOUNTED = 100


class LiveCounts:
    """Every worker reads the same visits, so all agree, and one that starts later does too."""

    def __init__(self, pipeline: Pipeline, log_read: float, store: Store, changes: Changes) -> None:
        self._catalogue, self._settings = pipeline.catalogue, pipeline.settings
        self._log_read, self._store, self._changes = log_read, store, changes
        self._queue: CoalescingQueue[bool, None] = CoalescingQueue(self._update)
        self._start_over()
        self._shown_until, self._due = self._counts.newest, 0.0
        self.since = self._version
        """No earlier visit counts, in epoch microseconds."""

    async def catch_up(self, seconds: float, show: bool = True) -> None:
        """Count all that is stored, and `show` it to requests. It goes on after `seconds`."""
        await asyncio.wait([self._queue.submit(show)], timeout=seconds)

    def poll(self) -> None:
        if monotonic() >= self._due:
            self._due = float("inf")
            self._queue.submit(True)

    def lags(self, time: int) -> bool:
        """Whether an event at `time` finds the trends stale, as in a replay that runs fast."""
        return time > self._shown_until + self._counts.fresh_seconds

    def has_several_visitors(self, item_id: str) -> bool:
        key = item_key(item_id)
        more = sum(visit[1] == key for visit in self._uncounted)
        if self._counts.visitors(item_id) + more >= SEVERAL_VISITORS:
            self._count()
        return self._counts.visitors(item_id) >= SEVERAL_VISITORS

    def _start_over(self) -> None:
        timed = self._settings.gaps is not None
        self._counts = PostedCounts(self._catalogue, timed, self._log_read)
        self._version, self._basis, self._changed = self._counts.since, self._basis_now(), True
        self._uncounted: list[Visit] = []
        """Counting a few visits takes as long as counting hundreds, so they wait until needed."""

    def _count(self) -> None:
        visits, self._uncounted = self._uncounted, []
        if visits:
            self._counts.add(visits)

    def _basis_now(self) -> Any:
        """An erasure deletes visits, and a new type may change which of the others count."""
        return self._changes.erasures, self._changes.posted_types

    async def _update(self, shows: list[bool]) -> list[None]:
        pause = _POLL_SECONDS
        try:
            # The changes report a store that fails. Until it is back, the last trends stand.
            with suppress(StoreError):
                await self._read()
                if any(shows) and self._changed:
                    started = monotonic()
                    await self._show()
                    pause = min(max(pause, _REST_FACTOR * (monotonic() - started)), _LONGEST_PAUSE)
        finally:
            if any(shows):
                self._due = monotonic() + pause
        return [None] * len(shows)

    async def _read(self) -> None:
        if self._changes.failing:
            raise StoreError
        if self._basis != self._basis_now():
            self._start_over()
        while True:
            page = await self._store.visits_after(self._version)
            self._changed |= self._counts.take_new_items()
            if page:
                names = {visit[-1] for visit in page}
                counted = predicted_types(names, self._settings.event_types, self._basis[1])
                self._uncounted += [visit for visit in page if visit[-1] in counted]
                if len(self._uncounted) > _MOST_UNCOUNTED:
                    self._count()
                self._version, self._changed = page[-1][0], True
            if len(page) < VISITS_PAGE:
                return
            await asyncio.sleep(0)

    async def _show(self) -> None:
        self._count()
        counts, catalogue = self._counts, self._catalogue
        if counts.is_empty:
            trends = catalogue.released_trends
        else:
            trends = (
                await aside(counts.trends) if len(catalogue) > _ITEMS_ASIDE else counts.trends()
            )
        catalogue.set_trends(trends)
        self._shown_until, self._changed = counts.newest, False
