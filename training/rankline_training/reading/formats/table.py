"""Load any source as batches of text columns."""

from __future__ import annotations

import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from rankline_contract.errors import DataError

from ..names import matching
from ..options import Columns
from ..report import PLACE, ReadReport, listed
from . import delimited, dumps, records, sources, text, typed
from .grid import Hints, TextBatch, to_batches

# A path, or a Polars or pandas DataFrame. pandas is optional, so its type cannot be named.
Source: TypeAlias = str | Path | pl.DataFrame | Any


def batches(
    source: Source, options: Columns, hints: Hints, report: ReadReport
) -> Iterator[TextBatch]:
    """At least one batch. All have rows, and the same columns in the same order."""
    first, origins = None, {}
    problem = "is empty: it has no rows of data. Check the export."
    for batch in _any_batches(source, options, hints, report):
        if batch.exact:
            problem = dumps.NO_EVENTS
        if batch.frame.height:
            first = first or batch
            origins[batch.origin] = True
            yield _aligned(batch, first)
    if len(origins) > 1:
        report.note(f"{len(origins):,} parts were read, starting with {next(iter(origins))}.")
    if first is None:
        name = source if isinstance(source, str | PathLike) else "The DataFrame"
        raise DataError(f"{name} {problem}")


def join(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Stack batches. A JSON field can be a list in one and a single value in the next."""
    frames = list(frames)
    lists = {name for frame in frames for name, kind in frame.schema.items() if kind == pl.List}
    return pl.concat(
        (
            frame.with_columns(
                pl.concat_list(name) for name in lists if frame.schema.get(name) == pl.String
            )
            for frame in frames
        ),
        how="diagonal",
    )


def _any_batches(
    source: Source, options: Columns, hints: Hints, report: ReadReport
) -> Iterator[TextBatch]:
    if not isinstance(source, str | PathLike):
        yield from _typed("The DataFrame", typed.slices(_data_frame(source)), hints, report)
        return
    found = (
        p for part in sources.parts(source) for p in _part_batches(part, options, hints, report)
    )
    for is_json, run in itertools.groupby(found, key=lambda pair: pair[1]):
        group = (batch for batch, _ in run)
        if is_json:
            # JSON leaves out empty fields, so its columns are known only at the end.
            head = next(group)
            yield TextBatch(head.origin, join([head.frame, *(batch.frame for batch in group)]))
        else:
            yield from group


def _typed(
    name: str, frames: Iterator[pl.DataFrame], hints: Hints, report: ReadReport
) -> Iterator[TextBatch]:
    first = next(frames)
    frames = itertools.chain([first], frames)
    if hints.log and dumps.has_form(first):
        return dumps.from_typed(name, frames, report)
    return typed.as_text(name, (frame for frame in frames if frame.height), report)


def _data_frame(source: Any) -> pl.DataFrame:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy().collect()
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return typed.from_pandas(source)
    raise DataError(
        f"Cannot read a {type(source).__name__}. Give a path, or a Polars or pandas DataFrame."
    )


def _part_batches(
    part: sources.Part, options: Columns, hints: Hints, report: ReadReport
) -> Iterator[tuple[TextBatch, bool]]:
    """Each batch of a part, and whether it came from JSON."""
    with sources.explained(part.name):
        found, is_json = _open_part(part, options, hints, report)
        for batch in found:
            extra = {k: pl.lit(v) for k, v in part.partition.items() if k not in batch.names}
            frame = batch.frame.with_columns(**extra)
            original = None if batch.original is None else batch.original.with_columns(**extra)
            yield dataclasses.replace(batch, frame=frame, original=original), is_json


def _open_part(
    part: sources.Part, options: Columns, hints: Hints, report: ReadReport
) -> tuple[Iterator[TextBatch], bool]:
    if part.kind == "parquet":
        return _typed(part.name, typed.read_parquet(part), hints, report), False
    if part.kind == "workbook":
        rows = typed.read_sheet(part, options.sheet, hints.expected, report)
        return to_batches(part.name, iter([rows]), hints, report), False
    if hints.log and dumps.has_header(part):
        content = part.stream.read()
        if (batch := dumps.from_csv(part.name, content, report)) is not None:
            return iter([batch]), False
        part = dataclasses.replace(part, stream=io.BufferedReader(io.BytesIO(content)))
    blocks = text.blocks(part, options.encoding, report)
    first = next(blocks, "\n")
    if records.is_json(first):
        frames = records.read_json(part.name, first, blocks, report)
        return (TextBatch(part.name, frame) for frame in frames), True
    delimiter = delimited.spelled(
        options.delimiter or delimited.find_delimiter(part.name, first, hints.expected, hints.log)
    )
    frames = delimited.split_rows(part.name, itertools.chain([first], blocks), delimiter)
    return to_batches(part.name, frames, hints, report, delimiter), False


def _aligned(batch: TextBatch, first: TextBatch) -> TextBatch:
    if batch.exact != first.exact:
        batch = dumps.like(batch, first)
    if batch.frame.columns == first.frame.columns:
        return batch
    own = [found[0] for name in first.names if (found := matching(batch.names, name))]
    if len(own) != len(first.names) or sorted(own) != sorted(batch.names):
        raise DataError(
            f"The parts differ: {first.origin} has the columns {listed(first.names)}, and "
            f"{batch.origin} has {listed(batch.names)}. Name one file, or a glob of like parts."
        )
    columns = {name: batch.frame[old] for name, old in zip(first.names, own, strict=True)}
    return dataclasses.replace(batch, frame=pl.DataFrame({**columns, PLACE: batch.frame[PLACE]}))
