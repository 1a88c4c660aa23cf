"""What a server could not take up. A cause is logged and counted once, and shown until mended."""

from __future__ import annotations

from collections.abc import Collection

from rankline_contract.manifest.live import LIVE_FILE

from ..common.background import Say
from .pool import WorkerPool

_REMEMBERED = 32


class Refusals:
    """A name is a release's, or that of live.json."""

    def __init__(self, pool: WorkerPool, say: Say) -> None:
        self._pool, self._say = pool, say
        self._told: dict[str, str] = {}

    def refuse(self, name: str, headline: str, reason: str) -> None:
        if self.tell(name, f"{headline} {reason}"):
            self._pool.note(refusals=self._pool.status.refusals + 1)
        others = [entry for entry in self._pool.status.refused.items() if entry[0] != name]
        self._pool.note(refused=dict(others[-_REMEMBERED:]) | {name: reason})

    def tell(self, name: str, line: str) -> bool:
        """Returns whether it was new."""
        if self._told.get(name) == line:
            return False
        self._told[name] = line
        self._say(line)
        return True

    def accept(self, name: str) -> None:
        self._told.pop(name, None)
        known = self._pool.status.refused
        self._pool.note(refused={key: reason for key, reason in known.items() if key != name})

    def asked_for(self, names: Collection[str]) -> None:
        """Any other is told again, should it come back."""
        self._told = {key: line for key, line in self._told.items() if key in (*names, LIVE_FILE)}
