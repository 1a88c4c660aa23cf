"""`index.json`: all that a remote repository holds. Replacing it is the only commit."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from rankline_contract.errors import StorageError

from ..files.runs import PERSONAL_FILES

INDEX_FILE = "index.json"
FORMAT_VERSION = 1
PERSONAL = "personal"
"""In place of the checksum of a file that erasures rewrite."""

# A name becomes a path on each replica.
_NAME = re.compile(r"[^./\0][^/\0]*(/[^./\0][^/\0]*)*")


class Entry(NamedTuple):
    object: str
    sha256: str
    size: int


Files = dict[str, Entry]


@dataclass(frozen=True)
class Index:
    serial: int = 0
    """Counts the commits."""
    files: Files = field(default_factory=dict)
    """By their paths in the repository."""
    runs: dict[str, Files] = field(default_factory=dict)
    """By the checksum of each one's run.json."""
    erased: dict[int, int] = field(default_factory=dict)
    """The tombstones of users who are in none of these files."""
    pushed: int = 0
    """When personal data last came, in epoch seconds."""

    @property
    def entries(self) -> list[Entry]:
        return [entry for files in (self.files, *self.runs.values()) for entry in files.values()]

    @property
    def checksums(self) -> dict[str, str]:
        return {name: PERSONAL if is_personal(name) else e.sha256 for name, e in self.files.items()}

    def to_bytes(self) -> bytes:
        content = vars(self) | {"erased": sorted(self.erased.items())}
        return json.dumps({"format_version": FORMAT_VERSION, **content}).encode()

    @classmethod
    def parse(cls, text: bytes, url: str) -> Index:
        try:
            content = json.loads(text)
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise StorageError(
                    f"{url} has format version {version}, and this Rankline reads up to "
                    f"{FORMAT_VERSION}. Upgrade Rankline."
                )
            runs = {_checked(run): _files(files) for run, files in content["runs"].items()}
            erased = {int(user): int(until) for user, until in content["erased"]}
            serial, pushed = int(content["serial"]), int(content["pushed"])
            return cls(serial, _files(content["files"]), runs, erased, pushed)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StorageError(f"{url}/{INDEX_FILE} is damaged: {error!r}") from error


def is_personal(name: str) -> bool:
    return name in PERSONAL_FILES or PurePosixPath(name).suffix in (".history", ".users")


def _files(content: dict[str, list]) -> Files:
    return {_checked(name): Entry(*entry) for name, entry in content.items()}


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a path inside a repository")
    return name
