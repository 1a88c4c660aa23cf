"""A release that answers in this process, and follows the gateway's store."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable

from rankline_contract.manifest.release import Release
from rankline_server.engines.engine import LocalEngine
from rankline_server.loading.following import Follower
from rankline_server.loading.release import LoadedRelease
from rankline_server.store import DEFAULT_FILE, NO_STORE, open_existing
from rankline_server.store.erasure import OTHER_STORE_FILE


class InProcess:
    def __init__(
        self, release: Release, store: str | None = None, say: Callable[[str], None] = warnings.warn
    ) -> None:
        root, store = release.repository, store or os.environ.get("RANKLINE_STORE") or None
        if store is None and (root / OTHER_STORE_FILE).exists():
            say("The gateway's store is elsewhere. Name it, to use its events and item changes.")
        if store is None and not (root / DEFAULT_FILE).exists():
            store = NO_STORE
        self.release, self._release, self._store = release.name, release, store
        # A fixed count would also bind any later training in this process.
        self._engine = LocalEngine(release, threads=0)
        self._followers: dict[int, Follower] = {}
        self._follower.events([])

    @property
    def _follower(self) -> Follower:
        """A forked process cannot use its parent's connection."""
        if (process := os.getpid()) not in self._followers:
            store = open_existing(self._store, self._release.repository)
            self._followers[process] = Follower(self._release, self._engine, store)
        return self._followers[process]

    @property
    def _loaded(self) -> LoadedRelease:
        return self._follower.loaded
