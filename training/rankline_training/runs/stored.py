"""A finished run, of either kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from rankline_contract.base.files import checksum, write_json
from rankline_contract.errors import ConfigError
from rankline_releases.files.runs import RUN_FILE, tighten_run, verify_run

from ..config.registry import Registry, is_own
from .artifacts import Call
from .record import RunRecord, read_record
from .stored_graph import StoredGraph

Opened = TypeVar("Opened", bound="StoredRun")


@dataclass(frozen=True)
class StoredRun(ABC):
    folder: Path
    record: RunRecord
    named: Collection[str] = ()
    """The user's own classes that may be imported."""

    @classmethod
    def open(cls: type[Opened], folder: Path, named: Collection[str] = ()) -> Opened:
        run = cls(folder, read_record(folder), named)
        verify_run(folder, run.record.checksums)
        if strangers := set(named) - set(run.own_models.values()):
            known = ", ".join(run.record.model_of(stage)[0] for stage in run.record.models)
            raise ConfigError(f"--model names {min(strangers)}, but {folder} has {known}.")
        return run

    @property
    def own_models(self) -> dict[str, str]:
        """The name of each stage's model that is a user's own class."""
        names = {stage: self.record.model_of(stage)[0] for stage in self.record.models}
        return {stage: name for stage, name in names.items() if is_own(name)}

    def weights_file(self, stage: str) -> Path:
        return self.folder / f"{stage}.safetensors"

    def graph_file(self, stage: str) -> Path:
        return self.folder / f"{stage}.onnx"

    def require_classes(self, purpose: str) -> None:
        if names := [name for name in self.own_models.values() if name not in self.named]:
            options = " ".join(f"--model {name}" for name in names)
            raise ConfigError(
                f"{purpose} needs the code of {' and '.join(names)}, and Rankline imports no code "
                f"that only a run names. If you trust that code, add {options}"
            )

    def restore(self, stage: str, registry: Registry, complete: Callable[[Any], Any] = id) -> Any:
        """The stage's model, or its stored graph if the class may not be imported.

        `complete` adds what the model has besides its constructor's work.
        """
        name, arguments = self.record.model_of(stage)
        if is_own(name) and name not in self.named:
            if self.graph_file(stage).name in self.record.checksums:
                return StoredGraph(self.graph_file(stage))
            self.require_classes(f"{self.folder} holds no graph, so exporting it")
        model = registry.find(name, self.named).build(arguments)
        complete(model)
        model.load_weights(self.weights_file(stage))
        return model.eval()

    def seal(self, files: Iterable[str]) -> None:
        """Record the checksums of `files` in run.json. Writing that finishes the run."""
        self.record.checksums = {name: checksum(self.folder / name) for name in files}
        tighten_run(self.folder)
        write_json(self.folder / RUN_FILE, self.record.to_json())

    @abstractmethod
    def graphs(self) -> Iterator[tuple[str, str, nn.Module, list[Call]]]:
        """Each model's stage, the stage that its graph serves, the graph and sample calls."""

    @abstractmethod
    def report(self) -> str:
        """As HTML."""
