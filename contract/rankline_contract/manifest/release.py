"""A release's manifest, and where its files lie in a model repository."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..base.files import read_versioned_json, verify
from ..base.tensor_calls import Steps
from ..catalogue.items import Catalogue
from ..catalogue.offer import Offer
from ..clicks.items import ItemTable
from ..clicks.scoring import Scorer, ScoreSettings
from ..clicks.second_stage import ClickPipeline
from ..errors import StorageError
from ..recommender.history import History, Snapshot
from ..recommender.pipeline import Pipeline
from ..recommender.query import Query
from ..recommender.settings import Settings
from ..recommender.titles import Titles
from .live import read_live

FORMAT_VERSION, OLDEST_FORMAT_VERSION = 6, 2
MANIFEST_FILE = "manifest.json"
REQUESTS_FILE = "requests.json"
RECOMMENDER, CLICK = "recommender", "click"
ENTRY_MODEL = "recommend"
ENTRY_MODELS = {RECOMMENDER: ENTRY_MODEL, CLICK: "score"}
MODEL_FILES = {"onnx": "model.onnx", "torchscript": "model.pt"}


@dataclass(frozen=True)
class Manifest:
    number: int
    created: str
    model_format: str
    entry_model: str
    tensor_models: dict[str, str]
    """Stage to the name of its Triton model."""
    history_file: str
    """Empty for a click model."""
    settings: Any
    """A recommender's `Settings`, or a click model's `ScoreSettings`."""
    checksums: dict[str, str]
    """SHA-256 of each immutable file, by its path in the repository."""
    kind: str
    withdrawn: int = 0
    """How many of its items cannot be recommended. Version 2 has none."""
    log_read: float | None = None
    """When its run read the log, in epoch seconds. Before version 4, the export stands for that."""
    ranker: ScoreSettings | None = None
    """The click model that orders a recommender's candidates."""
    users_file: str = ""
    """A click model's user rows, if it has any."""

    @property
    def scoring(self) -> ScoreSettings | None:
        return self.settings if self.kind == CLICK else self.ranker

    @property
    def inputs(self) -> dict[str, list[str]]:
        """Of each stage's tensor model, in order."""
        return self.settings.inputs | (self.ranker.inputs if self.ranker else {})

    @property
    def personal_files(self) -> list[str]:
        """They have no checksum, since erasures rewrite them."""
        return [name for name in (self.history_file, self.users_file) if name]

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST_FILE
        content = read_versioned_json(path, FORMAT_VERSION, OLDEST_FORMAT_VERSION)
        del content["format_version"]
        try:
            if content["kind"] == CLICK:
                return cls(**{**content, "settings": ScoreSettings(**content["settings"])})
            if content.get("ranker"):
                content["ranker"] = ScoreSettings(**content["ranker"])
            return cls(**{**content, "settings": Settings.from_json(content["settings"])})
        except (KeyError, TypeError) as error:
            raise StorageError(f"{path} is damaged: {error}") from error

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


class Release:
    """One release, opened for serving: a recommender's `pipeline`, a click model's `scorer`."""

    def __init__(self, repository: Path, entry_model: str, number: int, *, check: bool = True):
        """Skip the `check` of its files only if another process has just made it."""
        folder = repository / entry_model / str(number)
        self.repository = repository
        self.name = str(number)
        with self._blaming():
            self.manifest = Manifest.read(folder)
            self.kind = self.manifest.kind
            if check:
                verify(repository, self.manifest.checksums)
            if scoring := self.manifest.scoring:
                users = repository / self.manifest.users_file if self.manifest.users_file else None
                self.scorer = Scorer.open(folder, scoring, users)
            if self.kind != CLICK:
                self.pipeline = Pipeline(self.manifest.settings, Catalogue.open(folder))
                if scoring:
                    self.pipeline = ClickPipeline(self.pipeline, self.scorer, scoring.objective)
                self.titles = Titles(folder, self.pipeline.catalogue)

    @classmethod
    def live(cls, repository: Path) -> Release:
        live = read_live(repository)
        if live is None:
            raise StorageError(
                f"{repository} has no live release. Publish one with "
                f"`rankline export RUN --repository {repository}`."
            )
        return cls(repository, live.entry_model, live.number)

    def warm_up(self) -> Steps[None]:
        """A made-up request that calls every tensor model."""
        if self.kind != CLICK:
            yield from self.pipeline.models_alone().recommend(
                [Query(History(np.zeros(2, np.int32)))]
            )
        if self.manifest.scoring:
            yield from self.scorer.score([self.scorer.encode_rows([{}])])

    @property
    def items(self) -> Catalogue | ItemTable:
        """What item changes apply to."""
        return self.scorer.sides.items if self.kind == CLICK else self.pipeline.catalogue

    def follow_offer(self, own_availability: bool = False) -> Offer:
        """From now on, recommend only what the repository offers."""
        number, catalogue = self.manifest.number, self.pipeline.catalogue
        return Offer(self.repository, number, catalogue, own_availability)

    def open_snapshot(self) -> Snapshot:
        event_types = self.manifest.settings.event_types
        with self._blaming():
            return Snapshot.open(self.repository / self.manifest.history_file, event_types)

    def open_personal_files(self) -> None:
        """Raises StorageError if one is damaged."""
        if self.kind != CLICK:
            self.open_snapshot()
        if self.manifest.scoring:
            with self._blaming():
                self.scorer.sides.users.refresh()

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            raise StorageError(
                f"Release {self.name} cannot be used. {error} Export the run again, or choose "
                "another release with `rankline releases`."
            ) from error

    def model_file(self, stage: str) -> Path:
        model = self.repository / self.manifest.tensor_models[stage]
        path = model / "1" / MODEL_FILES[self.manifest.model_format]
        # A folder holds the graph together with its external weights.
        return path / path.name if path.is_dir() else path
