"""Removes erased users from the files of a model repository."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import save_file

from rankline_contract.catalogue import IDS_FILE
from rankline_contract.errors import StorageError
from rankline_contract.files import read_json, replacing, write_text
from rankline_contract.history import ERASED_FILE, Erased, Snapshot, erased_to_json, read_erased
from rankline_contract.release import MANIFEST_FILE, REQUESTS_FILE, Manifest

_LOCK_FILE = ".lock"
_LOCK_SECONDS = 3.0
# A sample holds the end of a history, and this much of it tells whose.
_EVENTS_COMPARED = 100


def snapshot_files(repository: Path) -> list[Path]:
    return sorted(path for path in repository.glob("*.history") if not path.name.startswith("."))


def scrub(repository: Path, erased: Erased) -> None:
    """Record the erasures, and rewrite each file that holds an erased user. Raises StorageError."""
    try:
        if _merged(read_erased(repository), erased) is None and not _holding(repository, erased):
            return
        with FileLock(repository / _LOCK_FILE, timeout=_LOCK_SECONDS):
            _scrub(repository, erased)
    except Timeout:
        raise StorageError("Another process holds the repository's lock.") from None
    except (OSError, SafetensorError) as error:
        raise StorageError(f"The repository cannot be written: {error}") from error


def _scrub(repository: Path, erased: Erased) -> None:
    if (merged := _merged(read_erased(repository), erased)) is not None:
        write_text(repository / ERASED_FILE, json.dumps(erased_to_json(merged)) + "\n")
    # What a killed rewrite left has everyone else's data.
    for pattern in (".*.history", f".*.{REQUESTS_FILE}"):
        for scratch in repository.glob(pattern):
            scratch.unlink()
    damaged = []
    for path in _holding(repository, erased):
        try:
            snapshot = Snapshot.open(path)
        except StorageError as error:
            damaged.append(error)
            continue
        # Samples carry no id. They can be recognised only while the snapshot still has the user.
        _drop_samples(repository, path, snapshot, erased)
        with _rewriting(path) as scratch:
            save_file(snapshot.without(erased).arrays, scratch)
    if damaged:
        raise damaged[0]


def _merged(recorded: dict[int, int], erased: Erased) -> dict[int, int] | None:
    """None if the record has them all."""
    later = {user: until for user, until in erased.items() if until > recorded.get(user, until - 1)}
    return recorded | later if later else None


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
    file = repository / REQUESTS_FILE
    histories = [snapshot.at(user).items for user in snapshot.to_erase(erased)]
    ends = [items[-_EVENTS_COMPARED:].tolist() for items in histories]
    ids = _item_ids(repository, path)
    # Without the release's ids, every sample of the same length goes.
    theirs = {tuple(ids[item] for item in end) if ids else len(end) for end in ends}

    def is_theirs(sample: Any) -> bool:
        end = sample["history"]["content"][-_EVENTS_COMPARED:]
        return (tuple(end) if ids else len(end)) in theirs

    try:
        # A hook in Python lets the event loop's thread run during the parse.
        content = json.loads(file.read_bytes(), object_hook=lambda part: part)
        kept = [sample for sample in content["data"] if not is_theirs(sample)]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        # It is not what export wrote.
        return
    if len(kept) < len(content["data"]):
        samples = ",".join(json.dumps(sample, separators=(",", ":")) for sample in kept)
        with _rewriting(file) as scratch:
            scratch.write_text(f'{{"data":[{samples}]}}', encoding="utf-8")


def _item_ids(repository: Path, snapshot_file: Path) -> list[str] | None:
    for manifest in repository.glob(f"*/*/{MANIFEST_FILE}"):
        with suppress(StorageError):
            if Manifest.read(manifest.parent).history_file == snapshot_file.name:
                return read_json(manifest.parent / IDS_FILE)
    return None


@contextmanager
def _rewriting(path: Path) -> Iterator[Path]:
    with replacing(path) as scratch:
        yield scratch
        shutil.copymode(path, scratch)
