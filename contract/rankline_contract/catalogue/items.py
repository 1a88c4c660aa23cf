"""The items of a release, and those that joined since: ids, vectors, trends and availability."""

from __future__ import annotations

import math
import time as clock
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..base.arrays import Arrays, map_arrays
from ..base.files import read_json
from ..base.strings import Positions, Strings
from .attributes import ItemAttributes
from .conditions import Conditions, ItemChange, Value
from .filters import FilterCache
from .index import ItemIndex
from .pairs import Pairs
from .terms import TermIndex
from .trends import ALL_TIME, Transitions, Trends, item_key

NO_ITEMS = np.empty(0, np.int32)
IDS_FILE = "items.json"
ARRAYS_FILE = "catalogue.safetensors"
# What a small catalogue builds as it opens, a large one's release holds ready to be mapped.
LOOKUP_FILE = "lookup.safetensors"
# The array of the items that can be recommended, in index order. Absent if none is withdrawn.
OFFERED = "offered"
# The array of the items that have a place in the models, which never trained on them.
UNLEARNED = "unlearned"
# Only where the item file has text, and the release a ranker.
TEXT_VECTORS = "text_vectors"

MOST_NEW_ITEMS = 50_000
# Growing the masks passes over the catalogue, so they grow by this many items at a time.
_ROOM = 1_024
# Scoring scattered items costs this many times as much, for each, as scoring a run of them.
GATHER_COST = 4
_JUST_NOW_SECONDS = 60


