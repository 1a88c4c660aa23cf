"""A finished click run: its features, dense model and tables."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

from rankline_contract.base.arrays import map_arrays
from rankline_contract.base.files import verify
from rankline_contract.clicks.rows import RowSchema, Vocabulary
from rankline_contract.clicks.scoring import VOCABULARY_FILE
from rankline_contract.errors import ConfigError
from rankline_contract.manifest.release import CLICK

from ..fit.checkpoint import read_tensors
from ..runs.record import read_record
from .config import ClickRecipe
from .models.dlrm import ClickDlrm

MODEL_FILE = "score.safetensors"
TABLES_FOLDER = "tables"


class ClickRun:
    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder, self.record = folder, record
        self.id: str = record["id"]
        self.recipe = ClickRecipe.model_validate(record["recipe"])
        self.schema = RowSchema.from_json(record["settings"]["schema"])
        self.arguments: dict[str, Any] = record["models"]["score"]
        self.tables = folder / TABLES_FOLDER

    @classmethod
    def open(cls, folder: Path) -> ClickRun:
        record = read_record(folder)
        if record["kind"] != CLICK:
            raise ConfigError(f"{folder} is the run of a recommender, not of a click model.")
        verify(folder, record["checksums"])
        return cls(folder, record)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(map_arrays(self.folder / VOCABULARY_FILE))

    def load_model(self, model: ClickDlrm | None = None) -> ClickDlrm:
        model = model or ClickDlrm(**self.arguments)
        model.load_state_dict(read_tensors(self.folder / MODEL_FILE)[0])
        return model.eval()
