"""The items of a release: their ids, vectors and popularity over time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .arrays import Arrays, map_arrays
from .files import read_json

IDS_FILE = "items.json"
ARRAYS_FILE = "catalogue.safetensors"

# The last axis of the popularity table.
POPULARITY_FEATURES = ("trending", "recent_popularity", "popularity", "item_repeat_rate")
RECENT_POPULARITY = POPULARITY_FEATURES.index("recent_popularity")


class Catalogue:
    """`popularity[m]` describes the events strictly before `moments[m]`."""

    def __init__(self, ids: Sequence[str], arrays: Arrays) -> None:
        self.ids = ids
        self.arrays = arrays
        self.index = {item_id: index for index, item_id in enumerate(ids)}
        self.vectors = arrays["vectors"]
        self._moments = arrays["moments"]
        self._popularity = arrays["popularity"]
        self.recent_popularity = self._popularity[-1, :, RECENT_POPULARITY].astype(np.float32)
        self.most_popular_first = np.argsort(-self.recent_popularity, kind="stable")

    @classmethod
    def open(cls, folder: Path) -> Catalogue:
        return cls(read_json(folder / IDS_FILE), map_arrays(folder / ARRAYS_FILE))

    def __len__(self) -> int:
        return len(self.ids)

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
            unknown = list(dict.fromkeys(id_ for id_ in item_ids if id_ not in self.index))
        return np.array(indices, np.int32), unknown
