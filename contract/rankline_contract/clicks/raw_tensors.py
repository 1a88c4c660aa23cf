"""The inputs of the Triton model `score`: rows of text, or typed columns."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ..base.arrays import Arrays
from ..base.cells import shown
from ..errors import RequestError
from .rows import RowSchema, check_count


def read_rows(inputs: Arrays, schema: RowSchema) -> np.ndarray:
    """The cells of `rows` in the schema's order, which they have already without `columns`."""
    if (cells := inputs.get("rows")) is None:
        raise RequestError("Give rows, or columns with their numbers and texts.")
    if (names := inputs.get("columns")) is None:
        return cells
    if names.shape != cells.shape or (names != names[0]).any():
        raise RequestError("columns must have the shape of rows, and one order throughout.")
    given = _names(names)
    schema.check(given, "columns")
    places = {name: place for place, name in enumerate(given)}
    missing = np.full((len(cells), 1), b"", object)
    return np.hstack((cells, missing))[:, [places.get(name, -1) for name in schema.columns]]


def read_columns(inputs: Arrays, schema: RowSchema) -> dict[str, np.ndarray]:
    """`numbers` [1, columns, rows] and `texts` [1, columns, rows, bytes], named in that order."""
    if "rows" in inputs or "columns" not in inputs or len(inputs["columns"]) != 1:
        raise RequestError("numbers and texts need columns, no rows, and a first axis of 1.")
    names, values = _names(inputs["columns"]), []
    schema.check(names, "columns")
    given = [inputs[name][0] for name in ("numbers", "texts") if name in inputs]
    # By the shapes alone, since a tensor with an empty axis may claim any size for the others.
    if (count := sum(map(len, given))) != len(names):
        raise RequestError(f"columns has {len(names):,} names, for {count:,} columns of values.")
    for tensor in filter(len, given):
        check_count(tensor.shape[1])
        if not tensor.shape[1]:
            raise RequestError("numbers and texts need at least one row.")
        if tensor.ndim == 3:
            # A closing zero keeps each value's bytes apart from the next one's.
            tensor = np.pad(tensor, ((0, 0), (0, 0), (0, 1)))
            tensor = tensor.view(f"S{tensor.shape[2]}")[:, :, 0]
        values += list(tensor)
    columns = dict(zip(names, values, strict=True))
    for name, column in columns.items():
        try:
            if column.dtype.kind == "S":
                column.tobytes().decode()
        except UnicodeDecodeError as error:
            row = error.start // column.itemsize
            raise RequestError(f"Row {row}: column {shown(name)} is not UTF-8.") from None
    return columns


def read_context(inputs: Arrays) -> dict[str, Any] | None:
    if "context" not in inputs:
        return None
    if (inputs["context"] != inputs["context"][0]).any():
        raise RequestError("context must be the same in every row.")
    try:
        context = json.loads(inputs["context"][0, 0] or b"{}")
    except (ValueError, RecursionError) as error:
        raise RequestError(f"context is not JSON: {error}") from None
    if not isinstance(context, dict):
        raise RequestError("context must be a JSON object of columns and their values.")
    return context


def _names(columns: np.ndarray) -> list[str]:
    names = [name.decode(errors="replace") for name in columns[0].tolist()]
    if len(set(names)) < len(names):
        raise RequestError("columns names a column twice.")
    return names
