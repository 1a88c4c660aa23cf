"""The releases of a model repository, and the choice of which is live."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.files import write_json, write_text
from rankline_contract.release import (
    ENTRY_MODELS,
    LIVE_FILE,
    MANIFEST_FILE,
    RECOMMENDER,
    Live,
    Release,
    read_live,
)

from .configs import CONFIG_FILE, entry_config, with_live_version

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_LOCK_FILE = ".lock"
# Exports take turns apart, so that a rollback or an erasure need not wait for a whole one.
EXPORT_LOCK_FILE = ".export.lock"


@dataclass(frozen=True)
class Repository:
    root: Path
    prefix: str
    kind: str

    @classmethod
    def at(cls, root: Path, name: str | None = None, kind: str | None = None) -> Repository:
        """A repository keeps the name and the kind of model that its first export gave it."""
        if name is not None and not _NAME.fullmatch(name):
            raise ConfigError(f"--name takes up to 64 letters, digits, '_' and '-', not {name!r}.")
        wanted = f"{name}_" if name else ""
        found = cls(root, wanted, kind or RECOMMENDER)
        for held, entry_model in ENTRY_MODELS.items():
            if manifest := next(root.glob(f"*{entry_model}/*/{MANIFEST_FILE}"), None):
                found = cls(root, manifest.parts[-3].removesuffix(entry_model), held)
        if kind is not None and found.kind != kind:
            raise ConfigError(
                f"{root} holds a {found.kind} model, and this run is a {kind} model. A repository "
                "holds only one, so export to another folder."
            )
        if name is not None and found.prefix != wanted:
            raise ConfigError(
                f"{root} holds the model '{found.entry_model}', and a repository holds only one. "
                f"Leave out --name, or export '{name}' to another folder."
            )
        return found

    @property
    def entry_model(self) -> str:
        return self.prefix + ENTRY_MODELS[self.kind]

    def folder(self, number: int) -> Path:
        return self.root / self.entry_model / str(number)

    def numbers(self) -> list[int]:
        folders = (self.root / self.entry_model).glob("*")
        return sorted(int(folder.name) for folder in folders if folder.name.isdecimal())

    def next_number(self) -> int:
        """Past whatever an interrupted export left, too."""
        pattern = re.compile(
            rf"{re.escape(self.prefix)}r(\d+)(_retrieve|_encode|_rank|_score|\.history)"
        )
        found = filter(None, (pattern.fullmatch(path.name) for path in self.root.iterdir()))
        return max([0, *self.numbers(), *(int(match[1]) for match in found)]) + 1

    @contextmanager
    def locked(self, file: str = _LOCK_FILE) -> Iterator[None]:
        if not self.root.is_dir():
            raise StorageError(f"{self.root} is not a model repository: there is no such folder.")
        try:
            with FileLock(self.root / file, is_singleton=True):
                yield
        except OSError as error:
            raise StorageError(f"Cannot write to {self.root}: {error}") from error

    def promote(self, number: int) -> None:
        with self.locked():
            try:
                live = read_live(self.root)
            except StorageError:
                # Promoting is how a damaged live.json is repaired, unless it is merely newer.
                if _is_json(self.root / LIVE_FILE):
                    raise
                live = None
            earlier = [*live.earlier, live.number] if live else []
            self._make_live(number, [other for other in earlier if other != number])

    def roll_back(self) -> int:
        """Return to the release that was live before this one."""
        with self.locked():
            live = read_live(self.root)
            if live is None or not live.earlier:
                raise ConfigError(f"No earlier release of {self.root} was ever live.")
            self._make_live(live.earlier[-1], live.earlier[:-1])
            return live.earlier[-1]

    def follow_live(self) -> None:
        """Bring the entry model's version policy in line with live.json."""
        if self._stale_config() is not None:
            with self.locked():
                if (config := self._stale_config()) is not None:
                    write_text(self.root / self.entry_model / CONFIG_FILE, config)

    def _stale_config(self) -> str | None:
        live, path = read_live(self.root), self.root / self.entry_model / CONFIG_FILE
        if live is None or not path.parent.is_dir():
            return None
        if not path.exists():
            return entry_config(self.entry_model, self.kind, live.number)
        return with_live_version(path, live.number)

    def _make_live(self, number: int, earlier: list[int]) -> None:
        if number not in self.numbers():
            raise ConfigError(f"{self.root} has no release {number}. It has {self.numbers()}.")
        release = Release(self.root, self.entry_model, number)
        if release.kind == RECOMMENDER:
            release.open_snapshot()
        write_json(self.root / LIVE_FILE, Live(self.entry_model, number, earlier).to_json())
        self.follow_live()


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return True
