"""What the reader has to tell the user: notes, dropped rows and the place of a fault."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import polars as pl

from rankline_contract.errors import DataError

# The column that says where each row came from. No header can hold a NUL, so none can clash.
PLACE = "\0place"
# A noncharacter that marks a cell as unreadable, which matters only if its column is used.
DAMAGED = "\ufdd0"
_ROWS_PER_PART = 1 << 40
_EXAMPLES = 5
_ENOUGH_TO_JUDGE = 100_000


def part_of_row() -> pl.Expr:
    """The number of the file that each row came from."""
    return pl.col(PLACE) // _ROWS_PER_PART


def quoted(text: object, most: int = 60) -> str:
    """A user's text for a message: short, with control characters spelled out."""
    text = str(text).replace(DAMAGED, "\ufffd")
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def listed(texts: Iterable[object], most: int = 40) -> str:
    texts = list(texts)
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, texts[:most])) + more


def skipped_notes(skipped: Mapping[str, int]) -> list[str]:
    return [f"Skipped {count:,} rows: {reason}." for reason, count in skipped.items()]


@dataclass
class ReadReport:
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    day_order: str | None = None
    """Such as "day-first", if the dates themselves settled that."""
    encodings: set[str] = field(default_factory=set)
    """Of the text files that have been read to their end."""
    export: str | None = None
    """The name of the known export that the columns show."""
    bad_share: float = 0
    """Of the `rows`, at most this share may be bad."""
    rows: int = 0
    bad_rows: list[str] = field(default_factory=list)
    """What is wrong with the first few. They quote the data, so a run does not keep them."""
    damage: str | None = None
    """What a cell that is marked as damaged has met, if any is."""
    unended: str | None = None
    """A last line with no line break. If it is bad, the file was probably cut short."""
    _bad: int = 0
    _parts: list[str] = field(default_factory=list)

    def summary(
        self, kind: str, rows: int, columns: dict[str, str], details: dict[str, Any]
    ) -> dict[str, Any]:
        """The JSON of `rankline inspect`."""
        return {
            "kind": kind,
            "export": self.export,
            "encoding": ", ".join(sorted(self.encodings)) or None,
            "rows": rows,
            "skipped": self.skipped,
            "bad_rows": self.bad_rows,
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

    def reject(self, reason: str, count: int, faults: Iterable[str]) -> None:
        """Count bad rows, which the caller leaves out. `faults` explains the first of them."""
        self.skipped[reason] = self.skipped.get(reason, 0) + count
        self.bad_rows += islice(faults, _EXAMPLES - len(self.bad_rows))
        self._bad += count
        if not self.bad_share or self._bad > max(self.rows, _ENOUGH_TO_JUDGE) / 2:
            self.require_few_bad_rows()

    def reject_lines(self, reason: str, places: Sequence[int], fault: Callable[[int], str]) -> None:
        """As `reject`, for lines that never became rows. `fault` explains the nth of them."""
        if not places:
            return
        self.rows += len(places)
        if self.where(places[-1]) == self.unended:
            raise DataError(f"{self.unended} {fault(len(places) - 1)} The file may be cut short.")
        faults = (f"{self.where(place)} {fault(n)}" for n, place in enumerate(places))
        self.reject(reason, len(places), faults)

    def require_few_bad_rows(self) -> None:
        if self._bad <= self.bad_share * self.rows:
            return
        share = (
            f" {self._bad:,} of {self.rows:,} rows are bad, and at most {self.bad_share * 100:g}%"
        )
        raise DataError(self.bad_rows[0] + f"{share} may be left out." * bool(self.bad_share))

    def drop_damaged(self, frame: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
        """`names` has the user's name for each column that is used."""
        for column, name in names.items() if self.damage else ():
            text = frame[column]
            text = text.list.join(" ") if text.dtype == pl.List else text
            damaged = text.str.contains(DAMAGED, literal=True).fill_null(False)
            Cells(name, text, frame[PLACE], self).reject(damaged, "damaged text", str(self.damage))
            frame = frame.filter(~damaged)
        return frame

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
        return self._place(rows.arg_true()[0])

    def first(self, rows: pl.Series) -> str:
        return self._content(rows.arg_true()[0])

    def reject(self, rows: pl.Series, reason: str, problem: str) -> None:
        """Count the marked rows as bad. `problem` continues the sentence."""
        if count := int(rows.sum()):
            faults = (f"{self._content(row)}, {problem}" for row in rows.arg_true())
            self.report.reject(reason, count, faults)

    def refuse(self, rows: pl.Series, problem: str) -> None:
        """Raise if any row is marked true. `problem` continues the sentence."""
        if count := int(rows.sum()):
            others = f" (one of {count:,} such rows)" if count > 1 else ""
            raise DataError(f"{self.first(rows)}{others}, {problem}")

    def _place(self, row: int) -> str:
        return f"{self.report.where(self.places[row])}: column {quoted(self.name)}"

    def _content(self, row: int) -> str:
        value = self.values.slice(row, 1).to_list()[0]
        return f"{self._place(row)} {'is empty' if value is None else f'holds {quoted(value)}'}"
