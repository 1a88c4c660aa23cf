"""The releases that a worker does not serve, and has opened only for the console."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from time import monotonic

from starlette.exceptions import HTTPException

from rankline_contract.base.tensor_calls import Result, Steps
from rankline_contract.errors import RanklineError
from rankline_contract.manifest.release import Manifest, Release
from rankline_releases.files.watching import release_stamp
from rankline_server.common.background import in_thread
from rankline_server.engines.engine import LocalEngine
from rankline_server.engines.heavy import aside
from rankline_server.loading.release import LoadedRelease
from rankline_server.store.changes import Changes

MOST_OPEN = 2
IDLE_SECONDS = 300.0
_COUNTING_SECONDS = 5.0


class _EngineInThread(LocalEngine):
    name = "console"

    async def run(self, steps: Steps[Result]) -> Result:
        return await aside(self.run_now, steps)


class Shelf:
    """One request at a time opens or asks them, in a thread, so serving keeps the event loop."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self.opened: dict[int, tuple[LoadedRelease, str, float]] = {}
        """With the stamp of its files and its last use. The one used longest ago is first."""
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def lend(self, sibling: Release, number: int) -> AsyncIterator[LoadedRelease]:
        """`sibling` is any release of the repository."""
        folder = sibling.repository / sibling.manifest.entry_model / str(number)
        async with self._turn:
            try:
                loaded = await self._current(sibling, folder, number)
                loaded.snapshot = await aside(loaded.release.open_snapshot)
            except RanklineError as error:
                # Asked only now, since a prune may take the release while it is being opened.
                if not await in_thread(folder.exists):
                    detail = f"The repository has no release {number}. It may have been pruned."
                    raise HTTPException(404, detail) from None
                raise HTTPException(409, str(error)) from None
            try:
                await self._changes.catch_up()
                # There may be many, which `refresh` would apply on the event loop.
                await aside(loaded.catalogue.apply_changes, loaded.take_changes())
                loaded.refresh()
                if loaded.counts is not None:
                    await loaded.counts.catch_up(_COUNTING_SECONDS)
                yield loaded
            finally:
                # A snapshot that stayed mapped would keep an erased user's bytes on disk.
                del loaded.snapshot

    async def _current(self, sibling: Release, folder: Path, number: int) -> LoadedRelease:
        """A release whose files were changed or pruned is not answered from memory."""
        loaded, known, _ = self.opened.pop(number, (None, None, None))
        stamp = await aside(lambda: release_stamp(sibling.repository, Manifest.read(folder)))
        if loaded is None or known != stamp:
            # First, so that there are never more in memory than is allowed.
            loaded = None
            if len(self.opened) >= MOST_OPEN:
                self._close(next(iter(self.opened)))
            loaded = await aside(self._open, sibling, number)
        self.opened[number] = loaded, stamp, (now := monotonic())
        asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_if_unused, number, now)
        return loaded

    def _open(self, sibling: Release, number: int) -> LoadedRelease:
        release = Release(sibling.repository, sibling.manifest.entry_model, number)
        engine = _EngineInThread(release)
        engine.run_now(release.warm_up())
        loaded = LoadedRelease(release, engine, self._changes)
        del loaded.snapshot
        return loaded

    def _close_if_unused(self, number: int, since: float) -> None:
        if number in self.opened and self.opened[number][2] == since:
            self._close(number)

    def _close(self, number: int) -> None:
        del self.opened[number]
        # Cycles would keep its memory until the next full collection, which is rare.
        gc.collect()
