"""The attributes that a gateway was told to change, for Triton's entry model, which has no store.

After a header, each line is `[version, item id, attribute, value]`. The latest comes first, so
that a reader stops at what it already has.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..base.files import check_version, file_stamp, replacing
from ..errors import StorageError
from .conditions import ItemChange

FORMAT_VERSION = 1
FILE = "changed_attributes.jsonl"


def write(path: Path, version: int, lines: Iterable[str]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        print(json.dumps({"format_version": FORMAT_VERSION, "version": version}), file=file)
        file.writelines(lines)


def stored_version(path: Path) -> int:
    with suppress(FileNotFoundError), _opened(path) as (version, _):
        return version
    return 0


def read(path: Path, after: int = 0) -> list[ItemChange]:
    """The later changes, in order."""
    with suppress(FileNotFoundError), _opened(path) as (_, lines):
        later = list(takewhile(lambda line: line[0] > after, lines))
        return [ItemChange(id_, {name: value}, time=at) for at, id_, name, value in later[::-1]]
    return []


@contextmanager
def _opened(path: Path) -> Iterator[tuple[int, Iterator[Any]]]:
    with path.open("rb") as file:
        try:
            header = check_version(json.loads(file.readline()), path, FORMAT_VERSION)
            yield int(header["version"]), map(json.loads, file)
        except (ValueError, LookupError, TypeError) as error:
            raise StorageError(f"{path} is damaged, and may be deleted: {error!r}") from error


class ChangedAttributes:
    """Keeps one release's items in line with the repository's file."""

    def __init__(self, repository: Path, apply: Callable[[list[ItemChange]], None]) -> None:
        self._path, self._apply, self._version = str(repository / FILE), apply, 0
        self._stamp = file_stamp(self._path)
        self._catch_up()

    def refresh(self) -> None:
        """Quick enough to call for each request."""
        if (stamp := file_stamp(self._path)) != self._stamp:
            self._stamp = stamp
            try:
                self._catch_up()
            except (OSError, StorageError) as error:
                logging.getLogger("rankline").error("%s Its last content stands.", error)

    def _catch_up(self) -> None:
        if changes := read(Path(self._path), self._version):
            self._apply(changes)
            self._version = int(changes[-1].time)
