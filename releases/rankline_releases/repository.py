"""The releases of a model repository, and the choice of which is live."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from filelock import FileLock

from rankline_contract.base.files import write_json, write_text
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.catalogue.offer import WITHDRAWN_FILE, ItemList
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.live import LIVE, LIVE_FILE, Live, read_live
from rankline_contract.manifest.release import (
    ENTRY_MODELS,
    MANIFEST_FILE,
    RECOMMENDER,
    Manifest,
    Release,
)

from .files.repository import staging_folders, staging_prefix
from .triton_config import CONFIG_FILE, entry_config, with_live_version
from .variants import pointed

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_LOCK_FILE = ".lock"
TAKEN_SUFFIX = ".taken"
"""Of an empty file that keeps the number of an interrupted export from being used again."""
_PART = rf"r(\d+)(_retrieve|_encode|_rank|_score|\.history|\.users|\{TAKEN_SUFFIX})"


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

    @classmethod
    def named(cls, root: Path, entry_model: str) -> Repository:
        kind = next((k for k, name in ENTRY_MODELS.items() if entry_model.endswith(name)), None)
        if kind is None:
            raise StorageError(f"{LIVE_FILE} names the unknown model {entry_model!r}.")
        return cls(root, entry_model.removesuffix(ENTRY_MODELS[kind]), kind)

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
        return max([0, *self.numbers(), *self.parts().values()]) + 1

    def parts(self) -> dict[Path, int]:
        """Each tensor model and history, with the number of its release, which may not exist."""
        owners = {path: self.owner_of(Path(path.name)) for path in self.root.iterdir()}
        return {path: number for path, number in owners.items() if number is not None}

    def owner_of(self, relative: Path) -> int | None:
        """The release that a path in the repository is a part of."""
        first, *rest = relative.parts
        if first == self.entry_model:
            return int(rest[0]) if rest and rest[0].isdecimal() else None
        found = re.fullmatch(re.escape(self.prefix) + _PART, first)
        return int(found[1]) if found else None

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """A folder to rename things from or to, for whoever holds the export lock."""
        for abandoned in self.scratch_folders():
            shutil.rmtree(abandoned, ignore_errors=True)
        parent, prefix = self._scratch_place()
        return tempfile.TemporaryDirectory(prefix=prefix, dir=parent)

    def scratch_folders(self) -> list[Path]:
        return staging_folders(self.root)

    def _scratch_place(self) -> tuple[Path, str]:
        # Triton takes every folder in a repository for a model, and a rename cannot leave a mount.
        root = self.root.resolve()
        beside = os.access(root.parent, os.W_OK) and not os.path.ismount(root)
        return root.parent if beside else root, staging_prefix(root)

    @contextmanager
    def locked(self, file: str = _LOCK_FILE) -> Iterator[None]:
        if not self.root.is_dir():
            raise StorageError(f"{self.root} is not a model repository: there is no such folder.")
        try:
            with FileLock(self.root / file, is_singleton=True):
                yield
        except OSError as error:
            raise StorageError(f"Cannot write to {self.root}: {error}") from error

    def live(self) -> Live:
        if (live := self._read()) is None:
            raise StorageError(
                f"{self.root} has no live release. Publish one with `rankline export`, or choose "
                "one with `rankline releases promote`."
            )
        return live

    def release_of(self, variant: str | None) -> int | None:
        """None names the live release, and is the answer where there is no such thing yet."""
        live = self._read()
        return live.numbers.get(variant or LIVE) if live else None

    def withdrawn(self, accepted: Iterable[int] = ()) -> ItemList:
        """By the latest item file of any release that was served, or is `accepted` now."""
        recorded, numbers = ItemList.read(self.root / WITHDRAWN_FILE), set(accepted)
        with suppress(StorageError):
            numbers.update(live.numbers.values() if (live := read_live(self.root)) else ())
        for number in sorted((n for n in numbers if n > recorded.version), reverse=True):
            # A damaged release must not stand in the way of leaving it.
            with suppress(StorageError):
                if (brought := self._withdrawn_by(number)).version:
                    return brought
        return recorded

    def advance(self, number: int, variant: str | None) -> bool:
        """Serve a new release, as the live one or as a variant, unless one is pinned."""
        with self.locked():
            if (live := self._read()) and live.held:
                # A pin is on the model, and the item file is true all the same.
                self._record_withdrawn([number])
                return False
            if variant is None or variant == LIVE:
                self.promote(number)
            else:
                self.change(lambda live: pointed(live, variant, number), check=number)
            return True

    def promote(self, number: int) -> Live | None:
        """Lifts a pin, and repairs a damaged live.json. Returns what that had said."""
        with self.locked():
            # One that is merely newer, or wrongly edited, holds what a new one would lose.
            known = self._read() if _is_json(self.root / LIVE_FILE) else None
            live = known or Live(self.entry_model, number, [])
            earlier = [other for other in (*live.earlier, live.number) if other != number]
            self.check(number)
            self._commit(replace(live, number=number, earlier=earlier, held=False))
            return known

    def roll_back(self) -> int:
        """Return to the release that was live before this one, and pin it.

        Variants that name the abandoned release follow the live one from now on, so that nobody
        is served by it and no user changes variant.
        """
        with self.locked():
            live = self._read()
            if live is None or not live.earlier:
                raise ConfigError(
                    f"No earlier release of {self.root} was ever live, or it has been pruned. "
                    "Choose one with `rankline releases promote`."
                )
            *earlier, number = live.earlier
            for name, variant in live.variants.items():
                if variant.number == live.number:
                    live = pointed(live, name, None)
            self.check(number)
            self._commit(replace(live, number=number, earlier=earlier, held=True))
            return number

    def resume(self) -> bool:
        """Lift the pin, and return whether there was one."""
        return self.change(lambda live: replace(live, held=False))[0].held

    def change(self, edit: Callable[[Live], Live], check: int | None = None) -> tuple[Live, Live]:
        """Edit live.json, once release `check` is found whole. Returns it before and after."""
        with self.locked():
            before = self.live()
            after = edit(before)
            if check is not None:
                self.check(check)
            if after != before:
                self._commit(after)
            return before, after

    def require(self, number: int) -> None:
        if number not in self.numbers():
            raise ConfigError(f"{self.root} has no release {number}. It has {self.numbers()}.")

    def check(self, number: int) -> None:
        self.require(number)
        Release(self.root, self.entry_model, number).open_personal_files()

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
        return with_live_version(path, self.kind, live.number)

    def _read(self) -> Live | None:
        try:
            return read_live(self.root)
        except StorageError as error:
            if _is_json(self.root / LIVE_FILE):
                raise
            raise StorageError(
                f"{error}. Restore it, or write a new one, with no variants, by "
                "`rankline releases promote N`."
            ) from error

    def _withdrawn_by(self, number: int) -> ItemList:
        folder = self.folder(number)
        if (folder / WITHDRAWN_FILE).exists() or (self.root / WITHDRAWN_FILE).exists():
            return ItemList.read(folder / WITHDRAWN_FILE)
        if not Manifest.read(folder).withdrawn:
            return ItemList()
        # The first releases of format 3 told it only by their catalogues.
        catalogue = Catalogue.open(folder)
        return ItemList(number, set(compress(catalogue.ids, catalogue.withdrawn.tolist())))

    def _record_withdrawn(self, accepted: Iterable[int]) -> None:
        path = self.root / WITHDRAWN_FILE
        if (latest := self.withdrawn(accepted)).version > ItemList.read(path).version:
            latest.write(path)

    def _commit(self, live: Live) -> None:
        self._record_withdrawn(live.numbers.values())
        write_json(self.root / LIVE_FILE, replace(live, entry_model=self.entry_model).to_json())
        self.follow_live()


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return True
