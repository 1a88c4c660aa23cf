"""A repository's record of the files outside it that hold its users' data."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rankline_contract.base.files import checksum, flocked, read_versioned_json, write_json
from rankline_contract.errors import StorageError

from ..files.runs import RUN_FILE, UNFINISHED_FILE

COPIES_FILE = "copies.json"
FORMAT_VERSION = 1
RUN, DUMP, PREDICTIONS, IMPRESSIONS = "run", "dump", "predictions", "impression log"
LABELS, IMPRESSION_ROWS = "file of labels", "dump of impressions"
WRITING_LOCK_FILE = ".writing.lock"
"""Shared by all who are writing a dump, predictions or labels."""
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".lz4")
_LOCK_FILE = ".copies.lock"


@dataclass
class Copy:
    kind: str
    places: list[str]
    """From the repository and absolute, as either of the two may move."""
    host: str | None = None
    """The machine on which it was found."""
    started: int = 0
    """When its writing began, if that is known."""
    checksum: str | None = None
    """Of a finished run's run.json."""
    nightly: bool = False
    """Whether it was trained with this repository as its warm start."""
    published: bool = False
    cleared: list[Any] | None = None
    """Which erasures it was last cleared of, and its files' state then on each machine."""
    forgotten: bool = False
    """The user has said that it is gone."""

    @classmethod
    def at(cls, kind: str, path: Path, repository: Path) -> Copy:
        path = path.resolve()
        places = [os.path.relpath(path, repository.resolve()), str(path)]
        is_run = kind == RUN and (path / RUN_FILE).exists()
        identity = checksum(path / RUN_FILE) if is_run else None
        return cls(kind, places, socket.gethostname(), checksum=identity)

    def paths(self, repository: Path) -> list[Path]:
        return list(dict.fromkeys((repository / place).resolve() for place in self.places))

    def find(self, repository: Path) -> Path | None:
        """The first place that has it, so a copy of a whole project leaves the original alone."""
        return next(filter(self._is_at, self.paths(repository)), None)

    def is_gone(self, repository: Path) -> bool:
        """Whether, not being found, it was deleted, and does not lie on another machine."""
        near = any(path.parent.is_dir() for path in self.paths(repository))
        return self.forgotten or near or self.host == socket.gethostname()

    def _is_at(self, path: Path) -> bool:
        try:
            if self.kind == IMPRESSIONS:
                # It may have been rotated.
                return any(other.name.startswith(path.name) for other in path.parent.iterdir())
            if self.kind != RUN:
                return bool(forms_of(path) or scratch_of(path))
            if self.checksum is None:
                return (path / RUN_FILE).exists() or (path / UNFINISHED_FILE).exists()
            return checksum(path / RUN_FILE) == self.checksum
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            # What may not be read is not gone.
            return True


def forms_of(path: Path) -> list[Path]:
    """The file, and what it has been compressed to."""
    forms = (path.with_name(path.name + suffix) for suffix in ("", *COMPRESSED))
    return [form for form in forms if form.is_file()]


def scratch_of(path: Path) -> list[Path]:
    """What interrupted writes of the file have left."""
    hidden = path.parent.glob(f".{'[0-9a-f]' * 8}.*")
    names = [path.name + suffix for suffix in ("", ".erased.json", *COMPRESSED)]
    return [other for other in hidden if other.name[10:].partition(".parts-")[0] in names]


def read_copies(repository: Path) -> list[Copy]:
    path = repository / COPIES_FILE
    if not path.exists():
        return []
    try:
        return [Copy(**entry) for entry in read_versioned_json(path, FORMAT_VERSION)["copies"]]
    except (KeyError, TypeError) as error:
        raise StorageError(f"{path} is damaged: {error!r}") from error


@contextmanager
def changing_copies(repository: Path) -> Iterator[list[Copy]]:
    """Yield the record, and store it as the block leaves it."""
    with flocked(repository / _LOCK_FILE):
        copies = read_copies(repository)
        before = list(map(asdict, copies))
        yield copies
        if (after := list(map(asdict, copies))) != before:
            content = {"format_version": FORMAT_VERSION, "copies": after}
            write_json(repository / COPIES_FILE, content, private=True)


def register(repository: Path, kind: str, path: Path, **facts: Any) -> Copy:
    """Make erasures reach `path`, which need not exist yet."""
    new = Copy.at(kind, path, repository)
    with changing_copies(repository) as copies:
        same = (
            copy
            for copy in copies
            if copy.kind == kind
            and copy.checksum in (None, new.checksum)
            and path.resolve() in copy.paths(repository)
            and copy.find(repository) in (None, path.resolve())
        )
        if (known := next(same, None)) is None:
            copies.append(known := new)
        found = {"places": new.places, "host": new.host, "checksum": new.checksum}
        vars(known).update(found | {"forgotten": False} | facts)
    return known
