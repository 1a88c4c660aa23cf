"""Sees each erasure through to the disk, also in files that are written after it."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rankline_contract.base.files import flocked, tighten
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import ERASED_FILE, Erased, read_erased
from rankline_releases.copies.registry import IMPRESSIONS, register
from rankline_releases.erasure import copies
from rankline_releases.erasure.impressions import is_log, log_files
from rankline_releases.erasure.repository import scrub, snapshot_files, user_files
from rankline_releases.files.repository import staging_folders, tighten_repository
from rankline_releases.files.watching import stamp
from rankline_releases.remote.erasure import clear_remotes
from rankline_releases.remote.tracking import REMOTES_FILE

from ..common.coalescing import CoalescingQueue
from ..telemetry.logs import log_event
from . import DEFAULT_FILE
from .base import Store, StoreError
from .changes import LEASE_SECONDS, Changes

_PAUSE_SECONDS, _LONGEST_PAUSE = 2.0, 30.0
# Within the 10 s that the clients wait by default.
_REPLY_SECONDS = 7.0
# A run may come to be known without any change to a file that is watched.
_SURVEY_SECONDS = 300
_TURN_SECONDS = 0.05
_STANDING_BY_SECONDS = 60, 600
OTHER_STORE_FILE = ".store-elsewhere"
"""Tells `rankline erase` that a gateway has had a store outside the repository."""


class Eraser:
    """Until the bytes are gone, the tombstones in `changes` keep every request from them."""

    def __init__(
        self, repository: Path, store: Store | None, changes: Changes, own_log: Path | None = None
    ) -> None:
        """`own_log` is this gateway's impression log."""
        self._repository, self._store, self._changes = repository, store, changes
        self.pending: list[str] = []
        """Why erased data is still on disk."""
        self.on_files_changed: Callable[[], None] = lambda: None
        self._read_at: object = None
        self._scrubbed_at: object = None
        self._cleared_at: object = None
        self._remotes_at: object = None
        self._remotes_due: float | None = None
        self._watched: list[Path] = []
        self._rounds: CoalescingQueue[None, list[str]] = CoalescingQueue(self._round)
        self._own_log = own_log
        changes.add_erased(read_erased(repository))

    async def finish(self) -> list[str]:
        """Try now to clear all that is known to be erased, and return what stands in the way."""
        self._scrubbed_at = self._cleared_at = self._remotes_at = None
        self._remotes_due = 0.0
        try:
            return await asyncio.wait_for(self._rounds.submit(None), _REPLY_SECONDS)
        except asyncio.TimeoutError:
            return self.pending or ["Files are still being rewritten."]

    async def keep_up(self) -> None:
        await asyncio.to_thread(self._take_stock)
        pause = _PAUSE_SECONDS
        while True:
            pending = await self._rounds.submit(None)
            pause = min(2 * pause, _LONGEST_PAUSE) if pending else _PAUSE_SECONDS
            await asyncio.sleep(pause)

    def _take_stock(self) -> None:
        """Whatever fails here fails again in an erasure, which reports it."""
        tighten_repository(self._repository)
        with suppress(OSError, StorageError):
            if self._own_log is not None:
                tighten(*filter(is_log, log_files(self._own_log)))
                register(self._repository, IMPRESSIONS, self._own_log)
        with suppress(OSError):
            if self._store is not None and not (self._repository / DEFAULT_FILE).exists():
                (self._repository / OTHER_STORE_FILE).touch()
        with suppress(OSError, StorageError):
            copies.tighten_runs(self._repository)

    async def _round(self, callers: list[None]) -> list[list[str]]:
        of_store, of_files = await asyncio.gather(self._tidy_store(), self._clear_files())
        pending = of_store + of_files if self._changes.erased else []
        if pending and not self.pending:
            log_event(logging.WARNING, "erasure_pending", detail=" ".join(pending))
        self.pending = pending
        return [pending] * len(callers)

    async def _tidy_store(self) -> list[str]:
        try:
            return [] if self._store is None else await self._store.tidy()
        except StoreError as error:
            return [str(error)]

    async def _clear_files(self) -> list[str]:
        pending: list[str] = []
        for step in (self._read_record, self._scrub, self._clear_copies, self._clear_remotes):
            try:
                pending += await step()
            except Exception as error:  # Whatever is wrong with a file, it is tried again.
                pending.append(str(error) if isinstance(error, StorageError) else repr(error))
            if not self._changes.erased:
                break
        return pending

    async def _read_record(self) -> list[str]:
        """`rankline erase` and other gateways write it too."""
        state = await asyncio.to_thread(stamp, [self._repository / ERASED_FILE])
        if state != self._read_at:
            self._changes.add_erased(await asyncio.to_thread(read_erased, self._repository))
            self._read_at = state
        return []

    async def _scrub(self) -> list[str]:
        root = self._repository
        kinds = snapshot_files, user_files, staging_folders
        files = await asyncio.to_thread(lambda: stamp([f for find in kinds for f in find(root)]))
        state = self._changes.erasures, files
        if state != self._scrubbed_at:
            try:
                await asyncio.to_thread(scrub, root, dict(self._changes.erased))
            finally:
                self.on_files_changed()
            self._scrubbed_at = state
        return []

    async def _clear_copies(self) -> list[str]:
        files = await asyncio.to_thread(stamp, self._watched)
        state = self._changes.erasures, files, time.monotonic() // _SURVEY_SECONDS
        if state == self._cleared_at:
            return []
        erased = dict(self._changes.erased)
        if self._own_log is not None:
            # From then on, no worker writes a line of these users.
            await asyncio.sleep(LEASE_SECONDS)
        while (plan := await asyncio.to_thread(self._plan, erased)) is None:
            await asyncio.sleep(_TURN_SECONDS)
        self._watched = plan.watched
        pending = await self._clear_apart(erased) if plan.due else plan.pending
        self._cleared_at = None if pending else state
        return pending

    async def _clear_remotes(self) -> list[str]:
        """The worker that was asked does it at once. The others stand by, in case it fails."""
        state = self._changes.erasures
        if state == self._remotes_at or not (self._repository / REMOTES_FILE).exists():
            return []
        if self._remotes_due is None:
            self._remotes_due = time.monotonic() + random.uniform(*_STANDING_BY_SECONDS)
        if time.monotonic() < self._remotes_due:
            return []
        erased = dict(self._changes.erased)
        pending = await asyncio.to_thread(clear_remotes, self._repository, erased)
        # Another erasure may have been asked for meanwhile.
        if not pending and state == self._changes.erasures:
            self._remotes_at, self._remotes_due = state, None
        return pending

    def _plan(self, erased: Erased) -> copies.Plan | None:
        """None while another process clears the copies, which may leave nothing to do."""
        with suppress(BlockingIOError), flocked(self._repository, shared=True, wait=False):
            return copies.plan(self._repository, erased, self._own_log)
        return None

    async def _clear_apart(self, erased: Erased) -> list[str]:
        job = [str(self._repository.resolve()), self._own_log and str(self._own_log)]
        process = subprocess.Popen(
            [sys.executable, "-m", copies.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # With -m, modules in the working folder would come first.
            cwd=os.sep,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            text=True,
        )
        try:
            given = json.dumps([*job, list(erased.items())])
            reply, errors = await asyncio.to_thread(process.communicate, given)
        finally:
            process.kill()
        if process.returncode:
            cause = errors.strip().rpartition("\n")[2] or f"exit code {process.returncode}"
            raise StorageError(f"Clearing the runs, dumps and logs failed: {cause}")
        return list(json.loads(reply))
