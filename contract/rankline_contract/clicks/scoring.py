"""Raw rows to predictions: the one implementation for export's checks and for serving."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..base.arrays import Arrays, map_arrays
from ..base.tensor_calls import SCORE, Steps
from ..errors import ScoreError
from ..keys import Keys, mix
from ..served_tables import ServedTables
from .items import ItemTable
from .raw_tensors import read_columns, read_context, read_rows
from .rows import Encoded, RowSchema, Vocabulary, check_count
from .sides import Sides
from .subsets import Subset
from .users import UserRows

# More would not stay in the CPU's cache between a model's layers.
_ROWS_A_CALL = 1_024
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
    objective: dict[str, Any] = field(default_factory=dict)
    """A second stage's, for a request that gives none."""

    def table_folders(self, entry_model: Path) -> list[Path]:
        return [entry_model / str(number) / TABLES_FOLDER for number in self.table_releases]


def widened(array: np.ndarray) -> np.ndarray:
    """Triton and ONNX refuse an empty axis, so a kind of feature that a model lacks is one zero."""
    return array if array.shape[1] else np.zeros((len(array), 1), array.dtype)


def dynamic_slots(schema: RowSchema) -> list[int]:
    """A dynamic row has one first-order weight, so each further label has the features again."""
    count, labels = len(schema.categorical), range(len(schema.labels))
    return [label * count + feature for label in labels for feature in schema.slot_features]


def dynamic_keys(schema: RowSchema, keys: Keys) -> Keys:
    """For those slots."""
    others = [mix(keys ^ np.uint64(label)) * (keys != 0) for label in range(1, len(schema.labels))]
    return np.hstack([keys, *others]) if others else keys


def own_vectors(schema: RowSchema, vectors: Any) -> Any:
    """Those further rows have a vector of width 1, which no model reads."""
    spare = len(schema.categorical) * (len(schema.labels) - 1)
    return vectors[:, :-spare] if spare else vectors


class Scorer:
    """Rows are encoded by `readable`, and predictions are [rows, labels]."""

    def __init__(self, schema: RowSchema, tables: Vocabulary | ServedTables, sides: Sides) -> None:
        self.schema, self.tables, self.sides, self.readable = schema, tables, sides, schema.with_ids
        self._features = Subset(self.readable, schema)
        self._all = Subset(self.readable, self.readable)
        self._position = Subset(self.readable, schema.only([schema.position or ""]))
        self._first = self._position.of(self.readable.encode_rows([self.fixed]))

    @classmethod
    def open(cls, folder: Path, settings: ScoreSettings, users: Path | None) -> Scorer:
        schema = RowSchema.from_json(settings.schema)
        sides = Sides(schema, UserRows(users), ItemTable.open(folder, schema.item))
        if settings.table_releases:
            return cls(schema, ServedTables(settings.table_folders(folder.parent)), sides)
        return cls(schema, Vocabulary(map_arrays(folder / VOCABULARY_FILE)), sides)

    @property
    def fixed(self) -> dict[str, Any]:
        """Every item is scored as if it were shown first."""
        return {self.schema.position: self.schema.first_position} if self.schema.position else {}

    def encode_rows(
        self,
        rows: Sequence[Mapping[str, Any]] | Mapping[str, Any],
        context: Mapping[str, Any] | None = None,
        user_id: Any = None,
    ) -> Encoded:
        """A request's rows, or its columns."""
        count = max(map(len, rows.values()), default=0) if isinstance(rows, Mapping) else len(rows)
        check_count(count)
        if isinstance(rows, Mapping):
            return self.in_context(self.readable.encode_columns(rows), context, user_id)
        return self.in_context(self.readable.encode_rows(rows), context, user_id)

    def in_context(
        self, rows: Encoded, context: Mapping[str, Any] | None, user_id: Any = None
    ) -> Encoded:
        if user_id is not None and self.schema.user:
            context = {self.schema.user: user_id, **(context or {})}
        if context:
            self._all.fill(rows, self.readable.encode_context(context))
        return rows

    def encode_tensors(self, inputs: Arrays) -> Encoded:
        """The inputs of the Triton model `score`."""
        if "numbers" in inputs or "texts" in inputs:
            return self.encode_rows(read_columns(inputs, self.readable), read_context(inputs))
        cells = read_rows(inputs, self.readable)
        return self.in_context(self.readable.encode_text(cells), read_context(inputs))

    def score(self, requests: Sequence[Encoded]) -> Steps[list[np.ndarray]]:
        """Each request's predictions. All of them share the tensor calls."""
        scores = yield from self.predict(self.joined(stacked(requests)))
        return apart(scores, [len(request.keys) for request in requests])

    def joined(self, rows: Encoded) -> Encoded:
        if self.schema.position:
            self._position.fill(rows, self._first)
        self.sides.join(rows)
        return rows

    def predict(self, rows: Encoded) -> Steps[np.ndarray]:
        """For rows that are complete."""
        parts = [np.empty((0, len(self.schema.labels)), np.float32)]
        for start in range(0, len(rows.keys), _ROWS_A_CALL):
            some = Encoded(*(array[start : start + _ROWS_A_CALL] for array in rows))
            parts.append((yield SCORE, self.inputs(some))["scores"])
        scores = np.concatenate(parts)
        if not np.isfinite(scores).all():
            row = int(np.isfinite(scores).all(1).argmin())
            raise ScoreError(f"The model has no finite score for row {row}.")
        return scores

    def inputs(self, rows: Encoded) -> Arrays:
        schema, (raw, keys) = self.schema, self._features.of(rows)
        numbers = widened(np.ascontiguousarray(schema.scale(raw)))
        keys = np.ascontiguousarray(keys)
        if isinstance(self.tables, Vocabulary):
            return {"numbers": numbers, "rows": widened(self.tables.rows(keys))}
        weights, vectors = self.tables.pooled(dynamic_keys(schema, keys), dynamic_slots(schema))
        vectors = np.ascontiguousarray(own_vectors(schema, vectors))
        return {"numbers": numbers, "first_order": weights, "vectors": vectors}


def stacked(parts: Sequence[Encoded]) -> Encoded:
    """A copy, which may be filled in."""
    return Encoded(*map(np.concatenate, zip(*parts, strict=True)))


def apart(values: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(lengths[:-1])) if len(lengths) > 1 else [values]
