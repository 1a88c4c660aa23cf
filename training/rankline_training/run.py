"""A run folder: checkpoints while it trains, then the models, the history and the report."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file as save_tensors
from torch import nn

from rankline_contract.arrays import Arrays
from rankline_contract.attributes import ATTRIBUTES_FILE
from rankline_contract.catalogue import ARRAYS_FILE, IDS_FILE, Catalogue
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.files import checksum, read_versioned_json, replacing, verify, write_json
from rankline_contract.history import Snapshot
from rankline_contract.settings import RANK, RETRIEVE, Settings

from .building import Blueprint
from .checkpoint import copy_weights, read_tensors
from .graphs import Eager
from .item_file import raw_attributes
from .reading import AttributeTable
from .run_record import FORMAT_VERSION, RUN_FILE, UNFINISHED_FILE, read_record

HISTORY_FILE = "history.safetensors"
CHECKPOINTS = "checkpoints"
_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class Run:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Run:
        record = read_record(folder)
        verify(folder, record["checksums"])
        return cls(folder, record)

    def snapshot(self) -> Snapshot:
        return Snapshot.open(self.folder / HISTORY_FILE)

    def eager(self) -> Eager:
        models = {}
        for stage, blueprint in self.record["models"].items():
            models[stage] = Blueprint(**blueprint).build()
            models[stage].load_state_dict(read_tensors(self.folder / f"{stage}.safetensors")[0])
        catalogue = Catalogue.open(self.folder)
        settings = Settings.from_json(self.record["settings"])
        return Eager(
            models[RETRIEVE],
            models.get(RANK),
            settings,
            catalogue.ids,
            catalogue.arrays,
            catalogue.attributes,
        )


@contextmanager
def training_in(folder: Path, identity: dict[str, Any], resume: bool) -> Iterator[None]:
    """Hold a folder for one training. `identity` must be the same when it is resumed."""
    check_destination(folder, resume)
    try:
        (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise ConfigError(f"Another process is training in {folder}.") from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    marker = folder / UNFINISHED_FILE
    with lock:
        if marker.exists():
            _check_same(read_versioned_json(marker, FORMAT_VERSION), identity, folder)
        write_json(marker, {"format_version": FORMAT_VERSION, **identity})
        try:
            yield
        except BaseException:
            if not any((folder / CHECKPOINTS).iterdir()):
                # Nothing was learned, so the corrected command should find the place free.
                _clear_work(folder, "tensorboard")
            raise
        _clear_work(folder)


def check_destination(folder: Path, resume: bool) -> None:
    if (folder / RUN_FILE).exists():
        raise ConfigError(f"{folder} holds a finished run. Choose another --out, or remove it.")
    if (folder / UNFINISHED_FILE).exists():
        if not resume:
            raise ConfigError(
                f"{folder} holds an unfinished run. Continue it with --resume, or remove it."
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists and is not an empty folder. Choose another --out.")


def _check_same(stored: dict[str, Any], identity: dict[str, Any], folder: Path) -> None:
    for key, value in identity.items():
        if stored.get(key) != value:
            raise ConfigError(
                f"The run in {folder} began with a different {key}, so it cannot continue. Repeat "
                "the first command with --resume, or choose another --out."
            )


def _clear_work(folder: Path, *also: str) -> None:
    for name in (CHECKPOINTS, *also):
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in (UNFINISHED_FILE, _LOCK_FILE):
        (folder / name).unlink(missing_ok=True)


def save_run(
    folder: Path,
    models: dict[str, tuple[Blueprint, nn.Module]],
    eager: Eager,
    snapshot: Snapshot,
    record: dict[str, Any],
    item_table: AttributeTable | None = None,
    files: Sequence[str] = (),
) -> Run:
    """Writing run.json comes last, and is what finishes the run.

    `files` are already in the folder, and get checksums too.
    """
    catalogue = eager.pipeline.catalogue
    write_json(folder / IDS_FILE, list(catalogue.ids))
    write_arrays(folder / ARRAYS_FILE, catalogue.arrays)
    write_arrays(folder / HISTORY_FILE, snapshot.arrays)
    for stage, (_, model) in models.items():
        with replacing(folder / f"{stage}.safetensors") as scratch:
            save_tensors(copy_weights(model), scratch)
    # The history is left out, because erasing a user rewrites it.
    fixed = [IDS_FILE, ARRAYS_FILE, *files, *(f"{stage}.safetensors" for stage in models)]
    if item_table is not None:
        write_arrays(folder / ATTRIBUTES_FILE, raw_attributes(catalogue.ids, item_table))
        fixed.append(ATTRIBUTES_FILE)
    record = {
        "format_version": FORMAT_VERSION,
        **record,
        "settings": asdict(eager.pipeline.settings),
        "models": {stage: asdict(blueprint) for stage, (blueprint, _) in models.items()},
        "checksums": {name: checksum(folder / name) for name in fixed},
    }
    write_json(folder / RUN_FILE, record)
    return Run(folder, record)


def write_arrays(path: Path, arrays: Arrays) -> None:
    with replacing(path) as scratch:
        save_arrays({name: np.ascontiguousarray(a) for name, a in arrays.items()}, scratch)
