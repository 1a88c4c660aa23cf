"""Encode a file's columns by the contract's rules, and name the line of a bad value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from rankline_contract.base.cells import BadCell, written_number
from rankline_contract.base.grammar import plain_number
from rankline_contract.clicks.rows import Encoded, Multi, RowSchema
from rankline_contract.clicks.scaling import LARGEST
from rankline_contract.errors import DataError
from rankline_contract.keys import Keys, hash_cells, hash_joined, salts
from rankline_training.reading.report import PLACE, Cells, ReadReport, quoted

_CELLS_A_TRY = 256
_RETYPE = "Correct it, or list the column under features.categorical or features.ignore."


class NumberReader:
    """Reads one column batch by batch. The first values with a point or comma settle its meaning.

    `usual` says that the model's training file had decimal commas.
    """

    def __init__(self, usual: bool) -> None:
        self.decimal_comma: bool | None = None
        self._usual = usual

    def read(self, cells: Cells, advice: str = _RETYPE) -> tuple[pl.Series, pl.Series | None]:
        """Float64, with null or NaN where a value is missing, and the bad rows if any are."""
        text = cells.values
        if self.decimal_comma is None and (marked := text.str.contains("[.,]")).any():
            self.decimal_comma = self._settle(cells, text.filter(marked))
        plain = text
        if self.decimal_comma:
            plain = text.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
        numbers = plain.cast(pl.Float64, strict=False)
        if not numbers.null_count() or not (odd := numbers.is_null() & (text != "")).any():
            return numbers, None
        read = {v: written_number(v, bool(self.decimal_comma)) for v in text.filter(odd).unique()}
        bad = text.is_in([value for value, number in read.items() if number is None])
        marks = "commas" if self.decimal_comma else "points"
        style = f" (with decimal {marks}, as in other rows)" * (self.decimal_comma is not None)
        cells.reject(bad, "unreadable number", f"where a number is expected{style}. {advice}")
        others = text.replace_strict(read, default=None, return_dtype=pl.Float64)
        return numbers.fill_null(others), bad.fill_null(False)

    def _settle(self, cells: Cells, marked: pl.Series) -> bool | None:
        unclear = None
        for text in marked.unique(maintain_order=True):
            point, comma = written_number(text, False), written_number(text, True)
            if (point is None) != (comma is None):
                return point is None
            if point is not None and (unclear is None or "," in text):
                unclear = text
        if unclear is None:
            return None
        rows = cells.values == unclear
        if self._usual and "," in unclear:
            return True
        if self._usual or "," in unclear:
            cells.refuse(
                rows,
                "where the separator could mark decimals or thousands. Write numbers as 1234.5.",
            )
        cells.report.note(f"{cells.place(rows)} has a point that was read as a decimal point.")
        return False


class FrameEncoder:
    """`found` maps the schema's columns to the file's. The others are missing in every row."""

    def __init__(self, schema: RowSchema, report: ReadReport, found: Mapping[str, str]) -> None:
        self.schema, self._report, self.found = schema, report, found
        self.numbers = {f.name: NumberReader(f.decimal_comma) for f in schema.numbers}

    def __call__(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Encoded]:
        """The rows that are not bad, as they are and encoded."""
        schema = self.schema
        frame = self._report.drop_damaged(frame, {name: name for name in self.found.values()})
        raw = np.full((len(self.numbers), frame.height), np.nan, np.float32)
        keys = np.zeros((len(schema.slot_features), frame.height), np.uint64)
        if frame.is_empty():
            return frame, Encoded(raw.T, keys.T)
        for index, (name, column) in enumerate(self.numbers.items()):
            if name not in self.found:
                continue
            numbers, bad = column.read(self._single(frame, name))
            if bad is not None and bad.any():
                return self(frame.filter(~bad))
            raw[index] = numbers.to_numpy().clip(-LARGEST, LARGEST)
        encoders = {name: partial(hashed, name) for name in schema.single}
        encoders |= {feature.name: partial(_listed, feature) for feature in schema.multi}
        for index, (name, encode) in enumerate(encoders.items()):
            if name not in self.found:
                continue
            cells = (self._single if name in schema.single else self._cells)(frame, name)
            try:
                own = encode(cells.values).T
            except BadCell as error:
                bad = _bad_cells(cells.values, encode, error.index)
                cells.reject(bad, "damaged id", f"{error}.")
                return self(frame.filter(~bad))
            slot = schema.slot_features.index(index)
            keys[slot : slot + len(own)] = own
        return frame, Encoded(raw.T, keys.T)

    def values(self, frame: pl.DataFrame, names: Iterable[str]) -> dict[str, list[Any]]:
        """Columns that were encoded before, as a client would send them."""
        columns: dict[str, list[Any]] = {}
        for name in (name for name in names if name in self.found):
            cells = self._cells(frame, name)
            if name in self.numbers:
                numbers = self.numbers[name].read(cells)[0].clip(-LARGEST, LARGEST)
                columns[name] = [json_number(value) for value in numbers]
            else:
                columns[name] = [value or None for value in cells.values.to_list()]
        return columns

    def _cells(self, frame: pl.DataFrame, name: str) -> Cells:
        return Cells(self.found[name], frame[self.found[name]], frame[PLACE], self._report)

    def _single(self, frame: pl.DataFrame, name: str) -> Cells:
        cells = self._cells(frame, name)
        if cells.values.dtype == pl.List:
            raise DataError(
                f"From {self._report.where(cells.places[0])} on, column {quoted(cells.name)} holds "
                "lists where one value is expected. For training, list it under features.multi."
            )
        return cells


def json_number(value: float | None) -> float | None:
    return None if value is None or value != value else plain_number(value)


def hashed(feature: str, cells: pl.Series) -> Keys:
    joined = cells.fill_null("").str.join("\0").cast(pl.Binary).item()
    salt = salts([feature])
    keys = hash_joined(joined, len(cells), salt)
    return hash_cells(cells.to_list(), salt) if keys is None else keys


def _listed(feature: Multi, cells: pl.Series) -> Keys:
    return feature.encode(cells.to_list())


def _bad_cells(cells: pl.Series, encode: Callable[[pl.Series], Keys], first: int) -> pl.Series:
    """An encoder names only the first, so the rest are tried a few at a time."""
    bad, start = np.arange(len(cells)) == first, first + 1
    while start < len(cells):
        try:
            encode(cells.slice(start, _CELLS_A_TRY))
            start += _CELLS_A_TRY
        except BadCell as error:
            bad[start + error.index] = True
            start += error.index + 1
    return pl.Series(bad)
