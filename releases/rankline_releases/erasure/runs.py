"""Removes erased users from a run, which stays whole whenever this is interrupted."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.files import flocked, read_json, replacing, write_json
from rankline_contract.clicks.users import read_users, without_users
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import Erased, Snapshot, user_digest

from ..files.runs import (
    ENCODED_ROWS,
    HISTORY_FILE,
    LOCK_FILE,
    LOG_FILE,
    PERSONAL_FILES,
    RUN_FILE,
    SAMPLE_FILE,
    USERS_FILE,
    sealed,
    tighten_run,
    verify_log,
)

LIBRARY_SCRATCH = ".tmp??????"
"""What safetensors writes first, beside the file that it is asked for."""


def erase_from_run(folder: Path, erased: Erased) -> None:
    tighten_run(folder)
    with flocked(folder), ExitStack() as held:
        try:
            if (folder / LOCK_FILE).exists():
                held.enter_context(flocked(folder / LOCK_FILE, wait=False))
        except BlockingIOError:
            raise StorageError("It is being trained.") from None
        finished = (folder / RUN_FILE).exists()
        _drop_debris(folder, finished)
        if finished:
            _erase_from_finished(folder, erased)


def _drop_debris(folder: Path, finished: bool) -> None:
    """A resumed training writes all of this again."""
    patterns = [LIBRARY_SCRATCH, *(f".????????.{name}" for name in PERSONAL_FILES)]
    for pattern in (*patterns, *(() if finished else PERSONAL_FILES)):
        for file in folder.glob(pattern):
            file.unlink()
    if (folder / ENCODED_ROWS).exists():
        shutil.rmtree(folder / ENCODED_ROWS)


def _erase_from_finished(folder: Path, erased: Erased) -> None:
    if (path := folder / HISTORY_FILE).exists():
        snapshot = Snapshot.open(path)
        if snapshot.to_erase(erased):
            write_private_arrays(path, snapshot.without(erased).arrays)
    if (path := folder / LOG_FILE).exists():
        recorded = read_json(folder / RUN_FILE)["checksums"][LOG_FILE]
        # Damage may hide a user, and a new seal would hide the damage.
        verify_log(path, recorded)
        log = Snapshot.open(path)
        if log.to_erase(erased):
            write_private_arrays(path, sealed(log.without(erased).arrays, recorded))
    if (path := folder / USERS_FILE).exists():
        erase_user_rows(path, erased)
    if (path := folder / SAMPLE_FILE).exists():
        rows = read_json(path)
        kept = [row for row in rows if not names_erased(row.values(), erased)]
        if len(kept) < len(rows):
            write_json(path, kept, private=True)


def erase_user_rows(path: Path, erased: Erased) -> None:
    rows = read_users(path)
    if (rest := without_users(rows, erased)) is not rows:
        write_private_arrays(path, rest)


def names_erased(cells: Iterable[object], erased: Erased) -> bool:
    """A click model does not know which of its columns names the user."""
    return any(isinstance(cell, str) and user_digest(cell) in erased for cell in cells)


def write_private_arrays(path: Path, arrays: Arrays) -> None:
    with replacing(path, private=True) as scratch:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, scratch)
