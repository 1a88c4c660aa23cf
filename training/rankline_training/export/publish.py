"""Builds a release beside the repository, checks it, and moves it in."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from rankline_contract.errors import StorageError
from rankline_contract.files import sync
from rankline_contract.release import REQUESTS_FILE, Manifest

from ..run import Run
from .options import ExportOptions
from .recommender import stage_recommender
from .repository import Repository
from .staging import Staged


def export(
    run_folder: Path,
    root: Path,
    options: ExportOptions,
    *,
    name: str | None = None,
    promote: bool = True,
) -> int:
    """Publish the next release and return its number."""
    run = Run.open(run_folder)
    repository = Repository.at(root, name)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot make the folder {root}: {error.strerror}.") from error
    with repository.locked(), _staging_folder(root.resolve()) as scratch:
        repository = Repository.at(root, name)
        staged = Repository(Path(scratch), repository.prefix)
        number = repository.next_number()
        manifest = stage_recommender(run, Staged(staged, number, options))
        _move_in(staged, repository, manifest)
        if promote:
            repository.promote(number)
    return number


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
    for name in (*manifest.tensor_models.values(), manifest.history_file, REQUESTS_FILE):
        (staged.root / name).replace(repository.root / name)
    entry = repository.folder(manifest.number)
    entry.parent.mkdir(exist_ok=True)
    sync(repository.root)
    staged.folder(manifest.number).replace(entry)
    sync(entry.parent)
