"""Keeps the repository a copy of a remote one. The rollout then takes up what has come."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from rankline_contract.errors import ConfigError, RanklineError
from rankline_contract.manifest.live import LIVE_FILE
from rankline_releases.remote.pulling import follow
from rankline_releases.remote.remote import Remote

from ..common.background import Backoff, Say, in_thread
from ..common.worker_protocol import RemoteStatus


class Follower:
    def __init__(self, url: str, repository: Path, seconds: float, say: Say) -> None:
        """It fetches the live release. A copy from an earlier start does if that fails."""
        self._remote, self._repository = Remote(url), repository
        self._seconds, self._say = seconds, say
        self._backoff, self._retry = Backoff(), (-1, 0.0)
        """The index that could not be fetched, and when to try it again."""
        live = repository / LIVE_FILE
        self.status = RemoteStatus(live.stat().st_mtime if live.exists() else 0)
        try:
            self._fetch()
        except (RanklineError, OSError) as error:
            if isinstance(error, ConfigError) or not live.exists():
                raise
            self._fail(error)

    async def keep_up(self, note: Callable[..., None]) -> NoReturn:
        while True:
            note(remote=self.status)
            await asyncio.sleep(self._seconds)
            try:
                await in_thread(self._fetch)
            except Exception as error:  # Whatever is wrong there, what is here serves on.
                self._fail(error)

    def _fetch(self) -> None:
        began = time.time()
        self._remote.refresh()
        # A damaged file may be large. A new commit, such as a rollback, waits for no pause.
        serial, retry_at = self._retry
        if self._remote.index.serial == serial and time.monotonic() < retry_at:
            return
        try:
            follow(self._remote, self._repository)
        except Exception:
            self._retry = (
                self._remote.index.serial,
                time.monotonic() + self._backoff.after_failure(),
            )
            raise
        if self.status.error:
            self._say(f"Following {self._remote.url} again.")
        self.status = RemoteStatus(began)

    def _fail(self, error: Exception) -> None:
        if not self.status.error:
            self._say(f"Cannot follow {self._remote.url}, and serves on from its copy. {error}")
        self.status = RemoteStatus(self.status.current_at, str(error))
