"""Writes what was shown and what followed as labelled rows, which need not fit in memory."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from rankline_contract.base.files import make_private_folder
from rankline_contract.clicks.items import PREFIX
from rankline_contract.clicks.second_stage import HISTORY_FEATURES, PLACEMENT
from rankline_contract.errors import DataError
from rankline_server.experiments.outcomes import VALUE_LABEL, Outcomes, Shown
from rankline_training.reading.formats.impressions import LEADING, POSITION
from rankline_training.reading.formats.typed import streamed
from rankline_training.reading.formats.writing import write_table

_ROWS_AT_ONCE = 50_000
_FIXED: dict[str, Any] = dict.fromkeys(LEADING, pl.String) | {"time": pl.Int64, POSITION: pl.Int32}
_FIXED |= {PLACEMENT: pl.String} | dict.fromkeys(HISTORY_FEATURES, pl.Float32)
# Until all names are known, each column says where it is from. No name can hold a NUL.
_LABEL, _CONTEXT, _ATTRIBUTE = "\0label ", "\0context ", "\0item "


def write_rows(outcomes: Outcomes, path: Path, scratch: Path) -> tuple[int, list[str]]:
    """Returns the number of rows, and the names of the labels' columns."""
    try:
        make_private_folder(scratch)
        parts, count = [], 0
        for number, frame in enumerate(_frames(outcomes.rows())):
            frame.write_ipc(part := scratch / f"{number}.arrow", compression="lz4")
            parts.append(pl.scan_ipc(part, glob=False))
            count += frame.height
        rows = pl.concat(parts or [pl.LazyFrame(schema=_FIXED)], how="diagonal_relaxed")
        names = _names(outcomes.labels(), rows.collect_schema().names())
        labels = {own: names.pop(own) for own in [*names] if own.startswith(_LABEL)}
        rows = rows.sort("time", maintain_order=True).select(
            *LEADING,
            *(_label(own, bool(outcomes.counts)).alias(name) for own, name in labels.items()),
            *(POSITION, PLACEMENT, *HISTORY_FEATURES),
            *(pl.col(own).alias(name) for own, name in names.items()),
        )
        time = pl.col("time").cast(pl.Datetime("ms", "UTC"))
        if path.suffix.lower() == ".csv":
            time = time.dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ")
        write_table(streamed(rows.with_columns(time)), path)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return count, list(labels.values())


def _frames(rows: Iterator[Shown]) -> Iterator[pl.DataFrame]:
    while page := list(map(_cells, islice(rows, _ROWS_AT_ONCE))):
        names = dict.fromkeys(name for row in page for name in row) | _FIXED
        yield pl.DataFrame([_column(name, [row.get(name) for row in page]) for name in names])


def _cells(row: Shown) -> dict[str, Any]:
    shown = row.list
    session = None if row.user_id else shown.session
    leading = shown.request_id, round(shown.time * 1000), row.user_id, session, shown.route
    cells: dict[str, Any] = dict(zip(LEADING, (*leading, shown.release, row.item_id), strict=True))
    cells |= {POSITION: row.position, PLACEMENT: shown.placement} | row.history
    context = shown.record.get("context", {})
    for prefix, own in ((_LABEL, row.labels), (_CONTEXT, context), (_ATTRIBUTE, row.attributes)):
        cells |= {prefix + name: value for name, value in own.items()}
    return cells


def _column(name: str, values: list[Any]) -> pl.Series:
    """Numbers stay numbers, unless the column has other values too."""
    kinds = set(map(type, values)) - {type(None)}
    if name in _FIXED:
        return pl.Series(name, values, _FIXED[name], strict=False)
    if kinds <= {int, bool} and all(abs(value or 0) < 2**63 for value in values):
        return pl.Series(name, values, pl.Int64, strict=False)
    if float in kinds and kinds <= {int, float}:
        return pl.Series(name, values, pl.Float64, strict=False)
    texts = [v if isinstance(v, str | None) else json.dumps(v, ensure_ascii=False) for v in values]
    return pl.Series(name, texts, pl.String)


def _names(labels: list[str], columns: list[str]) -> dict[str, str]:
    """A name that is taken gets a prefix. The context comes first, since requests spell it so."""
    taken, names = set(_FIXED), dict[str, str]()
    groups = (
        (_CONTEXT, "context.", columns),
        (_LABEL, "event.", [_LABEL + label for label in labels]),
        (_ATTRIBUTE, PREFIX, columns),
    )
    for origin, prefix, own in groups:
        for column in (column for column in own if column.startswith(origin)):
            name = column.removeprefix(origin)
            while name in taken:
                name = prefix + name
            taken.add(names.setdefault(column, name))
    return names


def _label(column: str, is_there: bool) -> pl.Expr:
    kind = pl.Float64 if column == _LABEL + VALUE_LABEL else pl.Int8
    return (pl.col(column).fill_null(0) if is_there else pl.lit(0)).cast(kind)
