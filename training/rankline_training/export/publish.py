"""Builds a release beside the repository, checks it, and moves it in."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.files import sync
from rankline_contract.history import read_erased
from rankline_contract.release import CLICK, REQUESTS_FILE, Manifest

from ..reading import Source
from ..run import Run
from ..run_record import read_record
from .options import ExportOptions
from .recommender import stage_recommender
from .repository import EXPORT_LOCK_FILE, Repository
from .staging import Staged


def export(
    run_folder: Path,
    root: Path,
    options: ExportOptions,
    *,
    name: str | None = None,
    promote: bool = True,
    base: bool = False,
    items: Source | None = None,
    say: Callable[[str], None],
) -> int:
    """Publish the next release and return its number."""
    kind = read_record(run_folder)["kind"]
    repository = Repository.at(root, name, kind)
    stage = _opened(run_folder, kind, items)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot make the folder {root}: {error.strerror}.") from error
    with repository.locked(EXPORT_LOCK_FILE), _staging_folder(root.resolve()) as scratch:
        repository = Repository.at(root, name, kind)
        staged = Repository(Path(scratch), repository.prefix, repository.kind)
        number = repository.next_number()
        manifest = stage(Staged(staged, number, options, say, base), repository)
        with repository.locked():
            _move_in(staged, repository, manifest)
            if promote:
                repository.promote(number)
    return number


def _opened(
    run_folder: Path, kind: str, items: Source | None
) -> Callable[[Staged, Repository], Manifest]:
    """Check the run's files, and return what writes its release."""
    if kind != CLICK:
        return partial(_stage_recommender, Run.open(run_folder), items)
    if items is not None:
        raise ConfigError("--items adds items to a recommender, and this is a click model.")
    # Only click models need Numba, which is slow to import.
    from ..clicks.run import ClickRun
    from .click import stage_click

    return partial(stage_click, ClickRun.open(run_folder))


def _stage_recommender(
    run: Run, items: Source | None, staged: Staged, repository: Repository
) -> Manifest:
    erased = read_erased(repository.root)
    if items is None:
        return stage_recommender(run, staged, erased)
    from .new_items import with_items

    with tempfile.TemporaryDirectory() as scratch:
        return stage_recommender(with_items(run, items, Path(scratch), staged.say), staged, erased)


def _staging_folder(root: Path) -> tempfile.TemporaryDirectory[str]:
    # Triton takes every folder in the repository for a model, and a rename cannot leave a mount.
    beside = os.access(root.parent, os.W_OK) and not os.path.ismount(root)
    parent, prefix = root.parent if beside else root, f".{root.name}.staging-"
    for abandoned in parent.iterdir():
        if abandoned.name.startswith(prefix):
            shutil.rmtree(abandoned, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent)


def _move_in(staged: Repository, repository: Repository, manifest: Manifest) -> None:
    """The entry model's folder goes last: a release exists once that does."""
    for path in staged.root.rglob("*"):
        sync(path)
    parts = *manifest.tensor_models.values(), manifest.history_file, REQUESTS_FILE
    for name in filter(None, parts):
        (staged.root / name).replace(repository.root / name)
    entry = repository.folder(manifest.number)
    entry.parent.mkdir(exist_ok=True)
    sync(repository.root)
    staged.folder(manifest.number).replace(entry)
    sync(entry.parent)
