"""Brings a remote's changes to a local repository."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from rankline_contract.base.files import make_private_folder
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.live import LIVE_FILE
from rankline_contract.manifest.release import MANIFEST_FILE

from ..copies.registry import RUN, changing_copies, register
from ..copies.survey import PROVENANCE_FILE, published_run, survey
from ..erasure.repository import record_erasures
from ..files.leases import is_leased
from ..files.repository import EXPORT_LOCK_FILE
from ..files.runs import RUN_FILE
from ..pruning.releases import lenders_of
from ..repository import Repository
from .bucket import ChangedError
from .remote import Remote
from .tracking import Tracking

_RUN_NAME_LENGTH = 12


class Pull:
    """One meeting of a folder with the index that `remote` has read."""

    def __init__(self, remote: Remote, root: Path) -> None:
        remote.require_releases()
        self.remote, self.root, self.tracking = remote, root, Tracking.of(root, remote.url)
        self.theirs, self.ours = remote.index.checksums, self.tracking.checksums()
        self.live = remote.live()
        self.repository = Repository.named(root, self.live.entry_model)
        self.owners = {name: self.repository.owner_of(Path(name)) for name in self.theirs}
        for name, checksum in self.ours.items():
            was = self.tracking.common.get(name, checksum)
            if name.endswith(f"/{MANIFEST_FILE}") and (
                self.theirs.get(name, was) != was or Repository.at(root) != self.repository
            ):
                raise StorageError(
                    f"Release {Path(name).parent.name} of {root} is not that of {remote.url}. Pull "
                    "into an empty folder, and export the run there again."
                )

    def merge(self) -> None:
        """What has changed only here stays. Where both have changed a file, the remote's holds."""
        common = self.tracking.common
        stale = [
            n
            for n, checksum in self.theirs.items()
            if n not in self.ours or checksum != common.get(n)
        ]
        self.fetch([name for name in stale if self.owners[name] is not None])
        with self.repository.locked():
            self.fetch([name for name in stale if self.owners[name] is None])
            self.repository.follow_live()
            pruned = {self.repository.owner_of(Path(name)) for name in common.keys() - self.theirs}
            self.drop(pruned - {*self.owners.values()})
        self.finish()

    def mirror(self) -> None:
        """Hold just what is served, and what a rollback returns to."""
        self.fetch_release(self.live.number)
        faults = self._each(self.live.numbers.values())
        self.fetch([name for name, owner in self.owners.items() if owner is None])
        faults += self._each(self.live.earlier[-1:])
        self.drop(set(self.repository.numbers()))
        self.finish()
        if faults:
            raise faults[0]

    def fetch_release(self, number: int) -> None:
        self.fetch([name for name, owner in self.owners.items() if owner == number])
        for lender in lenders_of(self.repository, number):
            self.fetch([name for name, owner in self.owners.items() if owner == lender])

    def fetch(self, names: Iterable[str]) -> None:
        """A release exists once its manifest does, and live.json names only whole ones."""
        wanted = [name for name in names if self.ours.get(name) != self.theirs[name]]
        last = {name for name in wanted if Path(name).name in (MANIFEST_FILE, LIVE_FILE)}
        for part in ({*wanted} - last, last):
            files = {name: self.remote.index.files[name] for name in part}
            self.remote.download(files, self.root)
            for name, entry in files.items():
                self.ours[name] = self.theirs[name]
                self.tracking.vouch(name, entry.sha256)
        if any(name.endswith(PROVENANCE_FILE) for name in wanted):
            self._expect_no_runs([self.root / name for name in wanted])

    def drop(self, numbers: Collection[int | None]) -> None:
        """Apart from those that are served, are next for a rollback, or lend to one that stays."""
        repository, live = self.repository, self.repository.live()
        kept = {*live.numbers.values(), *live.earlier[-1:]}
        for number in reversed(repository.numbers()):
            if number in kept or number not in numbers or is_leased(repository.folder(number)):
                with suppress(StorageError):
                    kept |= {number, *lenders_of(repository, number)}
            else:
                shutil.rmtree(repository.folder(number))
        present = repository.numbers()
        for path, number in repository.parts().items():
            if number not in present and (number in numbers or self.tracking.is_replica):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def finish(self) -> None:
        with self.repository.locked():
            record_erasures(self.root, self.remote.index.erased)
        present = self.tracking.checksums()
        self.tracking.common = {n: checksum for n, checksum in self.theirs.items() if n in present}
        self.tracking.save()

    def _each(self, numbers: Iterable[int]) -> list[StorageError]:
        """No other release stands in the way of the live one."""
        faults = []
        for number in numbers:
            try:
                self.fetch_release(number)
            except ChangedError:
                raise
            except StorageError as error:
                faults.append(error)
        return faults

    def _expect_no_runs(self, arrived: list[Path]) -> None:
        """An erasure here must not wait for a run that lies on the machine that trained it."""
        runs = {published_run(p).checksum for p in arrived if p.name.endswith(PROVENANCE_FILE)}
        with changing_copies(self.root) as copies:
            for copy, path in survey(self.root, copies)[0]:
                copy.forgotten |= path is None and copy.checksum in runs


def pull(remote: Remote, root: Path, runs: Path | None, say: Callable[[str], None]) -> None:
    """With `runs`, that folder gets the run of the live release."""

    def work() -> None:
        remote.require_releases()
        root.mkdir(parents=True, exist_ok=True)
        with Repository.at(root).locked(EXPORT_LOCK_FILE):
            Pull(remote, root).merge()
            if runs is not None:
                _pull_run(remote, Repository.at(root), runs, say)

    remote.attempt(work)


def follow(remote: Remote, root: Path) -> None:
    """Bring a replica's copy up to date."""
    if not (tracking := Tracking.of(root, remote.url)).is_replica:
        if root.is_dir() and Repository.at(root).numbers():
            raise ConfigError(
                f"{root} has releases of its own, and --follow would delete them. Give "
                "--repository an empty folder."
            )
        root.mkdir(parents=True, exist_ok=True)
        tracking.is_replica = True
        tracking.save()
    remote.attempt(lambda: Pull(remote, root).mirror())


def _pull_run(
    remote: Remote, repository: Repository, home: Path, say: Callable[[str], None]
) -> None:
    number = repository.live().number
    checksum = published_run(repository.folder(number) / PROVENANCE_FILE).checksum or ""
    if (files := remote.index.runs.get(checksum)) is None:
        raise StorageError(
            f"{remote.url} lacks the run of release {number}. Send it with `rankline releases push "
            "--runs`, from where it was trained."
        )
    folder = home / checksum[:_RUN_NAME_LENGTH]
    if not (folder / RUN_FILE).exists():
        make_private_folder(folder)
        remote.download({name: e for name, e in files.items() if name != RUN_FILE}, folder)
        remote.download({RUN_FILE: files[RUN_FILE]}, folder)
    register(repository.root, RUN, folder, published=True)
    say(f"The run of release {number} is in {folder}.")
