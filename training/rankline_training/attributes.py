"""Turns the attributes of items or users into codes for one embedding table."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .reading import AttributeTable

_QUANTILES = 16
_VALUES_OF_A_LIST = 4
_WORDS = 12
# A value that one row alone has says nothing that the row's id does not.
_LEAST_ROWS = 2


@dataclass(frozen=True)
class Attributes:
    codes: np.ndarray
    """int32 [rows, columns]. Fields use separate ranges, and 0 is a missing or rare value."""
    size: int
    """One more than the largest code."""

    @property
    def columns(self) -> int:
        return self.codes.shape[1]


def encode_attributes(
    table: AttributeTable | None, ids: Sequence[str], words: bool = False
) -> Attributes:
    """One row for each of `ids`. Numbers become quantile buckets, and a list a few columns.

    Free text counts only with `words`, as the list of its words.
    """
    if table is None:
        return Attributes(np.zeros((len(ids), 0), np.int32), 1)
    fields = [_bucketed(numbers) for numbers in table.numeric.values()]
    fields += [_coded([[v] if v else [] for v in values]) for values in table.categorical.values()]
    fields += [_coded(lists) for lists in table.multi.values()]
    for texts in table.text.values() if words else ():
        fields.append(_coded([re.findall(r"\w+", (t or "").lower()) for t in texts], _WORDS))

    size, columns = 1, [np.zeros((len(table.ids), 0), np.int32)]
    for field in fields:
        if field.any():
            columns.append(np.where(field > 0, field + size - 1, 0))
            size += int(field.max())
    known = np.hstack(columns).astype(np.int32)
    with_missing = np.vstack((known, np.zeros((1, known.shape[1]), np.int32)))
    row_of = {id_: row for row, id_ in enumerate(table.ids)}
    return Attributes(with_missing[[row_of.get(id_, -1) for id_ in ids]], size)


def _bucketed(numbers: np.ndarray) -> np.ndarray:
    present = np.isfinite(numbers)
    codes = np.zeros((len(numbers), 1), np.int32)
    if present.any():
        values = numbers[present]
        edges = np.unique(np.quantile(values, np.arange(1, _QUANTILES) / _QUANTILES))
        codes[present, 0] = edges.searchsorted(values) + 1
    return codes


def _coded(lists: Sequence[Sequence[str]], most: int = _VALUES_OF_A_LIST) -> np.ndarray:
    counts = Counter(value for values in lists for value in dict.fromkeys(values))
    common = [value for value, rows in counts.most_common() if rows >= _LEAST_ROWS]
    code_of = {value: code for code, value in enumerate(common, start=1)}
    rows = [sorted({code_of[v] for v in values if v in code_of}) for values in lists]
    columns = min(max(map(len, rows), default=0), most)
    codes = np.zeros((len(rows), columns), np.int32)
    for row, found in zip(codes, rows, strict=True):
        row[: len(found)] = found[:columns]
    return codes
