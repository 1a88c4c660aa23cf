"""Copies the items' availability from the store to the repository, for those who read no store."""

from __future__ import annotations

import asyncio
from pathlib import Path

from filelock import FileLock, Timeout

from rankline_contract.catalogue.offer import UNAVAILABLE_FILE, ItemList
from rankline_contract.errors import StorageError

from .changes import Changes

_LOCK_FILE = ".unavailable.lock"
_LOCK_SECONDS = 3.0
_PAUSE_SECONDS = 2.0


async def publish_availability(changes: Changes, repository: Path) -> list[str]:
    """Returns what stands in the way."""
    try:
        await asyncio.to_thread(_write, changes, repository)
    except Timeout:
        return [f"Another process is writing {UNAVAILABLE_FILE}."]
    except (OSError, StorageError) as error:
        return [f"{UNAVAILABLE_FILE} cannot be written, so only the gateway knows: {error}"]
    return []


async def keep_publishing(changes: Changes, repository: Path) -> None:
    """For what another replica was told, and what could not be written at once."""
    published = 0
    while True:
        version = changes.availability_version
        if version > published and not await publish_availability(changes, repository):
            published = version
        await asyncio.sleep(_PAUSE_SECONDS)


def _write(changes: Changes, repository: Path) -> None:
    path, version = repository / UNAVAILABLE_FILE, changes.availability_version
    if ItemList.read(path).version >= version:
        return
    with FileLock(repository / _LOCK_FILE, timeout=_LOCK_SECONDS):
        # A worker whose copy is older must not undo another's write.
        if (listed := ItemList.read(path)).version < version:
            states = dict.fromkeys(listed.ids, False) | changes.availability()
            ItemList(version, {id_ for id_, state in states.items() if not state}).write(path)
