"""The state of one fit after an epoch, from which it continues as if never stopped."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from rankline_contract.errors import StorageError
from rankline_contract.files import replacing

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


@dataclass
class Checkpoint:
    epochs: list[dict[str, Any]] = field(default_factory=list)
    best: Weights = field(default_factory=dict)

    def save(self, path: Path, model: nn.Module, optimiser: Optimizer) -> None:
        groups = {"model": copy_weights(model), "best": self.best}
        groups |= {str(index): state for index, state in optimiser.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": value.cpu()
            for group, values in groups.items()
            for name, value in values.items()
        }
        with replacing(path) as scratch:
            save_file(tensors, scratch, {"epochs": json.dumps(self.epochs)})

    @classmethod
    def restore(cls, path: Path, model: nn.Module, optimiser: Optimizer) -> Checkpoint:
        if not path.exists():
            return cls()
        tensors, metadata = read_tensors(path)
        groups: dict[str, Weights] = defaultdict(dict)
        for key, value in tensors.items():
            group, name = key.split("/", 1)
            groups[group][name] = value
        model.load_state_dict(groups.pop("model"))
        best = groups.pop("best", {})
        state = {int(index): values for index, values in groups.items()}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return cls(json.loads(metadata["epochs"]), best)
