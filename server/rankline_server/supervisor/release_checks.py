"""The supervisor's checks of a release, before anything loads it."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import LIVE_FILE
from rankline_contract.manifest.release import MANIFEST_FILE, Manifest, Release
from rankline_releases.files.watching import Watch, release_stamp
from rankline_releases.triton_config import CONFIG_FILE

from ..common.worker_protocol import VerifiedRelease


def check(repository: Path, entry_model: str, number: int) -> tuple[Release, VerifiedRelease]:
    """Verify a release's files, once for all workers."""
    stamp = ""
    # The stamp comes first, so that it does not cover a change made during the check.
    with suppress(StorageError):
        stamp = release_stamp(repository, Manifest.read(repository / entry_model / str(number)))
    return Release(repository, entry_model, number), VerifiedRelease(entry_model, number, stamp)


@dataclass
class Candidate:
    """A release that live.json asks for. After a failure, it tells when to try again."""

    repository: Path
    entry_model: str
    number: int
    retry_at: float = float("inf")
    watch: Watch = field(default_factory=Watch)
    _checked: tuple[Release, VerifiedRelease] | None = None

    @property
    def name(self) -> str:
        return str(self.number)

    @property
    def folder(self) -> Path:
        return self.repository / self.entry_model / self.name

    @property
    def manifest_file(self) -> Path:
        return self.folder / MANIFEST_FILE

    def is_due(self) -> bool:
        return time.monotonic() >= self.retry_at or self.watch.changed()

    def checked(self, loaded: Release | None) -> tuple[Release, VerifiedRelease]:
        """Its files are read again only if they have changed."""
        if self._checked is None or self.watch.changed():
            self._checked = None
            self.watch_files(loaded)
            self._checked = check(self.repository, self.entry_model, self.number)
        return self._checked

    def watch_files(self, loaded: Release | None) -> None:
        """From here on, a repair is noticed. `loaded` is what is served under its number."""
        self.watch = Watch()
        self.watch.add([self.repository / LIVE_FILE, self.manifest_file])
        manifest = Manifest.read(self.folder)
        if (manifest.number, manifest.entry_model) != (self.number, self.entry_model):
            raise StorageError(
                f"{self.folder} holds a copy of another release. Export the run again."
            )
        if loaded is not None and manifest.checksums != loaded.manifest.checksums:
            raise StorageError(
                f"Another release has taken the number {self.number}. Export it again under "
                "the next number, or restart `rankline serve`."
            )
        models = (manifest.entry_model, *manifest.tensor_models.values())
        files = [*manifest.checksums, *(f"{model}/{CONFIG_FILE}" for model in models)]
        self.watch.add(self.repository / name for name in (*files, *manifest.personal_files))

    def give_up(self, seconds: float) -> None:
        """For this long, or until a file changes."""
        self._checked, self.retry_at = None, time.monotonic() + seconds
