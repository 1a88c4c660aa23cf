"""Which items may be offered. The repository says so, for every release and every way of asking."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Set
from pathlib import Path
from typing import NamedTuple

from ..base.files import file_stamp, read_versioned_json, write_text
from ..errors import StorageError
from .items import Catalogue

FORMAT_VERSION = 1
WITHDRAWN_FILE = "withdrawn.json"
"""The items that the latest item file lacks. Its version is the release that brought that file."""
UNAVAILABLE_FILE = "unavailable.json"
"""The items that the gateway was told are unavailable. Its version is that of the store."""


class ItemList(NamedTuple):
    version: int = 0
    ids: Set[str] = frozenset()
    time: int = 0
    """When an item file was read, in epoch microseconds."""

    @classmethod
    def read(cls, path: Path) -> ItemList:
        """An empty one if there is no such file."""
        if not path.exists():
            return cls()
        content = read_versioned_json(path, FORMAT_VERSION)
        version, ids, time = content.get("version"), content.get("ids"), content.get("time", 0)
        is_texts = type(ids) is list and not set(map(type, ids)) - {str}
        if type(version) is not int or type(time) is not int or not is_texts:
            raise StorageError(f"{path} is damaged: it needs a version and a list of ids.")
        return cls(version, frozenset(content["ids"]), time)

    def write(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "version": self.version, "time": self.time}
        write_text(path, json.dumps(content | {"ids": sorted(self.ids)}) + "\n")


class Offer:
    """Keeps one release's catalogue in line with the repository."""

    def __init__(
        self, repository: Path, number: int, catalogue: Catalogue, own_availability: bool = False
    ) -> None:
        """A gateway with a store has its `own_availability`, which only starts from the file."""

        def withdraw(listed: ItemList) -> None:
            time = listed.time if listed.version else None
            catalogue.withdraw(listed.ids, listed.version >= number, time)

        self._files: dict[str, Callable[[ItemList], None]] = {
            str(repository / WITHDRAWN_FILE): withdraw,
            str(repository / UNAVAILABLE_FILE): lambda listed: catalogue.set_unavailable(
                listed.ids
            ),
        }
        self._stamps = {path: file_stamp(path) for path in self._files}
        for path, apply in self._files.items():
            apply(ItemList.read(Path(path)))
        if own_availability:
            del self._files[str(repository / UNAVAILABLE_FILE)]

    def refresh(self) -> None:
        """Quick enough to call for each request."""
        for path, apply in self._files.items():
            if (stamp := file_stamp(path)) != self._stamps[path]:
                self._stamps[path] = stamp
                try:
                    apply(ItemList.read(Path(path)))
                except StorageError as error:
                    logging.getLogger("rankline").error("%s Its last content stands.", error)