class Catalogue:
    """`popularity[m]` describes the events strictly before `moments[m]`.

    A withdrawn item keeps its index and vector, for histories, and is never available. Retrieval
    and the search index hold only the items that were offered at the export. New items follow the
    `released` ones, and have no vector.
    """

    def __init__(
        self,
        ids: Sequence[str],
        arrays: Arrays,
        attributes: ItemAttributes | None = None,
        search_index: ItemIndex | None = None,
        terms: TermIndex | None = None,
    ) -> None:
        self.ids, self.released = ids, len(ids)
        self.arrays = arrays
        self.index: Mapping[str, int] = (
            Positions(ids)
            if isinstance(ids, Strings)
            else {item_id: index for index, item_id in enumerate(ids)}
        )
        self.vectors, self.text_vectors = arrays["vectors"], arrays.get(TEXT_VECTORS)
        self.search_index, self.terms = search_index, terms
        self.pairs = Pairs.stored(arrays)
        self.attributes = attributes or ItemAttributes(len(ids))

        self._moments = arrays["moments"]
        transitions = Transitions.stored(arrays)
        end = arrays["counts_time"][0] if transitions else 0
        self.released_trends = self.trends = Trends(arrays["popularity"][-1], transitions, end)
        self._past_trends: dict[int, Trends] = {}

        self.offered_items = arrays.get(OFFERED)
        self.offered = len(ids if self.offered_items is None else self.offered_items)
        """How many items the release could recommend at its export."""
        self._left_out = np.zeros(len(ids), np.bool_)
        if self.offered_items is not None:
            self._left_out[:] = True
            self._left_out[self.offered_items] = False
        self.unlearned = (
            np.isin(range(len(ids)), arrays[UNLEARNED]) if UNLEARNED in arrays else None
        )
        """A mask of the items that the models have not met. None if there are none."""
        self.withdrawn = self._left_out.copy()
        self.withdrawn_ids: Set[str] = frozenset()
        self.unavailable_ids: set[str] = set()
        """Both have ids that the release lacks too, since those can still come as candidates."""
        self.returned = NO_ITEMS
        """Offered again since the export, so retrieval and the search index lack them."""
        self.item_file_time: float | None = None if self.offered_items is None else 0
        """When an item file last defined the catalogue, in epoch microseconds."""
        self._put_times: dict[int, float] = {}
        """When each new item was last changed. One that only has visitors never was."""
        self.filters = FilterCache(self.attributes, self._left_out)
        self.available: np.ndarray
        self._update_available()

    @classmethod
    def open(cls, folder: Path) -> Catalogue:
        arrays = map_arrays(folder / ARRAYS_FILE)
        ids: Sequence[str]
        if (folder / LOOKUP_FILE).exists():
            arrays |= map_arrays(folder / LOOKUP_FILE)
            ids = Strings(arrays, "ids")
        else:
            ids = read_json(folder / IDS_FILE)
        attributes = ItemAttributes.open(folder, len(ids))
        return cls(ids, arrays, attributes, ItemIndex.open(folder), TermIndex.open(folder))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def room(self) -> int:
        """For further new items."""
        return self.released + MOST_NEW_ITEMS - len(self)

    def offered_vectors(self) -> np.ndarray:
        return self.vectors if self.offered_items is None else self.vectors[self.offered_items]

    def vectors_of(self, items: np.ndarray, table: np.ndarray | None = None) -> np.ndarray:
        """From `table`, or else retrieval's. Zeros for an item that the models have not met."""
        vectors = (self.vectors if table is None else table).take(items, axis=0, mode="clip")
        if self.unlearned is not None:
            vectors[self.unlearned.take(items)] = 0
        return vectors

    def cosines(self, items: np.ndarray, vector: np.ndarray) -> np.ndarray:
        if len(items) * GATHER_COST <= self.released:
            return self.vectors_of(items) @ vector
        scores = (self.vectors @ vector).take(items, mode="clip")
        return scores if self.unlearned is None else scores * ~self.unlearned.take(items)

    def likeness(self, items: np.ndarray, others: np.ndarray) -> np.ndarray:
        """[items, others]: the higher of their cosines, by events and by text."""
        tables = [table for table in (self.vectors, self.text_vectors) if table is not None]
        return np.max([self.vectors_of(items, t) @ self.vectors_of(others, t).T for t in tables], 0)

    def relative_popularity(self, items: np.ndarray) -> np.ndarray:
        """Their visitors in the release's log, over the average item's."""
        table = self.released_trends.table
        logs = table[np.minimum(items, len(table) - 1), ALL_TIME] * (items < len(table))
        return np.expm1(logs, dtype=np.float32) / 10

    def set_trends(self, trends: Trends) -> None:
        self.trends = trends.padded(len(self.available))

    def trends_at(self, time: int | None) -> Trends:
        """The latest, unless `time` lies within the release's log."""
        # A log in local time may end in the future.
        if (
            time is None
            or time >= self._moments[-1]
            or 0 <= clock.time() - time < _JUST_NOW_SECONDS
        ):
            return self.trends
        moment = max(int(self._moments.searchsorted(time, "right")) - 1, 0)
        if moment not in self._past_trends:
            table, last = self.arrays["popularity"][moment], self.released_trends
            past = Trends(table, last.transitions, last.time)
            self._past_trends[moment] = past.padded(len(self.available))
        return self._past_trends[moment]

    @cached_property
    def keys(self) -> np.ndarray:
        """Each item's key in the store's counts."""
        keys = np.zeros(self.released + MOST_NEW_ITEMS, np.uint64)
        keys[: len(self)] = np.fromiter(map(item_key, self.ids), np.uint64, len(self))
        return keys

    @cached_property
    def by_key(self) -> np.ndarray:
        return self.keys[: self.released].argsort()

    def find_keys(self, keys: np.ndarray) -> np.ndarray:
        """Their indices, and -1 for all but the `released` items."""
        places = self.keys[: self.released].searchsorted(keys, sorter=self.by_key)
        items = self.by_key.take(places, mode="clip")
        return np.where(self.keys[items] == keys, items, -1)

    def with_keys(self, keys: np.ndarray) -> np.ndarray:
        """The items that have any of these keys, new ones included."""
        items = self.find_keys(keys)
        new = np.isin(self.keys[self.released : len(self)], keys).nonzero()[0] + self.released
        return np.append(items[items >= 0], new)

    def look_up(self, item_ids: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """Indices in the order given, -1 for an unknown id, and the distinct unknown ids."""
        find = self.index.get
        indices = [find(item_id, -1) for item_id in item_ids]
        unknown: list[str] = []
        if -1 in indices:
            pairs = zip(item_ids, indices, strict=True)
            unknown = list(dict.fromkeys(id_ for id_, index in pairs if index < 0))
        return np.array(indices, np.int32), unknown

    def check_filter(self, conditions: Conditions | None) -> None:
        """Refuse an unknown attribute. The pipeline does not, as it would fail the whole batch."""
        self.attributes.check(condition.attribute for condition in conditions or ())

    def attributes_of(self, item_id: str, names: Iterable[str] | None = None) -> dict[str, Value]:
        """The named attributes that the item has, or all of them. An unknown item has none."""
        item = self.index.get(item_id)
        return {} if item is None else self.attributes.of(item, names)

    def withdraw(self, item_ids: Set[str], only: bool, item_file_time: float | None = None) -> None:
        """`only` says that those withdrawn at the export are offered again, unless listed."""
        self.withdrawn_ids, self.withdrawn = item_ids, self._mask(item_ids)
        if not only:
            self.withdrawn |= self._left_out
        if item_file_time is not None:
            self.item_file_time = item_file_time
            self.withdrawn[[i for i, at in self._put_times.items() if at < item_file_time]] = True
        returned = (self._left_out & ~self.withdrawn).nonzero()[0].astype(np.int32)
        if not np.array_equal(returned, self.returned):
            self.returned = returned
            self.filters = FilterCache(self.attributes, self._left_out & self.withdrawn)
        self._update_available()

    def set_unavailable(self, item_ids: Set[str]) -> None:
        self.unavailable_ids = set(item_ids)
        self._update_available()

    def admits(self, item_id: str, put_time: float = -math.inf) -> bool:
        """Whether an id may be a new item: for its visitors, or for a change made at `put_time`."""
        if self.item_file_time is not None and put_time < self.item_file_time:
            return False
        return (self.room > 0 or item_id in self.index) and item_id not in self.withdrawn_ids

    def apply_changes(self, changes: Iterable[ItemChange]) -> None:
        """Merge, in order, changes that have passed `check_change`."""
        touched: set[str] = set()
        for change in changes:
            item = self.index.get(change.item_id)
            if item is None or item >= self.released:
                item = self._join(change, item)
            if change.available is not None:
                self._set_available(change.item_id, item, change.available)
            if change.attributes:
                touched.update(change.attributes)
                for name, value in change.attributes.items():
                    self.attributes.set(item, name, value, change.time)
        if touched:
            self.filters.forget(touched)

    def _join(self, change: ItemChange, item: int | None) -> int | None:
        item_id, put_time = change.item_id, -math.inf if change.by_visitors else change.time
        if not self.admits(item_id, put_time) or (
            change.available is False and not change.attributes
        ):
            return item
        if item is None:
            item = self._append(item_id)
        self._put_times[item] = max(put_time, self._put_times.get(item, put_time))
        self.withdrawn[item] = False
        self.available[item] = item_id not in self.unavailable_ids
        return item

    def _append(self, item_id: str) -> int:
        if (item := len(self)) == len(self.available):
            self._make_room()
        if "keys" in vars(self):
            self.keys[item] = item_key(item_id)
        # The id goes last, since another thread may be looking ids up.
        ids: Any = self.ids
        ids.append(item_id)
        if isinstance(self.index, dict):
            self.index[item_id] = item
        return item

    def _make_room(self) -> None:
        unlearned = np.zeros(self.released, np.bool_) if self.unlearned is None else self.unlearned
        self.unlearned = np.pad(unlearned, (0, _ROOM), constant_values=True)
        self.available, self.withdrawn, self._left_out = (
            np.pad(mask, (0, _ROOM)) for mask in (self.available, self.withdrawn, self._left_out)
        )
        self.attributes.grow(len(self.available))
        self.filters = FilterCache(self.attributes, self._left_out & self.withdrawn)
        self.set_trends(self.trends)
        self._past_trends = {}

    def _set_available(self, item_id: str, item: int | None, available: bool) -> None:
        if available:
            self.unavailable_ids.discard(item_id)
        else:
            self.unavailable_ids.add(item_id)
        if item is not None and not self.withdrawn[item]:
            if item < self.released and not self._left_out[item]:
                self.unavailable_count += int(self.available[item]) - available
            self.available[item] = available

    def _update_available(self) -> None:
        self.available = ~(self.withdrawn | self._mask(self.unavailable_ids))
        self.available[len(self) :] = False
        unavailable = ~(self.available | self._left_out)
        self.unavailable_count = int(np.count_nonzero(unavailable[: self.released]))
        """Of the `offered` items."""

    def _mask(self, item_ids: Iterable[str]) -> np.ndarray:
        mask, find = np.zeros(len(self._left_out), np.bool_), self.index.get
        mask[[item for item in map(find, item_ids) if item is not None]] = True
        return mask
