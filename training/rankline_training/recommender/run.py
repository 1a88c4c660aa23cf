"""A finished run's folder: the models, the history and the report."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file as save_tensors
from torch import nn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.files import checksum, read_json, replacing, write_json
from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_contract.catalogue.attributes import ATTRIBUTES_FILE
from rankline_contract.catalogue.items import ARRAYS_FILE, IDS_FILE, Catalogue
from rankline_contract.manifest.release import RECOMMENDER
from rankline_contract.recommender.history import Snapshot
from rankline_contract.recommender.settings import Settings
from rankline_kernels import implementation
from rankline_releases.files.runs import HISTORY_FILE, LOG_FILE, RUN_FILE, tighten_run, verify_run

from ..fit.checkpoint import copy_weights
from ..fit.distributed import ranks
from ..reading import AttributeTable
from ..runs.record import FORMAT_VERSION, read_record
from .data.item_file import raw_attributes
from .data.run_events import RunLog
from .models.building import Blueprint
from .models.graphs import Eager


@dataclass(frozen=True)
class Run:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Run:
        record = read_record(folder)
        verify_run(folder, record["checksums"])
        return cls(folder, record)

    def snapshot(self) -> Snapshot:
        return Snapshot.open(self.folder / HISTORY_FILE)

    def log(self) -> RunLog:
        file = LOG_FILE if LOG_FILE in self.record["checksums"] else HISTORY_FILE
        types = Settings.from_json(self.record["settings"]).event_types
        return RunLog.open(self.folder / file, read_json(self.folder / IDS_FILE), types)

    def eager(self) -> Eager:
        models = {
            stage: Blueprint(**blueprint).restore(self.folder)
            for stage, blueprint in self.record["models"].items()
        }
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
    described = {
        "kind": RECOMMENDER,
        "settings": asdict(eager.pipeline.settings),
        "models": {stage: asdict(blueprint) for stage, (blueprint, _) in models.items()},
    }
    return Run(folder, finish_run(folder, record | described, fixed))


def finish_run(folder: Path, record: dict[str, Any], fixed: Sequence[str]) -> dict[str, Any]:
    checksums = {name: checksum(folder / name) for name in fixed}
    record = record | {"format_version": FORMAT_VERSION, "checksums": checksums}
    tighten_run(folder)
    write_json(folder / RUN_FILE, record)
    return record


def training_facts(started: float, device: torch.device, curves: dict[str, Any]) -> dict[str, Any]:
    return {
        "seconds": time.perf_counter() - started,
        "kernels": implementation(device),
        "ranks": ranks.count(),
        "threads": torch.get_num_threads(),
        "versions": {"rankline": version("rankline"), "torch": torch.__version__},
        "curves": curves,
    }


def write_arrays(path: Path, arrays: Arrays) -> None:
    with replacing(path, private=True) as scratch:
        save_arrays({name: np.ascontiguousarray(a) for name, a in arrays.items()}, scratch)
