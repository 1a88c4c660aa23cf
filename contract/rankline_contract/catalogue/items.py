"""The items of a release: their ids, vectors, popularity over time, attributes and availability."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

import numpy as np

from ..base.arrays import Arrays, map_arrays
from ..base.files import read_json
from ..base.strings import Positions, Strings, pack_strings
from .attributes import ItemAttributes
from .conditions import ItemChange, Rules, Value
from .filters import FilterCache
from .index import ItemIndex

NO_ITEMS = np.empty(0, np.int32)
IDS_FILE = "items.json"
ARRAYS_FILE = "catalogue.safetensors"
# What a small catalogue builds as it opens, a large one's release holds ready to be mapped.
LOOKUP_FILE = "lookup.safetensors"
# The array of the items that can be recommended, in index order. Absent if none is withdrawn.
OFFERED = "offered"

# The last axis of the popularity table.
POPULARITY_FEATURES = ("trending", "recent_popularity", "popularity", "item_repeat_rate")
RECENT_POPULARITY = POPULARITY_FEATURES.index("recent_popularity")


class Catalogue:
    """`popularity[m]` describes the events strictly before `moments[m]`.

    A withdrawn item keeps its index and vector, for histories, and is never available. Retrieval
    and the search index hold only the items that were offered at the export.
    """

    def __init__(
        self,
        ids: Sequence[str],
        arrays: Arrays,
        attributes: ItemAttributes | None = None,
        search_index: ItemIndex | None = None,
    ) -> None:
        self.ids = ids
        self.arrays = arrays
        self.index: Mapping[str, int] = (
            Positions(ids)
            if isinstance(ids, Strings)
            else {item_id: index for index, item_id in enumerate(ids)}
        )
        self.vectors = arrays["vectors"]
        self.search_index = search_index
        self._moments = arrays["moments"]
        self._popularity = arrays["popularity"]
        self.recent_popularity = self._popularity[-1, :, RECENT_POPULARITY].astype(np.float32)
        self.offered_items = arrays.get(OFFERED)
        self.offered = len(ids if self.offered_items is None else self.offered_items)
        """How many items the release could recommend at its export."""
        self._left_out = np.zeros(len(ids), np.bool_)
        if self.offered_items is not None:
            self._left_out[:] = True
            self._left_out[self.offered_items] = False
        self.attributes = attributes or ItemAttributes(len(ids))
        self.withdrawn = self._left_out
        self.withdrawn_ids: Set[str] = frozenset()
        self.unavailable_ids: set[str] = set()
        """Both have ids that the release lacks too, since those can still come as candidates."""
        self.returned = NO_ITEMS
        """Offered again since the export, so retrieval and the search index lack them."""
        self._index_offered(arrays.get("most_popular_first"))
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
        return cls(ids, arrays, ItemAttributes.open(folder, len(ids)), ItemIndex.open(folder))

    def lookup_arrays(self) -> Arrays:
        order = self.most_popular_first.astype(np.int32)
        return pack_strings(self.ids, "ids") | {"most_popular_first": order}

    def __len__(self) -> int:
        return len(self.available)

    def offered_vectors(self) -> np.ndarray:
        return self.vectors if self.offered_items is None else self.vectors[self.offered_items]

    def popularity_at(self, time: int | None) -> np.ndarray:
        """[items, POPULARITY_FEATURES] as known at `time`; the latest figures without one."""
        if time is None:
            return self._popularity[-1]
        return self._popularity[max(int(self._moments.searchsorted(time, "right")) - 1, 0)]

    def look_up(self, item_ids: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """Indices in the order given, -1 for an unknown id, and the distinct unknown ids."""
        find = self.index.get
        indices = [find(item_id, -1) for item_id in item_ids]
        unknown: list[str] = []
        if -1 in indices:
            pairs = zip(item_ids, indices, strict=True)
            unknown = list(dict.fromkeys(id_ for id_, index in pairs if index < 0))
        return np.array(indices, np.int32), unknown

    def check_rules(self, rules: Rules | None) -> None:
        """Refuse an unknown attribute. The pipeline does not, as it would fail the whole batch."""
        if rules:
            self.attributes.check(condition.attribute for condition in rules)

    def attributes_of(self, item_id: str, names: Iterable[str] | None = None) -> dict[str, Value]:
        """The named attributes that the item has, or all of them. An unknown item has none."""
        item = self.index.get(item_id)
        return {} if item is None else self.attributes.of(item, names)

    def withdraw(self, item_ids: Set[str], only: bool) -> None:
        """`only` says that those withdrawn at the export are offered again, unless listed."""
        self.withdrawn_ids, self.withdrawn = item_ids, self._mask(item_ids)
        if not only:
            self.withdrawn |= self._left_out
        returned = (self._left_out & ~self.withdrawn).nonzero()[0].astype(np.int32)
        if not np.array_equal(returned, self.returned):
            self.returned = returned
            self._index_offered()
        self._update_available()

    def set_unavailable(self, item_ids: Set[str]) -> None:
        self.unavailable_ids = set(item_ids)
        self._update_available()

    def apply_changes(self, changes: Iterable[ItemChange]) -> None:
        """Merge, in order, changes that have passed `check_change`."""
        touched: set[str] = set()
        for change in changes:
            item = self.index.get(change.item_id)
            if change.available is not None:
                self._set_available(change.item_id, item, change.available)
            if change.attributes:
                touched.update(change.attributes)
                for name, value in change.attributes.items():
                    self.attributes.set(item, name, value, change.time)
        if touched:
            self.filters.forget(touched)

    def _set_available(self, item_id: str, item: int | None, available: bool) -> None:
        if available:
            self.unavailable_ids.discard(item_id)
        else:
            self.unavailable_ids.add(item_id)
        if item is not None and not self.withdrawn[item]:
            if not self._left_out[item]:
                self.unavailable_count += int(self.available[item]) - available
            self.available[item] = available

    def _index_offered(self, most_popular_first: np.ndarray | None = None) -> None:
        absent = self._left_out & self.withdrawn
        if most_popular_first is None:
            most_popular_first = np.lexsort((-self.recent_popularity, absent))
        self.most_popular_first = most_popular_first
        """Those that are neither `offered` nor `returned` come last."""
        self.filters = FilterCache(self.attributes, most_popular_first, absent)

    def _update_available(self) -> None:
        self.available = ~(self.withdrawn | self._mask(self.unavailable_ids))
        self.unavailable_count = int(np.count_nonzero(~(self.available | self._left_out)))
        """Of the `offered` items."""

    def _mask(self, item_ids: Iterable[str]) -> np.ndarray:
        mask, find = np.zeros(len(self.ids), np.bool_), self.index.get
        mask[[item for item in map(find, item_ids) if item is not None]] = True
        return mask
