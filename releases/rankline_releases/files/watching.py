"""Tells whether a release's files have changed, without reading them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path

from rankline_contract.manifest.release import MANIFEST_FILE, Manifest


class Watch:
    """Notices when a file is written, replaced, removed or given other permissions."""

    def __init__(self) -> None:
        self._seen: dict[Path, object] = {}

    def add(self, paths: Iterable[Path]) -> None:
        """Call it before reading them, so that no change falls between."""
        self._seen |= {path: _facts(path) for path in paths}

    def changed(self) -> bool:
        return any(_facts(path) != facts for path, facts in self._seen.items())


def stamp(paths: Iterable[Path]) -> str:
    return hashlib.sha256(repr([_facts(path) for path in paths]).encode()).hexdigest()


def release_stamp(repository: Path, manifest: Manifest) -> str:
    """Of the files that are never meant to change."""
    own = f"{manifest.entry_model}/{manifest.number}/{MANIFEST_FILE}"
    return stamp(repository / name for name in (own, *manifest.checksums))


def _facts(path: Path) -> tuple[int, ...] | None:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
