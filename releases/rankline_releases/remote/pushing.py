"""Sends a local repository's changes to a remote."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.live import LIVE_FILE, Live
from rankline_contract.recommender.history import Erased, read_erased

from ..copies.survey import PROVENANCE_FILE, find_run, published_run
from ..erasure.repository import latest_erasures, scrub
from ..erasure.runs import erase_from_run
from ..files.repository import EXPORT_LOCK_FILE
from ..files.runs import NIGHTLY_FILE
from ..repository import Repository
from .erasure import erase_from_remote
from .index import Files, is_personal
from .pulling import Pull
from .remote import Remote
from .tracking import Tracking, visible_files


def push(remote: Remote, root: Path, with_runs: bool = False) -> Live | None:
    """What others have changed comes here first. Returns a live.json that gave way to theirs."""
    repository = Repository.at(root)
    wanted, tracking = repository.live(), Tracking.of(root, remote.url)
    if tracking.is_replica:
        raise ConfigError(
            f"{root} is the copy of a replica. Push from a folder that you pull into."
        )
    had_changed = False
    remote.check_fitness()

    def work() -> None:
        nonlocal had_changed
        erase_from_remote(remote, own := read_erased(root))
        if erased := latest_erasures(remote.index.erased, own):
            scrub(root, erased)
        with repository.locked(EXPORT_LOCK_FILE):
            before = Tracking.of(root, remote.url)
            if remote.index.files and remote.index.checksums != before.common:
                had_changed |= before.checksums()[LIVE_FILE] != before.common.get(LIVE_FILE)
                Pull(remote, root).merge()
            send(remote, repository, erased, with_runs)

    remote.attempt(work)
    # For a user who was erased here while the first push was under way.
    remote.attempt(lambda: erase_from_remote(remote, read_erased(root)))
    return wanted if had_changed and repository.live() != wanted else None


def send(remote: Remote, repository: Repository, erased: Erased, with_runs: bool) -> None:
    """Make the remote equal to a repository that has all its changes. Neither has the `erased`."""
    root, index = repository.root, remote.index
    tracking = Tracking.of(root, remote.url)
    tracking.save()
    ours, theirs = tracking.checksums(), index.checksums
    new = [name for name, checksum in ours.items() if theirs.get(name) != checksum]
    for number in {*repository.numbers()}.intersection(repository.owner_of(Path(n)) for n in new):
        repository.check(number)
    files = {name: entry for name, entry in index.files.items() if name in ours}
    files |= remote.upload({name: root / name for name in new})
    runs = _runs(remote, repository, erased, with_runs)
    after = replace(index, files=files, runs=runs, erased=dict(erased))
    if any(map(is_personal, new)) or runs.keys() - index.runs:
        after = replace(after, pushed=int(time.time()))
    if after != index:
        remote.commit(after)
    tracking.common = remote.index.checksums
    tracking.save()


def _runs(
    remote: Remote, repository: Repository, erased: Erased, with_new: bool
) -> dict[str, Files]:
    """A run stays for as long as a release that is made from it."""
    runs, root = {}, repository.root
    for number in repository.numbers():
        record = repository.folder(number) / PROVENANCE_FILE
        run = published_run(record) if record.exists() else None
        if run and run.checksum in remote.index.runs:
            runs[run.checksum] = remote.index.runs[run.checksum]
        elif with_new and run and run.checksum and (folder := find_run(root, run)):
            erase_from_run(folder, erased)
            paths = {path.relative_to(folder).as_posix(): path for path in visible_files(folder)}
            paths.pop(NIGHTLY_FILE, None)
            runs[run.checksum] = remote.upload(paths)
        elif with_new and number == repository.live().number:
            raise StorageError(f"Nothing was pushed: the run of release {number} is not here.")
    return runs
