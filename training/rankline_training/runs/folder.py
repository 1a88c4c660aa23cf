"""A run's folder while it trains. Rank 0 holds it."""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.base.files import make_private_folder, read_versioned_json, write_json
from rankline_releases.files.runs import CHECKPOINTS, ENCODED_ROWS, LOCK_FILE

from ..fit.distributed import ranks
from .record import FORMAT_VERSION, RUN_FILE, UNFINISHED_FILE

# An erasure takes the lock of an unfinished run for a moment.
_LOCK_SECONDS = 1
# A network file system may take this long to show a new file.
_SHARING_SECONDS = 60


@contextmanager
def training_in(folder: Path, resume: bool) -> Iterator[None]:
    """Hold a folder for one training. A job that torchrun has restarted always resumes."""
    resume = ranks.restarted() or resume
    with ExitStack() as held:
        ranks.on_leader(lambda: _claim(folder, resume, held))
        _require_shared(folder)
        yield


def settle(folder: Path, **identity: Any) -> None:
    """Record what the run is of. A resumed run must give the same."""

    def compare() -> None:
        marker = folder / UNFINISHED_FILE
        stored, given = (
            read_versioned_json(marker, FORMAT_VERSION),
            json.loads(json.dumps(identity)),
        )
        for key, value in given.items():
            if _has_learned(folder) and stored.get(key) != value:
                raise ConfigError(
                    f"The run in {folder} began with a different {key.replace('_', ' ')}, so it "
                    "cannot continue. Repeat the first command with --resume, or choose another "
                    "--out."
                )
        write_json(marker, stored | given)

    for key, value in identity.items():
        if any(other != value for other in ranks.gather(value)):
            raise ConfigError(
                f"The ranks differ in their {key.replace('_', ' ')}. Give every machine the same "
                "command and the same files."
            )
    ranks.on_leader(compare)


def _claim(folder: Path, resume: bool, held: ExitStack) -> None:
    _check_destination(folder, resume)
    is_new = not folder.exists()
    try:
        make_private_folder(folder / CHECKPOINTS)
        held.enter_context(FileLock(folder / LOCK_FILE).acquire(timeout=_LOCK_SECONDS))
        if not (folder / UNFINISHED_FILE).exists():
            write_json(folder / UNFINISHED_FILE, {"format_version": FORMAT_VERSION})
    except Timeout:
        raise ConfigError(f"Another process is training in {folder}.") from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    held.callback(_tidy, folder, is_new)


def _check_destination(folder: Path, resume: bool) -> None:
    if (folder / RUN_FILE).exists():
        raise ConfigError(f"{folder} holds a finished run. Choose another --out, or remove it.")
    if (folder / UNFINISHED_FILE).exists():
        if not resume:
            raise ConfigError(
                f"{folder} holds an unfinished run. Continue it with --resume, or remove it."
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists and is not an empty folder. Choose another --out.")


def _require_shared(folder: Path) -> None:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not (seen := (folder / UNFINISHED_FILE).exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    if not all(found := ranks.gather(seen)):
        raise ConfigError(
            f"Rank {found.index(False)} cannot see {folder}. Put --out on a file system that all "
            "the machines share."
        )


def _has_learned(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("*.safetensors"))


def _tidy(folder: Path, is_new: bool) -> None:
    finished = (folder / RUN_FILE).exists()
    if not finished and _has_learned(folder):
        return
    # If nothing was learned, the corrected command should find the place free.
    for name in (CHECKPOINTS, ENCODED_ROWS, *(() if finished else ("tensorboard",))):
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in (UNFINISHED_FILE, LOCK_FILE):
        (folder / name).unlink(missing_ok=True)
    if is_new and not any(folder.iterdir()):
        folder.rmdir()
