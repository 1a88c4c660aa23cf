"""Removes erased users from a remote repository."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from rankline_contract.base.times import CLOCK_SKEW_SECONDS
from rankline_contract.errors import RanklineError
from rankline_contract.recommender.history import Erased

from ..erasure.repository import latest_erasures, scrub
from ..erasure.runs import erase_from_run
from ..files.repository import EXPORT_LOCK_FILE
from ..files.runs import RUN_FILE
from ..repository import Repository
from .index import Files, is_personal
from .remote import Remote
from .tracking import remotes_of


def erase_from_remote(remote: Remote, erased: Erased, scratch: Path | None = None) -> None:
    """On the index that was last read. Personal files pass through a folder in `scratch`."""
    index = remote.index
    merged = latest_erasures(index.erased, erased)
    if merged == index.erased or not index.files:
        return
    # No file has an event from after it came, so erasing a user again asks nothing of it.
    horizon = index.pushed + CLOCK_SKEW_SECONDS
    later = {u: t for u, t in erased.items() if index.erased.get(u, -1) < min(t, horizon)}

    def cleared(files: Files, is_run: bool) -> Files:
        personal = [name for name in files if is_personal(name)]
        if not (later and personal):
            return files
        with tempfile.TemporaryDirectory(dir=scratch) as made:
            folder, needed = Path(made), [*personal, *[RUN_FILE] * is_run]
            remote.download({name: files[name] for name in needed}, folder)
            (erase_from_run if is_run else scrub)(folder, later)
            return files | remote.upload({name: folder / name for name in personal})

    runs = {run: cleared(files, is_run=True) for run, files in index.runs.items()}
    files = cleared(index.files, is_run=False)
    remote.commit(replace(index, files=files, runs=runs, erased=merged))


def clear_remote(url: str, erased: Erased, scratch: Path | None = None) -> None:
    remote = Remote(url)
    remote.attempt(lambda: erase_from_remote(remote, erased, scratch))
    # An earlier try may have ended between its commit and its deletions.
    remote.sweep()


def clear_remotes(root: Path, erased: Erased) -> list[str]:
    """Each that the repository has met. Returns what is pending."""
    pending, repository = [], Repository.at(root)
    for url in remotes_of(root):
        try:
            # There, the next erasure finds what a killed one has left.
            with repository.locked(EXPORT_LOCK_FILE), repository.scratch() as scratch:
                clear_remote(url, erased, Path(scratch))
        except (RanklineError, OSError) as error:
            pending.append(f"{url} is not cleared. {error}")
    return pending
