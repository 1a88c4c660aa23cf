"""The items' raw attributes: those of the item file, with the changes made at run time."""

from __future__ import annotations

import difflib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..base.arrays import Arrays, map_if_present
from ..errors import StorageError, UnknownAttributeError
from .columns import Changed, Column, open_column, pack_column
from .conditions import Conditions, Value, Values

ATTRIBUTES_FILE = "attributes.safetensors"
# For each attribute, when an item file last changed each item's value, in epoch microseconds.
REVISED_FILE = "revised.safetensors"
FORMAT_VERSION = 1
_NAMES_SHOWN = 50


def pack_attributes(
    columns: Mapping[str, Sequence[Any]], title: str | None = None, prose: Sequence[str] = ()
) -> Arrays:
    """Each column has a number, text, a list of texts or None for every item, in index order."""
    names = [name for name, values in columns.items() if any(v not in (None, []) for v in values)]
    arrays = _heading(names=names, title=title if title in names else None, prose=prose)
    for place, name in enumerate(names):
        arrays |= pack_column(columns[name], str(place))
    return arrays


def pack_revised(revised: Mapping[str, np.ndarray]) -> Arrays:
    return _heading(names=list(revised)) | {str(n): a for n, a in enumerate(revised.values())}


def _heading(**header: object) -> Arrays:
    return {
        "format_version": np.array([FORMAT_VERSION], np.int32),
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
    }


class ItemAttributes:
    def __init__(self, size: int, arrays: Arrays | None = None) -> None:
        self.size = self._stored_size = size
        self.title: str | None = None
        """The attribute that names an item for people."""
        self.prose: list[str] = []
        """The attributes that were read as free text, not as categories."""
        self.revised: dict[str, np.ndarray] = {}
        self.on_change: list[Callable[[int], object]] = []
        """Each is told the item whose value was set."""
        self._columns: dict[str, Column] = {}
        if arrays is not None:
            header = json.loads(arrays["header"].tobytes())
            self.title, self.prose = header["title"], header["prose"]
            for place, name in enumerate(header["names"]):
                self._columns[name] = open_column(arrays, str(place))

    @classmethod
    def open(cls, folder: Path, size: int) -> ItemAttributes:
        """A run or release made without an item file has none."""
        path = folder / ATTRIBUTES_FILE
        try:
            attributes = cls(size, map_if_present(path, FORMAT_VERSION))
            path = folder / REVISED_FILE
            if (revised := map_if_present(path, FORMAT_VERSION)) is not None:
                names = json.loads(revised["header"].tobytes())["names"]
                attributes.revised = {name: revised[str(n)] for n, name in enumerate(names)}
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise StorageError(f"{path} is damaged: {error!r}") from error
        return attributes

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def check(self, names: Iterable[str]) -> None:
        """A misspelt name would otherwise empty every list, or filter nothing, without a word."""
        for name in names:
            if name not in self._columns:
                hint = self._hint(name)
                raise UnknownAttributeError(f"No item has the attribute {name[:80]!r}. {hint}")

    def of(self, item: int, names: Iterable[str] | None = None) -> dict[str, Value]:
        """What the item lacks is left out."""
        found = {}
        for name in self._columns if names is None else names:
            column = self._columns.get(name)
            if column is not None and (value := column.value(item)) is not None:
                found[name] = value
        return found

    @property
    def title_name(self) -> str | None:
        """The item file's title, or else one that was set at run time under an obvious name."""
        return self.title or next(
            (n for n in self._columns if n.lower() in ("title", "name")), None
        )

    def title_of(self, item: int) -> str | None:
        column = self._columns.get(self.title_name or "")
        if column is None or (title := column.value(item)) is None:
            return None
        return ", ".join(map(str, title)) if isinstance(title, list) else str(title)

    def has_changed(self, item: int, names: Iterable[str]) -> bool:
        """Since the export."""
        columns = map(self._columns.get, names)
        return any(isinstance(column, Changed) and column.has_changed(item) for column in columns)

    def defines(self, item: int, name: str) -> bool:
        """Whether the item file had the attribute, or it was set for this item, even to null."""
        column = self._columns.get(name)
        if isinstance(column, Changed):
            return column.stored is not None or column.was_set(item)
        return column is not None

    def values(self, name: str, items: np.ndarray) -> Iterable[Value | None]:
        return map((self._columns.get(name) or Changed(None, self.size)).value, items.tolist())

    def set(self, item: int | None, name: str, value: Value | None, time: float = math.inf) -> None:
        """The name is known from now on, even if no item of this release has a value for it.

        Or else the end of a sale, or a release that lacks its items, would fail every filter on it.
        """
        column = self._columns.get(name)
        if not isinstance(column, Changed):
            column = self._columns[name] = Changed(column, self.size)
        revised = self.revised.get(name, ())
        if item is not None and (item >= len(revised) or revised[item] < time):
            column.set(item, value)
            for listener in self.on_change:
                listener(item)

    def grow(self, size: int) -> None:
        """Make room for new items, which have no attributes yet."""
        for name, column in self._columns.items():
            grown = column if isinstance(column, Changed) else Changed(column, self._stored_size)
            grown.size, self._columns[name] = size, grown
        self.size = size

    def passing(self, conditions: Conditions) -> np.ndarray:
        """A mask over the catalogue. Every item lacks an attribute that is not known."""
        mask = np.ones(self.size, np.bool_)
        for condition in conditions:
            column = self._columns.get(condition.attribute) or Changed(None, self.size)
            if condition.allowed is not None:
                mask &= _having(column, condition.allowed)
            if condition.refused is not None:
                mask &= ~_having(column, condition.refused)
            if condition.bounds is not None:
                mask &= column.between(*condition.bounds)
        return mask

    def _hint(self, name: str) -> str:
        known = self.names
        if not known:
            return (
                "This release has no attributes. Train with --items, or set them with "
                "PUT /v1/items."
            )
        shown = known[:_NAMES_SHOWN]
        lowered = {each.lower(): each for each in shown}
        close = difflib.get_close_matches(name[:80].lower(), lowered, 1)
        guess = f"Did you mean {lowered[close[0]]!r}? " if close else ""
        more = f" and {len(known) - len(shown):,} more" if len(known) > len(shown) else ""
        return f"{guess}The known ones are {', '.join(map(repr, shown))}{more}."


def _having(column: Column, values: Values) -> np.ndarray:
    mask = column.among(values)
    return mask | ~column.present() if values.missing else mask
