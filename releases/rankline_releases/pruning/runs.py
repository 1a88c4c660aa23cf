"""Keeps track of a repository's runs, and tells which of them nothing needs any more."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

from rankline_contract.base.files import flocked, read_json, read_versioned_json, sync
from rankline_contract.errors import StorageError

from ..copies.registry import RUN, Copy, changing_copies, read_copies, register
from ..copies.survey import PROVENANCE_FILE, published_run, survey
from ..files import runs as names
from ..repository import Repository

_UNCHECKED = {
    *(names.RUN_FILE, names.NIGHTLY_FILE, *names.PERSONAL_FILES),
    *(names.UNFINISHED_FILE, names.LOCK_FILE, names.CHECKPOINTS, names.ENCODED_ROWS),
    *(names.REPORT_FILE, "tensorboard"),
}


def adopt_run(folder: Path, repository: Path, say: Callable[[str], None]) -> None:
    """Record a run that was just published, with its ancestors, while they can be traced."""
    try:
        if not register(repository, RUN, folder, published=True).nightly:
            # Another repository may have trained it, and must not prune it from under this one.
            (folder / names.NIGHTLY_FILE).unlink(missing_ok=True)
        known_runs(repository, record=True)
    except (OSError, StorageError) as error:
        say(f"Warning: {folder} could not be recorded as a run of {repository}: {error}")


def known_runs(repository: Path, *, record: bool) -> dict[Path, Copy]:
    """With `record`, erasures go on reaching them after their releases are pruned."""
    with changing_copies(repository) if record else nullcontext(read_copies(repository)) as copies:
        found = survey(repository, copies)[0]
        # Where even the folder is missing, it may lie on a disk that is not mounted.
        copies[:] = [copy for copy, path in found if path or not _was_deleted(copy, repository)]
    runs = sorted((pair for pair in found if pair[0].kind == RUN), key=lambda pair: pair[0].nightly)
    return {path: copy for copy, path in runs if path is not None}


def _was_deleted(copy: Copy, repository: Path) -> bool:
    """One that is registered and not yet written may be about to appear."""
    was_written = copy.checksum is not None or copy.started > 0
    return was_written and any(path.parent.is_dir() for path in copy.paths(repository))


def judge_runs(
    repository: Repository, kept: Iterable[int], known: dict[Path, Copy], home: Path
) -> dict[Path, str | None]:
    """For each folder in `home`, why it stays, or None if it is spent."""
    needed: dict[str | None, str] = {}
    for number in kept:
        for file in repository.folder(number).glob(f"*{PROVENANCE_FILE}"):
            try:
                needed[published_run(file).checksum] = f"release {number} is made from it"
            except StorageError as error:
                raise StorageError(f"Nothing was pruned, as a run may be needed. {error}") from None
    folders = sorted(path for path in home.resolve().iterdir() if path.is_dir())
    for folder in {*folders, *known}:
        with suppress(StorageError):
            parent = read_json(folder / names.UNFINISHED_FILE).get("warm_start")
            needed.setdefault(parent, f"the unfinished {folder.name} continues it")
    return {folder: _reason_to_keep(folder, known.get(folder), needed) for folder in folders}


def _reason_to_keep(folder: Path, run: Copy | None, needed: dict[str | None, str]) -> str | None:
    if run is not None and run.checksum is not None and run.checksum in needed:
        return needed[run.checksum]
    if run is None or not run.nightly:
        return "not a nightly run of this repository"
    if not run.published:
        return "never published"
    own = {path.name for path in folder.iterdir()}
    # An interrupted removal may have left only the record.
    if names.NIGHTLY_FILE not in own and own != {names.RUN_FILE}:
        return f"it has no {names.NIGHTLY_FILE}"
    record = read_versioned_json(folder / names.RUN_FILE, names.FORMAT_VERSION)
    if not isinstance(record.get("checksums"), dict):
        raise StorageError(f"{folder / names.RUN_FILE} is damaged: it lacks checksums.")
    if record.get("id") in needed:
        return needed[record["id"]]
    if foreign := own - _UNCHECKED - {Path(name).parts[0] for name in record["checksums"]}:
        return f"Rankline did not write its {min(foreign)}"
    return None


def remove_run(folder: Path) -> None:
    """What identifies it goes last, so that erasures and the next prune still know a part of it."""
    last = [folder / names.NIGHTLY_FILE, folder / names.RUN_FILE]
    with flocked(folder):
        for path in set(folder.iterdir()) - set(last):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        sync(folder)
        for path in last:
            path.unlink(missing_ok=True)
        folder.rmdir()
