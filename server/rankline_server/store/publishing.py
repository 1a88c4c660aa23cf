"""Copies item changes from the store to the repository, for those who read no store."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from rankline_contract.catalogue import changed_attributes
from rankline_contract.catalogue.offer import UNAVAILABLE_FILE, ItemList
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import Release

from .changes import Changes

_LOCK_FILE = ".item-changes.lock"
_LOCK_SECONDS = 3.0
_PAUSE_SECONDS = 2.0


class _Copy(NamedTuple):
    path: Path
    version: int
    stored_version: Callable[[Path], int]
    write: Callable[[Path, int, Changes], None]

    def update(self, changes: Changes) -> None:
        if self.stored_version(self.path) < self.version:
            with FileLock(self.path.with_name(_LOCK_FILE), timeout=_LOCK_SECONDS):
                # A worker whose copy is older must not undo another's write.
                if self.stored_version(self.path) < self.version:
                    self.write(self.path, self.version, changes)


class Publisher:
    def __init__(self, changes: Changes, live: Callable[[], Release]) -> None:
        self._changes, self._live = changes, live
        self._published: dict[Path, int] = {}

    async def publish(self) -> list[str]:
        """Returns what stands in the way."""
        pending = []
        for copy in self._copies(self._live()):
            if copy.version <= self._published.get(copy.path, 0):
                continue
            try:
                await asyncio.to_thread(copy.update, self._changes)
                self._published[copy.path] = copy.version
            except Timeout:
                pending.append(f"Another process is writing {copy.path.name}.")
            except (OSError, StorageError) as error:
                name = copy.path.name
                pending.append(f"{name} cannot be written, so only the gateway knows: {error}")
        return pending

    async def keep_up(self) -> None:
        """For what another replica was told, and what could not be written at once."""
        while True:
            await self.publish()
            await asyncio.sleep(_PAUSE_SECONDS)

    def _copies(self, release: Release) -> Iterator[_Copy]:
        yield _Copy(
            release.repository / UNAVAILABLE_FILE,
            self._changes.availability_version,
            lambda path: ItemList.read(path).version,
            _write_availability,
        )
        # Outside the gateway, only a click model reads attributes.
        if release.manifest.scoring:
            yield _Copy(
                release.repository / changed_attributes.FILE,
                self._changes.attributes_version,
                changed_attributes.stored_version,
                _write_attributes,
            )


def _write_availability(path: Path, version: int, changes: Changes) -> None:
    states = dict.fromkeys(ItemList.read(path).ids, False) | changes.availability()
    ItemList(version, {id_ for id_, state in states.items() if not state}).write(path)


def _write_attributes(path: Path, version: int, changes: Changes) -> None:
    changed_attributes.write(path, version, changes.attribute_lines())
