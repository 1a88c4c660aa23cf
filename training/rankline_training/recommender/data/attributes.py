"""Turns the attributes of items or users into codes for one embedding table."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from rankline_contract.base.files import read_versioned_json, write_json
from rankline_training.reading import AttributeTable
from rankline_training.reading.names import spelling

CODES_FILE, USER_CODES_FILE = "item_codes.json", "user_codes.json"
FORMAT_VERSION = 1
_QUANTILES = 16
_VALUES_OF_A_LIST = 4
_WORDS = 12
# A value that one row alone has says nothing that the row's id does not.
_LEAST_ROWS = 2

Kind = Literal["numbers", "values", "words"]


@dataclass(frozen=True)
class Field:
    """How one attribute becomes `columns` codes from 1 to `size`, or 0 if missing or rare."""

    name: str
    kind: Kind
    known: list
    """The edges of the buckets, or the values with the most common first."""
    columns: int = 1
    size: int = 0

    def encode(self, table: AttributeTable) -> np.ndarray:
        codes = np.zeros((len(table.ids), self.columns), np.int32)
        if self.kind == "numbers":
            numbers = numbers_of(table, self.name)
            present = np.isfinite(numbers)
            codes[present, 0] = np.searchsorted(self.known, numbers[present]) + 1
            return codes.clip(max=self.size)
        code_of = {value: code for code, value in enumerate(self.known[: self.size], start=1)}
        for row, values in zip(codes, _terms(table, self.name, self.kind), strict=True):
            found = sorted({code_of[value] for value in values if value in code_of})
            row[: len(found)] = found[: self.columns]
        return codes


@dataclass(frozen=True)
class Attributes:
    codes: np.ndarray
    """int32 [rows, columns]. Fields use separate ranges, and 0 is a missing or rare value."""
    size: int
    """One more than the largest code."""
    fields: Sequence[Field] = ()

    @classmethod
    def none(cls, rows: int) -> Attributes:
        return cls(np.zeros((rows, 0), np.int32), 1)

    @property
    def columns(self) -> int:
        return self.codes.shape[1]


def encode_attributes(
    table: AttributeTable | None, ids: Sequence[str], words: int | bool = False
) -> Attributes:
    """One row for each of `ids`. Numbers become quantile buckets, and a list a few columns.

    Free text counts only with `words`, as the list of its words, of which a number sets the most.
    """
    if table is None:
        return Attributes.none(len(ids))
    fields = [_buckets(name, numbers) for name, numbers in table.numeric.items()]
    fields += [_vocabulary(table, name, "values") for name in (*table.categorical, *table.multi)]
    most = _WORDS if words is True else words
    fields += [_vocabulary(table, name, "words", most) for name in table.text if words]
    blocks = [field.encode(table) for field in fields]
    used = [
        (replace(field, size=int(block.max())), block)
        for field, block in zip(fields, blocks, strict=True)
        if block.any()
    ]
    return _joined(used, table, ids)


def encode_with(fields: Sequence[Field], table: AttributeTable, ids: Sequence[str]) -> Attributes:
    """Code another table as the one that `fields` came from."""
    return _joined([(field, field.encode(table)) for field in fields], table, ids)


def _joined(
    blocks: Sequence[tuple[Field, np.ndarray]], table: AttributeTable, ids: Sequence[str]
) -> Attributes:
    size, columns = 1, [np.zeros((len(table.ids), 0), np.int32)]
    for field, block in blocks:
        columns.append(np.where(block > 0, block + size - 1, 0))
        size += field.size
    with_missing = np.pad(np.hstack(columns).astype(np.int32), ((0, 1), (0, 0)))
    row_of = {id_: row for row, id_ in enumerate(table.ids)}
    codes = with_missing[[row_of.get(id_, -1) for id_ in ids]]
    return Attributes(codes, size, [field for field, _ in blocks])


def _buckets(name: str, numbers: np.ndarray) -> Field:
    values, shares = numbers[np.isfinite(numbers)], np.arange(1, _QUANTILES) / _QUANTILES
    edges = np.unique(np.quantile(values, shares)).tolist() if len(values) else []
    return Field(name, "numbers", edges, size=len(edges) + 1)


def _vocabulary(
    table: AttributeTable, name: str, kind: Kind, most: int = _VALUES_OF_A_LIST
) -> Field:
    rows = [dict.fromkeys(values) for values in _terms(table, name, kind)]
    counts = Counter(value for values in rows for value in values)
    common = [value for value, count in counts.most_common() if count >= _LEAST_ROWS]
    fullest = max((sum(counts[value] >= _LEAST_ROWS for value in row) for row in rows), default=0)
    return Field(name, kind, common, min(fullest, most), len(common))


def _terms(table: AttributeTable, name: str, kind: Kind) -> list[list[str]]:
    rows = values_of(table, name) or [[] for _ in table.ids]
    if kind == "words":
        return [re.findall(r"\w+", " ".join(values).lower()) for values in rows]
    return rows


def column_names(table: AttributeTable) -> list[str]:
    return [*table.text, *table.multi, *table.categorical, *table.numeric]


def describing_columns(table: AttributeTable) -> list[str]:
    """The title, the tags, then other text, so that a cut falls on the description."""
    prose = [
        name
        for name, texts in table.text.items()
        if not next(filter(None, texts), "").startswith(("http://", "https://"))
    ]
    return list(dict.fromkeys([*filter(None, [table.title]), *table.multi, *prose]))


def find_column(table: AttributeTable, name: str) -> str | None:
    """The table's own spelling of `name`."""
    names = column_names(table)
    alike = [other for other in names if spelling(other) == spelling(name) != ""]
    return name if name in names else next(iter(alike), None)


def values_of(table: AttributeTable, name: str) -> list[list[str]] | None:
    """Each row's values as text. A later, shorter file may give a column another kind."""
    column = find_column(table, name)
    if column is None:
        return None
    if column in table.multi:
        return table.multi[column]
    if column in table.numeric:
        return [[f"{n:.15g}"] if np.isfinite(n) else [] for n in table.numeric[column].tolist()]
    return [[value] if value else [] for value in (table.text | table.categorical)[column]]


def numbers_of(table: AttributeTable, name: str) -> np.ndarray:
    """Each row's value as a number, or NaN."""
    column = find_column(table, name)
    if column is not None and column in table.numeric:
        return table.numeric[column]
    numbers = np.full(len(table.ids), np.nan)
    for row, values in enumerate(values_of(table, name) or ()):
        if values and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", values[0]):
            numbers[row] = float(values[0])
    return numbers


def write_fields(path: Path, fields: Sequence[Field]) -> None:
    content = {"format_version": FORMAT_VERSION, "fields": list(map(asdict, fields))}
    write_json(path, content, private=path.name == USER_CODES_FILE)


def read_fields(path: Path) -> list[Field]:
    return [Field(**field) for field in read_versioned_json(path, FORMAT_VERSION)["fields"]]
