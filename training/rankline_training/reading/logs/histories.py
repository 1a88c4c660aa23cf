"""Turn rows that each list several items into one row for each item."""

from __future__ import annotations

import polars as pl

from rankline_contract.errors import DataError

from ..columns.values import list_delimiters, split
from ..formats.delimited import spelled
from ..report import ReadReport, listed, quoted
from .filters import CellsOf

_PER_EVENT = ("time", "event", "rating", "quantity")


def unroll(
    frame: pl.DataFrame, cells: CellsOf, delimiter: str | None, report: ReadReport
) -> pl.DataFrame:
    """Replace `history` with `item`. Other columns hold one value, or one for each item."""
    history = cells(frame, "history")
    items = history.values
    delimiter = spelled(delimiter) if delimiter else None
    if items.dtype == pl.String:
        if delimiter is None:
            delimiter, *others = list_delimiters(items)
            if others:
                raise DataError(
                    f"The ids in column {quoted(history.name)} could be separated by any of "
                    f"{listed([delimiter, *others])}. Choose with --history-delimiter."
                )
        report.note(f"Column {quoted(history.name)} was split into items at {quoted(delimiter)}.")
        items = split(items, delimiter)
    frame = frame.drop("history").with_columns(item=items)
    frame = report.drop(frame, items.list.len().fill_null(0) == 0, "empty history")
    together = ["item"]
    for role in (role for role in _PER_EVENT if role in frame.columns):
        column = cells(frame, role)
        values = column.values
        if values.dtype == pl.String:
            # Spaces and commas also occur inside one date, which then stands for the whole row.
            is_date = role == "time" and delimiter in (" ", ",")
            if not delimiter or (is_date and values.str.contains(r"^[^\[]*[A-Za-z:]").any()):
                continue
            values = split(values, delimiter)
            if (values.list.len() <= 1).all():
                frame = frame.with_columns(values.list.first().alias(role))
                continue
        column.refuse(
            values.list.len().fill_null(0) != frame["item"].list.len(),
            "which does not have one value for each item of the history. Correct the row.",
        )
        frame = frame.with_columns(values.alias(role))
        together.append(role)
    return frame.explode(together)
