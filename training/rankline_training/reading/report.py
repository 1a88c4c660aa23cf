"""What the reader has to tell the user: notes, dropped rows and the place of a fault."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rankline_contract.errors import DataError

# The column that says where each row came from. No header can hold a NUL, so none can clash.
PLACE = "\0place"
_ROWS_PER_PART = 1 << 40


def part_of_row() -> pl.Expr:
    """The number of the file that each row came from."""
    return pl.col(PLACE) // _ROWS_PER_PART


def quoted(text: object) -> str:
    """A user's text for a message: short, with control characters spelled out."""
    text = str(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(texts: Iterable[object], most: int = 40) -> str:
    texts = list(texts)
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, texts[:most])) + more


@dataclass
class ReadReport:
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    day_order: str | None = None
    """Such as "day-first", if the dates themselves settled that."""
    encodings: set[str] = field(default_factory=set)
    """Of the text files that have been read to their end."""
    _parts: list[str] = field(default_factory=list)

    def summary(
        self, kind: str, rows: int, columns: dict[str, str], details: dict[str, Any]
    ) -> dict[str, Any]:
        """The JSON of `rankline inspect`."""
        start = {"kind": kind, "encoding": ", ".join(sorted(self.encodings)) or None, "rows": rows}
        return {
            **start,
            "skipped": self.skipped,
            "columns": columns,
            **details,
            "notes": self.notes,
        }

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def drop(self, frame: pl.DataFrame, rows: pl.Series, reason: str) -> pl.DataFrame:
        """`frame` without the rows marked true, which are counted under `reason`."""
        if not (count := int(rows.sum())):
            return frame
        self.skipped[reason] = self.skipped.get(reason, 0) + count
        return frame.filter(~rows.fill_null(False))

    def open_part(self, name: str, unit: str) -> int:
        """The place of line or row 0 in a new part; add a line's number to get its place."""
        self._parts.append(f"{name}, {unit}")
        return (len(self._parts) - 1) * _ROWS_PER_PART

    def where(self, place: int) -> str:
        part, number = divmod(place, _ROWS_PER_PART)
        return f"{self._parts[part]} {number}"


@dataclass(frozen=True)
class Cells:
    """One column of text, able to say where a bad value stands."""

    name: str
    values: pl.Series
    places: pl.Series
    report: ReadReport

    def place(self, rows: pl.Series) -> str:
        """Of the first marked row. A run keeps its notes for good, so they quote no one's data."""
        return f"{self.report.where(self.places[rows.arg_true()[0]])}: column {quoted(self.name)}"

    def first(self, rows: pl.Series) -> str:
        value = self.values[rows.arg_true()[0]]
        content = "is empty" if value is None else f"holds {quoted(value)}"
        return f"{self.place(rows)} {content}"

    def refuse(self, rows: pl.Series, problem: str) -> None:
        """Raise if any row is marked true. `problem` continues the sentence."""
        if count := int(rows.sum()):
            others = f" (one of {count:,} such rows)" if count > 1 else ""
            raise DataError(f"{self.first(rows)}{others}, {problem}")
