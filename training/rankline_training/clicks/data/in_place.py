"""The features and the three parts of a split binary folder, which needs no copy."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rankline_contract.clicks.rows import Label, Numeric, RowSchema
from rankline_contract.errors import ConfigError, DataError, StorageError
from rankline_training.reading import Columns
from rankline_training.reading.report import listed, quoted

from .data import PARTS, SAMPLE_ROWS, require_both_classes
from .encoding import json_number
from .inference import choices
from .options import Features, Holdout
from .split_binary import BinaryLayout, BinaryRows, Files, read_layout

_LARGEST_HALF = float(np.finfo(np.float16).max)


def binary_schema(layout: BinaryLayout, columns: Columns, features: Features) -> RowSchema:
    if columns not in (Columns(), Columns(label=layout.label)):
        raise ConfigError(
            f"{layout.folder} is split binary data, which describes its own columns. "
            "Leave out the column, filter and format options."
        )
    chosen = choices(layout.names, features, str(layout.folder))
    for name, kind in chosen.items():
        if kind not in ("ignore", "numeric" if name in layout.numeric else "categorical"):
            raise ConfigError(
                f"Split binary data fixes its features' types. Take {quoted(name)} out of "
                f"features.{kind}."
            )
    ignored = tuple(name for name in layout.names if chosen.get(name) == "ignore")
    if len(ignored) == len(layout.names):
        raise DataError(f"{layout.folder} has no usable feature. Check features.ignore.")
    return RowSchema(
        tuple(
            Numeric(name, low=-_LARGEST_HALF, high=_LARGEST_HALF)
            for name in layout.numeric
            if name not in ignored
        ),
        tuple(name for name in layout.cardinalities if name not in ignored),
        transform="none",
        labels=(Label(layout.label),),
        ignored=ignored,
    )


def require_same_features(layout: BinaryLayout, own: RowSchema, model: RowSchema) -> None:
    if (own.numeric, own.single, ()) != (model.numeric, model.single, model.multi):
        raise DataError(
            f"The model has the features {listed(model.columns)}, and {layout.folder} has "
            f"{listed(own.columns)}. Give data with the same features."
        )
    if model.transform != "none":
        raise DataError(
            f"The numbers of {layout.folder} are already transformed, and the model takes raw "
            "ones. Give the rows in the form that it was trained on."
        )


def prepare_in_place(
    description: Path,
    columns: Columns,
    features: Features,
    holdout: Holdout,
    known: RowSchema | None,
) -> dict[str, Any]:
    """The description of the parts, as JSON."""
    layout = read_layout(description)
    schema = binary_schema(layout, columns, features)
    if known is not None:
        require_same_features(layout, schema, known)
        schema = known
    files = {part: Files(layout, part) for part in layout.parts}
    ranges = {part: (part, 0, found.rows) for part, found in files.items()}
    notes, end = [], files["train"].rows
    for part in ("test", "validation"):
        if part not in files:
            if holdout.method == "random":
                raise ConfigError(
                    f"{layout.folder} has no {part} part, and split binary data is read in place, "
                    "so only its last rows can be held out. Set holdout.method=last."
                )
            count = round(getattr(holdout, part) * files["train"].rows)
            ranges[part], end = ("train", end - count, end), end - count
            notes.append(f"There is no {part} part, so {count:,} late training rows serve as one.")
    ranges["train"] = ("train", 0, end)
    counts = {}
    for part in PARTS:
        source, start, stop = ranges[part]
        counts[part] = [stop - start, files[source].count_positives(start, stop)]
        fix = "Give it more rows, or shuffle them."
        require_both_classes(str(layout.folder), part, stop - start, counts[part][1], fix)
    if known is None:
        rate = counts["train"][1] / counts["train"][0]
        schema = replace(schema, labels=(Label(layout.label, mean=rate),))
    _, numbers, codes = BinaryRows(files["train"], schema, 0, end).raw(0, SAMPLE_ROWS)
    held = numbers.clip(-_LARGEST_HALF, _LARGEST_HALF).tolist()
    digests = {part: found.digest() for part, found in files.items()}
    identity = json.dumps([digests, ranges, schema.columns], sort_keys=True)
    return {
        "schema": schema.to_json(),
        "parts": counts,
        "binary": {
            "description": str(description.absolute()),
            "ranges": ranges,
            "digests": digests,
        },
        "columns": {"label": layout.label},
        "fingerprint": hashlib.sha256(identity.encode()).hexdigest(),
        "sample": [
            dict(zip(schema.columns, [*map(json_number, left), *right], strict=True))
            for left, right in zip(held, codes.tolist(), strict=True)
        ],
        "notes": notes,
        "skipped": {},
    }


def open_in_place(record: dict[str, Any], schema: RowSchema) -> list[BinaryRows]:
    binary = record["binary"]
    layout = read_layout(Path(binary["description"]))
    files = {part: Files(layout, part) for part in layout.parts}
    if {part: found.digest() for part, found in files.items()} != binary["digests"]:
        raise StorageError(f"{layout.folder} has changed since it was opened. Train again.")
    parts = []
    for part in PARTS:
        source, start, stop = binary["ranges"][part]
        parts.append(BinaryRows(files[source], schema, start, stop))
    return parts
