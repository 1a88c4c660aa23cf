"""Objects that never change, and an index that names them."""

from __future__ import annotations

import hashlib
import secrets
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from rankline_contract.base.files import replacing
from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import LIVE_FILE, Live

from ..repository import Repository
from .bucket import Bucket, ChangedError, Version
from .index import INDEX_FILE, PERSONAL, Entry, Files, Index, is_personal

_SHARED = "shared"
_AT_ONCE, _ATTEMPTS = 8, 8
# An unfinished push may yet name what it has sent.
_ABANDONED_SECONDS = 86_400

Result = TypeVar("Result")


class Remote:
    """No object's name is used twice, so one that has left the index can be deleted at once."""

    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url)
        self.url, self.index = self._bucket.url, Index()
        self.sent_files = self.sent_bytes = 0
        self._version: Version | None = None
        self._live: tuple[Entry, Live] | None = None
        self._uploaded: Files = {}
        """By checksum, for an attempt that follows a lost one."""

    def refresh(self) -> None:
        """Read the index. Where there is none, its serial is 0."""
        content, version = self._bucket.read(INDEX_FILE, self._version)
        if content is not None or version is None:
            self.index = Index() if content is None else Index.parse(content, self.url)
        self._version = version

    def require_releases(self) -> None:
        if LIVE_FILE not in self.index.files:
            raise StorageError(
                f"{self.url} has no releases. Send some with `rankline releases push`."
            )

    def live(self) -> Live:
        entry = self.index.files[LIVE_FILE]
        if self._live is None or self._live[0] != entry:
            with tempfile.TemporaryDirectory() as scratch:
                self.download({LIVE_FILE: entry}, Path(scratch))
                self._live = entry, Repository.at(Path(scratch)).live()
        return self._live[1]

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do it on the latest index, and again if another writer comes between."""
        for pause in range(_ATTEMPTS - 1):
            self.refresh()
            with suppress(ChangedError):
                return work()
            time.sleep(pause * secrets.randbelow(100) / 1000)
        self.refresh()
        return work()

    def upload(self, paths: Mapping[str, Path]) -> Files:
        """Only what the remote lacks, under any name."""
        known = self._uploaded | {entry.sha256: entry for entry in self.index.entries}

        def send(name: str) -> Entry:
            with paths[name].open("rb") as file:
                digest = hashlib.sha256()
                while block := file.read(1 << 20):
                    digest.update(block)
                checksum, size = digest.hexdigest(), file.tell()
                if checksum in known:
                    return known[checksum]
                kind = PERSONAL if is_personal(name) else _SHARED
                entry = Entry(f"{kind}/{self.index.serial}-{secrets.token_hex(12)}", checksum, size)
                file.seek(0)
                self._bucket.write(entry.object, file)
            if kind == _SHARED:
                self._uploaded[checksum] = entry
            return entry

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            entries = dict(zip(paths, threads.map(send, paths), strict=True))
        sent = set(entries.values()) - set(known.values())
        self.sent_files += len(sent)
        self.sent_bytes += sum(entry.size for entry in sent)
        return entries

    def download(self, files: Files, folder: Path) -> None:
        """Each file appears whole and checked, or not at all."""

        def fetch(name: str) -> None:
            entry, path, digest = files[name], folder / name, hashlib.sha256()
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, private=is_personal(name)) as scratch, scratch.open("wb") as file:
                for chunk in self._bucket.chunks(entry.object):
                    digest.update(chunk)
                    file.write(chunk)
                if digest.hexdigest() != entry.sha256:
                    raise StorageError(f"{name} at {self.url} is damaged: its checksum differs.")
                file.flush()

        try:
            with ThreadPoolExecutor(_AT_ONCE) as threads:
                list(threads.map(fetch, files))
        except StorageError as error:
            is_missing = isinstance(error.__cause__, FileNotFoundError)
            if is_missing and self._bucket.read(INDEX_FILE, self._version)[1] != self._version:
                raise ChangedError(f"{self.url} changed meanwhile. Repeat the command.") from None
            raise

    def commit(self, index: Index) -> None:
        """Raises ChangedError unless the index is still the one that was last read."""
        before, index = self.index, replace(index, serial=self.index.serial + 1)
        self._version = self._bucket.replace(INDEX_FILE, index.to_bytes(), self._version)
        self.index, self._uploaded = index, {}
        self.sweep(before)

    def sweep(self, before: Index | None = None) -> None:
        """Delete what no index will name again.

        Personal data is sent anew after a lost commit, which may have been an erasure's. So all of
        it goes that was sent for an earlier index, also by a push that was killed.
        """
        named = {entry.object for entry in self.index.entries}
        spent = {entry.object for entry in (before.entries if before else ())}
        for kind in (PERSONAL, _SHARED) if named else ():
            for name, written in self._bucket.written_at(kind).items():
                serial = name.removeprefix(f"{PERSONAL}/").partition("-")[0]
                is_void = serial.isdecimal() and int(serial) < self.index.serial
                if is_void or written < time.time() - _ABANDONED_SECONDS:
                    spent.add(name)
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(self._bucket.delete, spent - named))

    def check_fitness(self) -> None:
        """Before anything of value is sent."""
        probe = f"{_SHARED}/probe-{secrets.token_hex(12)}"
        first = self._bucket.replace(probe, b"1", None)
        try:
            if self._bucket.is_public(probe):
                raise StorageError(
                    f"Anyone can read {self.url}, and a repository holds users' histories. "
                    "Nothing was sent. Close the bucket to anonymous requests."
                )
            self._bucket.replace(probe, b"22", first)
            with suppress(ChangedError):
                self._bucket.replace(probe, b"333", first)
                raise StorageError(
                    f"{self.url} ignores conditional writes, so two pushes could undo each other. "
                    "Nothing was sent. Use a newer version of that store."
                )
        finally:
            self._bucket.delete(probe)
