"""Raw rows to click probabilities: the one implementation for export's checks and for serving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..base.arrays import Arrays, map_arrays
from ..base.tensor_calls import SCORE, Steps
from ..errors import RequestError, ScoreError
from ..served_tables import ServedTables
from .rows import RowSchema, Vocabulary

# Rows in one request, and so the `max_batch_size` of a click release's models.
MAX_ROWS = 8_192
VOCABULARY_FILE = "vocabulary.safetensors"
TABLES_FOLDER = "tables"
STATIC_INPUTS, DYNAMIC_INPUTS = ["numbers", "rows"], ["numbers", "first_order", "vectors"]


@dataclass(frozen=True)
class ScoreSettings:
    schema: dict[str, Any]
    inputs: dict[str, list[str]]
    run: str
    """The id of the run that was exported."""
    table_releases: list[int]
    """The releases whose dynamic tables this one reads: a base, then its deltas up to this one."""

    def table_folders(self, entry_model: Path) -> list[Path]:
        return [entry_model / str(number) / TABLES_FOLDER for number in self.table_releases]


@dataclass(slots=True)
class Encoded:
    numbers: np.ndarray
    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)


def widened(array: np.ndarray) -> np.ndarray:
    """Triton and ONNX refuse an empty axis, so a kind of feature that a model lacks is one zero."""
    return array if array.shape[1] else np.zeros((len(array), 1), array.dtype)


class Scorer:
    def __init__(self, schema: RowSchema, tables: Vocabulary | ServedTables) -> None:
        self.schema, self.tables = schema, tables

    @classmethod
    def open(cls, folder: Path, settings: ScoreSettings) -> Scorer:
        schema = RowSchema.from_json(settings.schema)
        if settings.table_releases:
            return cls(schema, ServedTables(settings.table_folders(folder.parent)))
        return cls(schema, Vocabulary(map_arrays(folder / VOCABULARY_FILE)))

    def encode_rows(self, rows: list[dict[str, Any]]) -> Encoded:
        if len(rows) > MAX_ROWS:
            raise RequestError(f"A request may hold at most {MAX_ROWS:,} rows, not {len(rows):,}.")
        return Encoded(*self.schema.encode_rows(rows))

    def encode_tensors(self, inputs: Arrays) -> Encoded:
        """The `rows` of the Triton model `score`: in the schema's order, or that of `columns`."""
        cells = inputs["rows"]
        if "columns" in inputs:
            names = inputs["columns"]
            if names.shape != cells.shape or (names != names[0]).any():
                raise RequestError("columns must have the shape of rows, and one order throughout.")
            given = [name.decode(errors="replace") for name in names[0].tolist()]
            if len(set(given)) < len(given):
                raise RequestError("columns names a column twice.")
            # Refuses a name that the model does not know.
            self.schema.encode_rows([dict.fromkeys(given)])
            places = {name: place for place, name in enumerate(given)}
            missing = np.full((len(cells), 1), b"", object)
            cells = np.hstack((cells, missing))[:, [places.get(n, -1) for n in self.schema.columns]]
        return Encoded(*self.schema.encode_text(cells))

    def score(self, requests: Sequence[Encoded]) -> Steps[list[np.ndarray]]:
        """Each request's probabilities. All of them share the tensor calls."""
        numbers = _joined([request.numbers for request in requests])
        keys = _joined([request.keys for request in requests])
        parts = []
        for start in range(0, len(numbers), MAX_ROWS):
            rows = slice(start, start + MAX_ROWS)
            parts.append((yield SCORE, self.inputs(numbers[rows], keys[rows]))["scores"][:, 0])
        scores, answers, start = _joined(parts or [np.empty(0, np.float32)]), [], 0
        if not np.isfinite(scores).all():
            row = int(np.isfinite(scores).argmin())
            raise ScoreError(f"The model has no finite score for row {row}.")
        for request in requests:
            answers.append(scores[start : start + len(request)])
            start += len(request)
        return answers

    def inputs(self, numbers: np.ndarray, keys: np.ndarray) -> Arrays:
        if isinstance(self.tables, Vocabulary):
            return {"numbers": widened(numbers), "rows": widened(self.tables.rows(keys))}
        first_order, vectors = self.tables.pooled(keys, self.schema.slot_features)
        return {"numbers": widened(numbers), "first_order": first_order, "vectors": vectors}


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
