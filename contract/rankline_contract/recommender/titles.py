"""Titles that were written at export, for each cluster of users. A request only looks them up."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..base.arrays import map_arrays
from ..base.files import read_versioned_json
from ..catalogue.items import Catalogue

TITLES_FILE, CLUSTERS_FILE = "titles.json", "clusters.safetensors"
FORMAT_VERSION = 1


class Titles:
    """A release that was exported without `--titles` has only the items' own."""

    def __init__(self, folder: Path, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._written: list[dict[str, str]] = []
        if (folder / TITLES_FILE).exists():
            content = read_versioned_json(folder / TITLES_FILE, FORMAT_VERSION)
            self._written, self._sources = content["titles"], content["attributes"]
            arrays = map_arrays(folder / CLUSTERS_FILE)
            self._affinities, self._recency = arrays["affinities"], arrays["recency"]

    def cluster_of(self, history: np.ndarray) -> int | None:
        """None if no item of the history has text."""
        if not self._written:
            return None
        items = history[-len(self._recency) :]
        # The last row is zeros, for the items that have joined since.
        rows = self._affinities.take(items, axis=0, mode="clip")
        scores = self._recency[len(self._recency) - len(items) :] @ rows
        return int(scores.argmax()) if scores.any() else None

    def of(self, item_ids: Sequence[str], history: np.ndarray) -> list[str | None]:
        """An item whose text has changed gets its own title, since the written one may be false."""
        catalogue, cluster = self._catalogue, self.cluster_of(history)
        attributes, written = (
            catalogue.attributes,
            {} if cluster is None else self._written[cluster],
        )
        titles: list[str | None] = []
        for item_id in item_ids:
            if (item := catalogue.index.get(item_id)) is None:
                titles.append(None)
            elif item_id in written and not attributes.has_changed(item, self._sources):
                titles.append(written[item_id])
            else:
                titles.append(attributes.title_of(item))
        return titles
