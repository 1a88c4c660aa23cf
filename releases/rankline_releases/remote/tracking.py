"""`remotes.json`: what a local repository had in common with each remote when they last met."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankline_contract.base.files import checksum, flocked, read_versioned_json, write_json
from rankline_contract.catalogue.offer import WITHDRAWN_FILE
from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import LIVE_FILE

from ..repository import TAKEN_SUFFIX, Repository
from ..triton_config import CONFIG_FILE
from .index import PERSONAL, is_personal

REMOTES_FILE = "remotes.json"
FORMAT_VERSION = 1
_LOCK_FILE = ".remotes.lock"


@dataclass
class Tracking:
    root: Path
    url: str
    common: dict[str, str] = field(default_factory=dict)
    """The remote's checksum of each file that was here too."""
    hashed: dict[str, list[Any]] = field(default_factory=dict)
    """Each file's size, time of change and checksum, so that none is read twice."""
    is_replica: bool = False
    """Whether `serve --follow` keeps the folder, and may delete anything in it."""

    @classmethod
    def of(cls, root: Path, url: str) -> Tracking:
        try:
            return cls(root, url, **_read(root).get(url, {}))
        except TypeError as error:
            raise StorageError(f"{root / REMOTES_FILE} is damaged: {error}") from error

    def checksums(self) -> dict[str, str]:
        """Of the files that a remote holds of a repository."""
        names = [
            path.relative_to(self.root).as_posix() for path in _files(Repository.at(self.root))
        ]
        found = {name: PERSONAL if is_personal(name) else self._checksum(name) for name in names}
        self.hashed = {name: facts for name, facts in self.hashed.items() if name in found}
        return found

    def vouch(self, name: str, sha256: str) -> None:
        """For the file as it is now."""
        self.hashed[name] = [*self._stamp(name), sha256]

    def save(self) -> None:
        own = {"common": self.common, "hashed": self.hashed, "is_replica": self.is_replica}
        with flocked(self.root / _LOCK_FILE):
            if (remotes := _read(self.root)).get(self.url) != own:
                content = {"format_version": FORMAT_VERSION, "remotes": remotes | {self.url: own}}
                write_json(self.root / REMOTES_FILE, content)

    def _checksum(self, name: str) -> str:
        stamp = self._stamp(name)
        if self.hashed.get(name, [])[:-1] != stamp:
            self.hashed[name] = [*stamp, checksum(self.root / name)]
        return self.hashed[name][-1]

    def _stamp(self, name: str) -> list[int]:
        found = (self.root / name).stat()
        return [found.st_size, found.st_ctime_ns]


def remotes_of(root: Path) -> list[str]:
    return list(_read(root))


def visible_files(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*") if folder.is_dir() else [folder]:
        parts = path.relative_to(folder).parts
        if path.is_file() and not any(p.startswith(".") or p == "__pycache__" for p in parts):
            yield path


def _files(repository: Repository) -> Iterator[Path]:
    root, numbers = repository.root, repository.numbers()
    parts = [
        path
        for path, number in repository.parts().items()
        if number in numbers or path.suffix == TAKEN_SUFFIX
    ]
    state = root / LIVE_FILE, root / WITHDRAWN_FILE, root / repository.entry_model / CONFIG_FILE
    for path in (*parts, *map(repository.folder, numbers), *state):
        yield from visible_files(path)


def _read(root: Path) -> dict[str, Any]:
    path = root / REMOTES_FILE
    return read_versioned_json(path, FORMAT_VERSION).get("remotes", {}) if path.exists() else {}
