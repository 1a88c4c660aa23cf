"""run.json. Kept apart from the models, so that showing a report needs no torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from rankline_contract.base.files import read_versioned_json
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import CLICK
from rankline_releases.files.runs import FORMAT_VERSION, RUN_FILE, UNFINISHED_FILE, tighten_run

# The third kind of run, which has no release of its own.
TITLES = "titles"


class WarmStart(BaseModel):
    run: str
    events: int
    """In the input, which is only part of what the run knows."""
    new: int


class DataFacts(BaseModel):
    """How the input was read, and what it came to."""

    columns: dict[str, Any] = {}
    reading: dict[str, Any] | None = None
    skipped: dict[str, int] = {}
    notes: list[str] = []

    # An event log's.
    events: int = 0
    users: int = 0
    items: int = 0
    newest: int | None = None
    start: int | None = None
    """Events from before this time were dropped."""
    warm_start: WarmStart | None = None
    resume_at: int | None = None
    """The run has all that a store received before this epoch microsecond."""

    # Labelled rows'.
    rows: dict[str, int] = {}
    table_rows: int = 0
    tails: list[int] = []
    """A hash of the last rows of this run's file, then those of its ancestors."""


class TrainingFacts(BaseModel):
    began: float | None = None
    """In epoch seconds."""
    seconds: float = 0
    kernels: str = ""
    operations: dict[str, list[str]] = {}
    """Which implementations ran each, since small calls go to PyTorch on a GPU too."""
    precision: str = ""
    ranks: int = 1
    threads: int = 1
    versions: dict[str, str] = {}
    curves: dict[str, list[dict[str, Any]]] = {}


class RunRecord(BaseModel):
    kind: str
    recipe: dict[str, Any]
    """It stays plain data, since checking it takes the class of each model."""
    data: DataFacts
    training: TrainingFacts
    evaluation: dict[str, Any]
    settings: dict[str, Any]
    """Those of a release's pipeline."""
    models: dict[str, dict[str, Any]]
    checksums: dict[str, str]

    # A click model's.
    id: str = ""
    ancestors: list[str] = []
    asked: dict[str, Any] = {}
    """The settings that the user gave, which a warm start repeats."""

    @field_validator("checksums")
    @classmethod
    def _stay_inside(cls, checksums: dict[str, str]) -> dict[str, str]:
        if any(path.is_absolute() or ".." in path.parts for path in map(Path, checksums)):
            raise ValueError("a file lies outside the run")
        return checksums

    def model_of(self, stage: str) -> tuple[str, dict[str, Any]]:
        """Its name, and its constructor's arguments."""
        if self.kind == CLICK:
            return str(self.recipe.get("model", "dlrm")), self.models[stage]
        return str(self.models[stage]["model"]), self.models[stage]["arguments"]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self.model_dump(exclude_unset=True)}


def read_record(folder: Path) -> RunRecord:
    path = folder / RUN_FILE
    if not path.exists():
        if (folder / UNFINISHED_FILE).exists():
            raise StorageError(f"The run in {folder} is unfinished. Train it on with --resume.")
        raise StorageError(
            f"{folder} is not a run: it has no {RUN_FILE}. Make one with `rankline train`."
        )
    tighten_run(folder)
    try:
        return RunRecord.model_validate(read_versioned_json(path, FORMAT_VERSION, oldest=2))
    except ValidationError as error:
        parts = ", ".join(".".join(map(str, found["loc"])) for found in error.errors())
        raise StorageError(f"{path} is damaged: it lacks a valid {parts}.") from None


def served_row(evaluation: dict[str, Any]) -> str:
    """Of a recommender's `metrics`. A run of version 2 does not name it."""
    return evaluation.get("served") or (
        "ranker" if "ranker" in evaluation["metrics"] else "retrieval"
    )
