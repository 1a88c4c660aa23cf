"""The state of one fit after a round, from which it continues as if never stopped."""

from __future__ import annotations

import json
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Protocol

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.files import replacing
from rankline_contract.errors import StorageError

from .distributed import ranks
from .schedule import Record, best_round

Weights = dict[str, Tensor]


def copy_weights(model: nn.Module) -> Weights:
    return {
        name: value.to("cpu", copy=True).contiguous() for name, value in model.state_dict().items()
    }


def read_tensors(path: Path) -> tuple[Weights, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata()
    except (OSError, SafetensorError) as error:
        raise StorageError(f"{path} is missing or damaged: {error}") from error


def write_tensors(path: Path, tensors: Weights, metadata: dict[str, str] | None = None) -> None:
    try:
        with replacing(path) as scratch:
            save_file(tensors, scratch, metadata)
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"Cannot write {path}: {error}. Make room, then repeat the command with --resume."
        ) from error


def write_arrays(path: Path, arrays: Arrays) -> None:
    with replacing(path, private=True) as scratch:
        save_arrays({name: np.ascontiguousarray(a) for name, a in arrays.items()}, scratch)


class Stored(Protocol):
    """Every rank saves its part into one folder, which any number of ranks can load."""

    def save(self, folder: Path) -> None: ...
    def load(self, folder: Path) -> None: ...


class Checkpoint:
    """The ranks' common state is `stem`.safetensors, and replacing that file is the only commit.

    The tables of the latest round and of the best lie beside it, in folders named by round.
    """

    def __init__(
        self, stem: Path, model: nn.Module, optimiser: Optimizer, tables: Stored | None, metric: str
    ) -> None:
        self._stem, self._path = stem, stem.with_suffix(".safetensors")
        self._model, self._optimiser, self._tables, self._metric = model, optimiser, tables, metric
        self._best: Weights = {}
        self.records: list[Record] = []

    def restore(self) -> bool:
        if not ranks.decide(self._path.exists()):
            return False
        tensors, metadata = read_tensors(self._path)
        groups: dict[str, Weights] = defaultdict(dict)
        for key, value in tensors.items():
            group, name = key.split("/", 1)
            groups[group][name] = value
        self._model.load_state_dict(groups.pop("model"))
        self._best = groups.pop("best", {})
        state = {int(index): values for index, values in groups.items()}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})
        self.records = json.loads(metadata["epochs"])
        if self._tables is not None:
            self._tables.load(self._folder(len(self.records) - 1))
        return True

    def add(self, record: Record) -> None:
        """Save the round that has just ended."""
        latest = len(self.records)
        self.records.append(record)
        best = best_round(self.records, self._metric)
        if best == latest:
            self._best = copy_weights(self._model)
        if self._tables is not None:
            # A killed attempt may have left part of this round.
            ranks.on_leader(lambda: shutil.rmtree(self._folder(latest), ignore_errors=True))
            self._tables.save(self._folder(latest))
            ranks.gather(None)
        ranks.on_leader(lambda: self._commit(keep={latest, latest if best is None else best}))

    def return_to_best(self) -> None:
        best = best_round(self.records, self._metric)
        if best is not None and best != len(self.records) - 1:
            self._model.load_state_dict(self._best)
            if self._tables is not None:
                self._tables.load(self._folder(best))

    def _folder(self, round_: int) -> Path:
        return self._stem.with_name(f"{self._stem.name}-tables-{round_}")

    def _commit(self, keep: set[int]) -> None:
        groups = {"model": copy_weights(self._model), "best": self._best}
        groups |= {str(n): state for n, state in self._optimiser.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": value.cpu()
            for group, values in groups.items()
            for name, value in values.items()
        }
        write_tensors(self._path, tensors, {"epochs": json.dumps(self.records)})
        for folder in set(self._path.parent.glob(f"{self._stem.name}-tables-*")):
            if folder not in map(self._folder, keep):
                shutil.rmtree(folder)
