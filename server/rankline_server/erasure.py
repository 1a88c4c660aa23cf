"""Sees each erasure through to the disk, also in releases that are exported after it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path

from rankline_contract.errors import StorageError
from rankline_contract.history import read_erased

from .changes import Changes
from .logs import Log
from .scrubbing import scrub, snapshot_files
from .stamps import stamp
from .store.base import Store, StoreError
from .store.grouping import Grouped

_PAUSE_SECONDS, _LONGEST_PAUSE = 2.0, 30.0
# Within the 10 s that the clients wait by default.
_REPLY_SECONDS = 7.0


class Eraser:
    """Until the bytes are gone, the tombstones in `changes` keep every request from them."""

    def __init__(self, repository: Path, store: Store | None, changes: Changes, log: Log) -> None:
        self._repository, self._store, self._changes, self._log = repository, store, changes, log
        self.pending: list[str] = []
        """Why erased data is still on disk."""
        self.on_files_changed: Callable[[], None] = lambda: None
        self._clean_at: tuple[int, str] | None = None
        self._rounds: Grouped[None, list[str]] = Grouped(self._round)
        changes.add_erased(read_erased(repository))

    async def finish(self) -> list[str]:
        """Try now to clear all that is known to be erased, and return what stands in the way."""
        try:
            return await asyncio.wait_for(self._rounds.submit(None), _REPLY_SECONDS)
        except asyncio.TimeoutError:
            return self.pending or ["The repository's files are still being rewritten."]

    async def keep_up(self) -> None:
        pause = _PAUSE_SECONDS
        while True:
            pending = await self._rounds.submit(None)
            pause = min(2 * pause, _LONGEST_PAUSE) if pending else _PAUSE_SECONDS
            await asyncio.sleep(pause)

    async def _round(self, callers: list[None]) -> list[list[str]]:
        pending = []
        try:
            if self._store is not None:
                pending += await self._store.tidy()
        except StoreError as error:
            pending.append(str(error))
        if not self._changes.erased:
            return [[]] * len(callers)
        try:
            await self._scrub_files()
        except Exception as error:  # Whatever is wrong with a file, it is tried again.
            pending.append(str(error) if isinstance(error, StorageError) else repr(error))
        if pending and not self.pending:
            self._log.write("warning", "erasure_pending", {"detail": " ".join(pending)})
        self.pending = pending
        return [pending] * len(callers)

    async def _scrub_files(self) -> None:
        files = await asyncio.to_thread(lambda: stamp(snapshot_files(self._repository)))
        state = self._changes.erasures, files
        if state != self._clean_at:
            try:
                await asyncio.to_thread(scrub, self._repository, dict(self._changes.erased))
            finally:
                self.on_files_changed()
            self._clean_at = state
