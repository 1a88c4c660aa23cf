"""Read rows to be scored by a trained model, with or without their labels."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from rankline_contract.clicks.rows import Encoded, RowSchema
from rankline_contract.errors import DataError
from rankline_training.reading import Columns, Source
from rankline_training.reading.formats.grid import CRITEO, Hints, TextBatch
from rankline_training.reading.formats.table import batches
from rankline_training.reading.names import numbered
from rankline_training.reading.report import PLACE, ReadReport

from .encoding import FrameEncoder
from .in_place import binary_schema, require_same_features
from .inference import find_columns
from .options import Features
from .split_binary import BinaryRows, Files, find_description, read_layout

_BATCH_ROWS = 1 << 14

Scorable = tuple[pl.DataFrame, Encoded]


def scoring_batches(
    source: Source,
    schema: RowSchema,
    columns: Columns | None = None,
    report: ReadReport | None = None,
    shared: Collection[str] = (),
) -> Iterator[Scorable]:
    """The input rows as they were, and encoded. Other columns pass through.

    The rows need not have the `shared` columns. Of a split binary folder, these are the test rows.
    """
    columns = columns or Columns()
    if description := find_description(source):
        yield from _binary_batches(description, schema, columns)
        return
    numbers = [numbered(n) for n in range(len(schema.known))]
    # A few names are enough to find the header.
    others = {*numbers, *schema.user_columns, *schema.item_columns, schema.position, *shared}
    expected = [name for name in schema.with_ids.columns if name not in others][:8]
    hints, report = Hints(expected, by_number=not expected), report or ReadReport()
    encoder, types = None, None
    for batch in batches(source, columns, hints, report):
        if not batch.headed:
            batch = _named(batch, schema, CRITEO if expected else numbers)
        if encoder is None:
            found = find_columns(schema, batch.names, batch.origin, shared)
            encoder = FrameEncoder(schema.with_ids, report, found)
        given = batch.frame.drop(PLACE) if batch.original is None else batch.original
        types = types or given.schema
        given = _as_types(given, batch, types)
        for start in range(0, given.height, _BATCH_ROWS):
            yield given.slice(start, _BATCH_ROWS), encoder(batch.frame.slice(start, _BATCH_ROWS))[1]


def _named(batch: TextBatch, schema: RowSchema, trained_on: list[str]) -> TextBatch:
    """A batch with no header, under the names of the training file, which had none either."""
    if len(batch.names) == len(trained_on) - len(schema.labels):
        trained_on = [name for name in trained_on if name not in schema.label_names]
    if len(batch.names) != len(trained_on) or not set(schema.columns) <= set(trained_on):
        raise DataError(
            f"{batch.origin} has {len(batch.names)} columns and no header that names the model's "
            f"columns. Add one: {', '.join(schema.columns[:50])}."
        )
    frame = batch.frame.select(*batch.names, PLACE)
    frame.columns = [*trained_on, PLACE]
    return dataclasses.replace(batch, frame=frame)


def _as_types(given: pl.DataFrame, batch: TextBatch, types: pl.Schema) -> pl.DataFrame:
    """All batches go into one output table, so they take the first one's types."""
    if given.schema == types:
        return given
    try:
        return batch.frame.select(pl.col(name).cast(kind) for name, kind in types.items())
    except pl.exceptions.PolarsError as error:
        raise DataError(
            f"The columns of {batch.origin} have other types than those of the first part. "
            "Score the parts one by one."
        ) from error


def _binary_batches(description: Path, schema: RowSchema, columns: Columns) -> Iterator[Scorable]:
    layout = read_layout(description)
    ignored = Features(ignore=tuple(name for name in layout.names if name not in schema.columns))
    if len(ignored.ignore) == len(layout.names):
        ignored = Features()
    require_same_features(layout, binary_schema(layout, columns, ignored), schema)
    files = Files(layout, "test" if "test" in layout.parts else "train")
    rows = BinaryRows(files, schema, 0, files.rows)
    for start in range(0, len(rows), _BATCH_ROWS):
        labels, numbers, codes = rows.raw(start, start + _BATCH_ROWS)
        given = [labels.astype(np.int8), *numbers.T, *codes.T]
        block = rows.read(start, start + _BATCH_ROWS)
        frame = pl.DataFrame(dict(zip((layout.label, *schema.columns), given, strict=True)))
        yield frame, Encoded(numbers, block.keys)
