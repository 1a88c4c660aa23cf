"""The releases that a worker does not serve, and has opened only for the console."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

from starlette.exceptions import HTTPException

from rankline_contract.errors import RanklineError
from rankline_contract.manifest.release import Manifest, Release
from rankline_releases.files.watching import release_stamp
from rankline_server.common.background import in_thread
from rankline_server.engines.engine import LocalEngine
from rankline_server.engines.heavy import aside
from rankline_server.loading.queries import QueryMaker
from rankline_server.store.changes import Changes

from .answers import Source

MOST_OPEN = 2
IDLE_SECONDS = 300.0


@dataclass
class _Opened:
    release: Release
    engine: LocalEngine
    stamp: str
    changes_applied: int = 0
    used: float = 0.0


class Shelf:
    """One request at a time opens or asks them, in a thread, so serving keeps the event loop."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self.opened: dict[int, _Opened] = {}
        """The one that was used longest ago is first."""
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def lend(self, sibling: Release, number: int) -> AsyncIterator[Source]:
        """`sibling` is any release of the repository."""
        folder = sibling.repository / sibling.manifest.entry_model / str(number)
        async with self._turn:
            try:
                opened = await self._current(sibling, folder, number)
                # A snapshot that stayed mapped would keep an erased user's bytes on disk.
                queries = await aside(QueryMaker, opened.release, self._changes)
            except RanklineError as error:
                # Asked only now, since a prune may take the release while it is being opened.
                if not await in_thread(folder.exists):
                    detail = f"The repository has no release {number}. It may have been pruned."
                    raise HTTPException(404, detail) from None
                raise HTTPException(409, str(error)) from None
            await self._changes.catch_up()
            serial, changes = self._changes.items_after(opened.changes_applied)
            await aside(opened.release.pipeline.catalogue.apply_changes, changes)
            opened.changes_applied = serial
            yield Source(opened.release, queries, partial(aside, opened.engine.run_now), "console")

    async def _current(self, sibling: Release, folder: Path, number: int) -> _Opened:
        """A release whose files were changed or pruned is not answered from memory."""
        opened = self.opened.pop(number, None)
        stamp = await aside(lambda: release_stamp(sibling.repository, Manifest.read(folder)))
        if opened is None or opened.stamp != stamp:
            # First, so that there are never more in memory than is allowed.
            opened = None
            if len(self.opened) >= MOST_OPEN:
                self._close(next(iter(self.opened)))
            opened = await aside(_open, sibling, number, stamp)
        self.opened[number], opened.used = opened, monotonic()
        loop = asyncio.get_running_loop()
        loop.call_later(IDLE_SECONDS, self._close_if_unused, number, opened.used)
        return opened

    def _close_if_unused(self, number: int, since: float) -> None:
        if number in self.opened and self.opened[number].used == since:
            self._close(number)

    def _close(self, number: int) -> None:
        del self.opened[number]
        # Cycles would keep its memory until the next full collection, which is rare.
        gc.collect()


def _open(sibling: Release, number: int, stamp: str) -> _Opened:
    release = Release(sibling.repository, sibling.manifest.entry_model, number)
    engine = LocalEngine(release)
    engine.run_now(release.warm_up())
    return _Opened(release, engine, stamp)
