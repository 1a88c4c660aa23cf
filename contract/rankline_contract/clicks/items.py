"""The items' features: their raw values, which may change at run time, and their encoding."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..base.arrays import Arrays, map_if_present
from ..base.strings import Strings, pack_strings
from ..catalogue.attributes import ItemAttributes
from ..catalogue.conditions import ItemChange, Value
from ..catalogue.items import MOST_NEW_ITEMS
from ..errors import RequestError
from ..keys import Keys, hash_values
from .rows import Encoded, RowSchema

FORMAT_VERSION = 1
ITEMS_FOLDER, IDS_FILE = "items", "ids.safetensors"
PREFIX = "item."
"""Of an attribute's column, where its own name is taken."""
_ROOM = 1_024


def attribute_of(column: str) -> str:
    return column.removeprefix(PREFIX)


def pack_ids(ids: Sequence[str], column: str) -> Arrays:
    keys = hash_values(column, ids)
    order = keys.argsort()
    version = {"format_version": np.array([FORMAT_VERSION], np.int32)}
    return version | {"keys": keys[order], "places": order} | pack_strings(ids, "ids")


class ItemTable:
    """The values that a click model keeps of each item. An id is found by its key in `column`."""

    def __init__(self, column: str, ids: Arrays | None, attributes: Arrays | None = None) -> None:
        self._column, self._arrays = column, ids or pack_ids([], column)
        self.ids = Strings(self._arrays, "ids")
        self.attributes = ItemAttributes(len(self.ids), attributes)
        self._added: dict[int, int] = {}

    @classmethod
    def open(cls, home: Path, column: str | None) -> ItemTable:
        """`home` is a run's folder, or a release's."""
        table = cls(column or "", map_if_present(home / ITEMS_FOLDER / IDS_FILE, FORMAT_VERSION))
        table.attributes = ItemAttributes.open(home / ITEMS_FOLDER, len(table))
        return table

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, keys: Keys) -> np.ndarray:
        """Each item's index, or -1."""
        stored, items = self._arrays["keys"], np.full(len(keys), -1)
        if len(stored):
            at = stored.searchsorted(keys).clip(max=len(stored) - 1)
            items = np.where((stored[at] == keys) & (keys != 0), self._arrays["places"][at], -1)
        if self._added:
            items[items < 0] = [self._added.get(key, -1) for key in keys[items < 0].tolist()]
        return items

    def look_up(self, ids: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        items = self.find(self._keys(ids))
        unknown = (id_ for id_, item in zip(ids, items.tolist(), strict=True) if item < 0)
        return items, list(dict.fromkeys(unknown))

    def apply_changes(self, changes: Iterable[ItemChange]) -> None:
        changes = [change for change in changes if change.attributes]
        keys = self._keys([change.item_id for change in changes])
        for change, key, item in zip(changes, keys.tolist(), self.find(keys).tolist(), strict=True):
            if item < 0 and key and len(self._added) < MOST_NEW_ITEMS and key not in self._added:
                if len(self) == self.attributes.size:
                    self.attributes.grow(len(self) + _ROOM)
                self._added[key] = len(self)
                self.ids.append(change.item_id)
            place = self._added.get(key) if item < 0 else item
            for name, value in (change.attributes or {}).items():
                self.attributes.set(place, name, value, change.time)

    def _keys(self, ids: Sequence[str]) -> Keys:
        schema = RowSchema(single=(self._column,))
        return encode_leniently(schema, [{self._column: id_} for id_ in ids]).keys[:, 0]


class ItemFeatures:
    """Encodes each item when it is first asked for, and again after a change."""

    def __init__(
        self,
        schema: RowSchema,
        attributes: ItemAttributes,
        values: Callable[[list[int]], list[dict[str, Any]]],
    ) -> None:
        """`values` gives some items' rows, and `attributes` tells when one has changed."""
        self._schema, self._attributes, self._values = schema, attributes, values
        self._lock = threading.Lock()
        self._make_room()
        attributes.on_change.append(self._forget)

    def of(self, items: np.ndarray) -> Encoded:
        """Index -1 has no values."""
        with self._lock:
            if len(self._known) <= self._attributes.size:
                self._make_room()
            if len(stale := items[~self._known[items]]):
                stale = np.unique(stale)
                encoded = encode_leniently(self._schema, self._values(stale.tolist()))
                self._numbers[stale], self._keys[stale] = encoded
                self._known[stale] = True
            return Encoded(self._numbers[items], self._keys[items])

    def _make_room(self) -> None:
        size = self._attributes.size + 1
        self._numbers = np.zeros((size, len(self._schema.numbers)))
        self._keys = np.zeros((size, len(self._schema.slot_features)), np.uint64)
        self._known = np.zeros(size, np.bool_)
        self._numbers[-1], self._known[-1] = np.nan, True

    def _forget(self, item: int) -> None:
        with self._lock:
            if item < len(self._known) - 1:
                self._known[item] = False


def row_of(values: dict[str, Value], columns: Iterable[str]) -> dict[str, Any]:
    """A list of one value suits any feature."""
    row = {column: values.get(attribute_of(column)) for column in columns}
    return {c: v[0] if isinstance(v, list) and len(v) == 1 else v for c, v in row.items()}


def encode_leniently(schema: RowSchema, rows: list[dict[str, Any]]) -> Encoded:
    """A stored value that this model cannot read is missing, and fails nobody's request."""

    def is_readable(name: str, value: Any) -> bool:
        try:
            schema.encode_rows([{name: value}])
        except RequestError:
            return False
        return True

    try:
        return schema.encode_rows(rows)
    except RequestError:
        if len(rows) == 1:
            return schema.encode_rows([{n: v for n, v in rows[0].items() if is_readable(n, v)}])
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    parts = zip(*(encode_leniently(schema, half) for half in halves), strict=True)
    return Encoded(*map(np.concatenate, parts))
