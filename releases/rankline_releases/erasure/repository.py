"""Removes erased users from the files of a model repository."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from rankline_contract.base.files import flocked, read_json, write_text
from rankline_contract.catalogue.items import IDS_FILE
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import MANIFEST_FILE, REQUESTS_FILE, Manifest
from rankline_contract.recommender.history import ERASED_FILE, Erased, Snapshot, read_erased

from ..copies.registry import changing_copies
from ..copies.survey import PROVENANCE_FILES, published_run
from ..files.repository import EXPORT_LOCK_FILE, staging_folders
from .rewriting import write_erased
from .runs import LIBRARY_SCRATCH, erase_user_rows, names_erased, write_private_arrays

_LOCK_FILE = ".lock"
_LOCK_SECONDS = 3.0
# A sample holds the end of a history, and this much of it tells whose.
_EVENTS_COMPARED = 100


def snapshot_files(repository: Path) -> list[Path]:
    return sorted(path for path in repository.glob("*.history") if not path.name.startswith("."))


def user_files(repository: Path) -> list[Path]:
    return sorted(path for path in repository.glob("*.users") if not path.name.startswith("."))


def latest_erasures(*records: Erased) -> dict[int, int]:
    """Each user's latest tombstone."""
    return dict(sorted(pair for record in records for pair in record.items()))


def record_erasures(repository: Path, erased: Erased) -> None:
    """For whoever holds the repository's lock."""
    if (merged := latest_erasures(recorded := read_erased(repository), erased)) != recorded:
        write_erased(repository / ERASED_FILE, merged)


def scrub(repository: Path, erased: Erased) -> None:
    """Record the erasures, and rewrite each file that holds an erased user. Raises StorageError."""
    try:
        is_new = latest_erasures(recorded := read_erased(repository), erased) != recorded
        # A click model has no histories, and its samples may still name a user.
        has_rows = user_files(repository) or not snapshot_files(repository)
        if is_new or has_rows or _debris(repository) or _holding(repository, erased):
            with FileLock(repository / _LOCK_FILE, timeout=_LOCK_SECONDS):
                _scrub(repository, erased)
        _drop_staging(repository)
    except Timeout:
        raise StorageError("Another process holds the repository's lock.") from None
    except (OSError, SafetensorError) as error:
        raise StorageError(f"The repository cannot be written: {error}") from error


def _scrub(repository: Path, erased: Erased) -> None:
    record_erasures(repository, erased)
    for scratch in _debris(repository):
        scratch.unlink()
    if not snapshot_files(repository):
        _keep_samples(repository, lambda row: not names_erased(row["rows"]["content"], erased))
    damaged = []
    for path in user_files(repository):
        try:
            erase_user_rows(path, erased)
        except StorageError as error:
            damaged.append(error)
    for path in _holding(repository, erased):
        try:
            snapshot = Snapshot.open(path)
        except StorageError as error:
            damaged.append(error)
            continue
        # Samples carry no id. They can be recognised only while the snapshot still has the user.
        _drop_samples(repository, path, snapshot, erased)
        write_private_arrays(path, snapshot.without(erased).arrays)
    if damaged:
        raise damaged[0]


def _debris(repository: Path) -> list[Path]:
    """What a killed rewrite left has everyone else's data."""
    patterns = (".*.history", ".*.users", f".*.{REQUESTS_FILE}", LIBRARY_SCRATCH)
    return [path for pattern in patterns for path in repository.glob(pattern)]


def _drop_staging(repository: Path) -> None:
    """An export that is under way holds its users in memory, and may yet write them there."""
    if not (repository / EXPORT_LOCK_FILE).exists() and not staging_folders(repository):
        return
    try:
        with flocked(repository / EXPORT_LOCK_FILE, wait=False):
            for folder in staging_folders(repository):
                _remember_run(repository, folder)
                shutil.rmtree(folder)
    except BlockingIOError:
        raise StorageError("An export or a prune is under way.") from None


def _remember_run(repository: Path, staging: Path) -> None:
    for file in staging.glob(PROVENANCE_FILES):
        with suppress(StorageError), changing_copies(repository) as copies:
            run = replace(published_run(file), published=False)
            if all((copy.checksum, copy.places) != (run.checksum, run.places) for copy in copies):
                copies.append(run)


def _holding(repository: Path, erased: Erased) -> list[Path]:
    """The snapshots that hold an erased user, or that cannot be read and so may."""
    found = []
    for path in snapshot_files(repository):
        with suppress(StorageError):
            if not Snapshot.open(path).to_erase(erased):
                continue
        found.append(path)
    return found


def _drop_samples(repository: Path, path: Path, snapshot: Snapshot, erased: Erased) -> None:
    """requests.json has the histories of real users, for load tests."""
    histories = [snapshot.at(user).items for user in snapshot.to_erase(erased)]
    ends = [items[-_EVENTS_COMPARED:].tolist() for items in histories]
    ids = _item_ids(repository, path)
    # Without the release's ids, every sample of the same length goes.
    theirs = {tuple(ids[item] for item in end) if ids else len(end) for end in ends}

    def is_theirs(sample: Any) -> bool:
        end = sample["history"]["content"][-_EVENTS_COMPARED:]
        return (tuple(end) if ids else len(end)) in theirs

    _keep_samples(repository, lambda sample: not is_theirs(sample))


def _keep_samples(repository: Path, stays: Callable[[Any], bool]) -> None:
    file = repository / REQUESTS_FILE
    try:
        # A hook in Python lets the event loop's thread run during the parse.
        content = json.loads(file.read_bytes(), object_hook=lambda part: part)
        kept = [sample for sample in content["data"] if stays(sample)]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        # It is not what export wrote.
        return
    if len(kept) < len(content["data"]):
        samples = ",".join(json.dumps(sample, separators=(",", ":")) for sample in kept)
        rest = f',"columns":{json.dumps(content["columns"])}' if "columns" in content else ""
        write_text(file, f'{{"data":[{samples}]{rest}}}', private=True)


def _item_ids(repository: Path, snapshot_file: Path) -> list[str] | None:
    for manifest in repository.glob(f"*/*/{MANIFEST_FILE}"):
        with suppress(StorageError):
            if Manifest.read(manifest.parent).history_file == snapshot_file.name:
                return read_json(manifest.parent / IDS_FILE)
    return None
