"""One attribute of every item, in each form that it is held in. Tests return a new mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..base.arrays import Arrays
from ..base.grammar import plain_number
from ..base.strings import Strings, pack_strings
from .conditions import Value, Values, as_list, as_number, as_text


class Column(Protocol):
    def value(self, item: int) -> Value | None: ...
    def present(self) -> np.ndarray: ...
    def among(self, values: Values) -> np.ndarray: ...
    def between(self, low: float, high: float) -> np.ndarray: ...


def pack_column(values: Sequence[Any], prefix: str) -> Arrays:
    """`values` has a number, text, a list of texts or None for each item."""
    kinds = set(map(type, values))
    if not kinds & {str, list}:
        return {f"{prefix}.numbers": np.array(values, np.float64)}
    code_of: dict[str, int] = {}

    def code(value: Any) -> int:
        text = str(plain_number(value) if isinstance(value, float) else value)
        return code_of.setdefault(text, len(code_of))

    arrays = {}
    if list in kinds:
        lists = [as_list(value) for value in values]
        lengths = list(map(len, lists))
        codes = [code(value) for entry in lists for value in entry]
        arrays[f"{prefix}.starts"] = np.cumsum([0, *lengths], dtype=np.int64)
        arrays[f"{prefix}.owners"] = np.repeat(np.arange(len(lists), dtype=np.int32), lengths)
    else:
        codes = [-1 if value is None else code(value) for value in values]
    arrays[f"{prefix}.codes"] = np.array(codes, np.int32)
    # Code -1 is a missing value, and reads the extra entry.
    arrays[f"{prefix}.spelled"] = np.array([*map(as_number, code_of), math.nan])
    return arrays | pack_strings(list(code_of), f"{prefix}.texts")


def open_column(arrays: Arrays, prefix: str) -> Column:
    if f"{prefix}.numbers" in arrays:
        return NumberColumn(arrays[f"{prefix}.numbers"])
    return (ListColumn if f"{prefix}.starts" in arrays else TextColumn)(arrays, prefix)


class NumberColumn:
    def __init__(self, numbers: np.ndarray) -> None:
        self._numbers = numbers

    def value(self, item: int) -> Value | None:
        number = self._numbers.item(item)
        return None if math.isnan(number) else plain_number(number)

    def present(self) -> np.ndarray:
        return ~np.isnan(self._numbers)

    def among(self, values: Values) -> np.ndarray:
        return _is_in(self._numbers, values.numbers | values.spelled)

    def between(self, low: float, high: float) -> np.ndarray:
        return _is_between(self._numbers, low, high)


class TextColumn:
    """Each distinct text is stored and tested once."""

    def __init__(self, arrays: Arrays, prefix: str) -> None:
        self._codes = arrays[f"{prefix}.codes"]
        self._spelled = arrays[f"{prefix}.spelled"]
        self._texts = Strings(arrays, f"{prefix}.texts")

    def value(self, item: int) -> Value | None:
        code = self._codes.item(item)
        return None if code < 0 else self._texts[code]

    def present(self) -> np.ndarray:
        return self._codes >= 0

    def among(self, values: Values) -> np.ndarray:
        chosen = _is_in(self._spelled, values.numbers)
        chosen[[code for code in map(self._texts.find, values.texts) if code is not None]] = True
        return self._having(chosen)

    def between(self, low: float, high: float) -> np.ndarray:
        return self._having(_is_between(self._spelled, low, high))

    def _having(self, chosen: np.ndarray) -> np.ndarray:
        return chosen.take(self._codes)


class ListColumn(TextColumn):
    """An item passes a test if any of its values does."""

    def __init__(self, arrays: Arrays, prefix: str) -> None:
        super().__init__(arrays, prefix)
        self._starts = arrays[f"{prefix}.starts"]
        self._owners = arrays[f"{prefix}.owners"]

    def value(self, item: int) -> Value | None:
        start, end = self._starts[item : item + 2].tolist()
        return [self._texts[code] for code in self._codes[start:end].tolist()] or None

    def present(self) -> np.ndarray:
        return self._starts[1:] > self._starts[:-1]

    def _having(self, chosen: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(self._starts) - 1, np.bool_)
        mask[self._owners[chosen.take(self._codes)]] = True
        return mask


_ENTRY = np.dtype([("item", "i8"), ("text", "i8"), ("number", "f8"), ("kind", "i8")])
_STALE, _REMOVED, _NUMBER, _TEXT = range(4)


class Changed:
    """Run-time values laid over a stored column, or over nothing for a new attribute.

    Each value is also a row of an array, with its text as a 64-bit hash, so that a filter stays
    vectorised even after a feed has changed every item.
    """

    def __init__(self, stored: Column | None, size: int) -> None:
        self.stored, self.size, self._stored_size = stored, size, size
        self._values: dict[int, tuple[Value | None, int, int]] = {}
        self._entries = np.zeros(0, _ENTRY)
        self._used = 0

    def set(self, item: int, value: Value | None) -> None:
        if isinstance(value, list):
            value = list(value) or None
        _, start, end = self._values.pop(item, (None, 0, 0))
        self._entries["kind"][start:end] = _STALE
        rows = [_entry(item, each) for each in as_list(value)] or [(item, 0, math.nan, _REMOVED)]
        if self._used + len(rows) > len(self._entries):
            self._make_room(len(rows))
        start, self._used = self._used, self._used + len(rows)
        self._entries[start : self._used] = rows
        self._values[item] = value, start, self._used

    def value(self, item: int) -> Value | None:
        if item not in self._values:
            return self._stored_value(item)
        value = self._values[item][0]
        return list(value) if isinstance(value, list) else value

    def was_set(self, item: int) -> bool:
        return item in self._values

    def has_changed(self, item: int) -> bool:
        """Setting the value that it had is no change."""
        if item not in self._values:
            return False
        return as_list(self._stored_value(item)) != as_list(self._values[item][0])

    def present(self) -> np.ndarray:
        return self._over(self.stored.present() if self.stored else None, np.True_)

    def among(self, values: Values) -> np.ndarray:
        entries = self._entries[: self._used]
        same_text = np.isin(entries["text"], np.array(list(map(hash, values.texts)), np.int64))
        hits = np.where(
            entries["kind"] == _TEXT, same_text, _is_in(entries["number"], values.spelled)
        )
        hits |= _is_in(entries["number"], values.numbers)
        return self._over(self.stored.among(values) if self.stored else None, hits)

    def between(self, low: float, high: float) -> np.ndarray:
        hits = _is_between(self._entries["number"][: self._used], low, high)
        return self._over(self.stored.between(low, high) if self.stored else None, hits)

    def _stored_value(self, item: int) -> Value | None:
        return self.stored.value(item) if self.stored and item < self._stored_size else None

    def _over(self, stored: np.ndarray | None, hits: Any) -> np.ndarray:
        mask = np.zeros(self.size, np.bool_)
        if stored is not None:
            mask[: len(stored)] = stored
        entries = self._entries[: self._used]
        mask[entries["item"]] = False
        mask[entries["item"][hits & (entries["kind"] >= _NUMBER)]] = True
        return mask

    def _make_room(self, rows: int) -> None:
        """Drop the stale rows, and leave as much room again as is needed."""
        live = self._entries["kind"][: self._used] != _STALE
        kept = self._entries[: self._used][live]
        if len(kept) < self._used:
            moved = np.append(0, live.cumsum()).tolist()
            self._values = {
                item: (value, moved[start], moved[end])
                for item, (value, start, end) in self._values.items()
            }
        self._entries = np.concatenate((kept, np.zeros(len(kept) + 2 * rows, _ENTRY)))
        self._used = len(kept)


def _entry(item: int, value: Any) -> tuple[int, int, float, int]:
    text = as_text(value)
    return item, hash(text), as_number(value), _NUMBER if text is None else _TEXT


def _is_in(numbers: np.ndarray, wanted: frozenset[float]) -> np.ndarray:
    return np.isin(numbers, list(wanted))


def _is_between(numbers: np.ndarray, low: float, high: float) -> np.ndarray:
    return (numbers >= low) & (numbers <= high)
