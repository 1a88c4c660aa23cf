"""Dynamic tables as they are served: a memory-mapped base, and the deltas that followed it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import StorageError
from .layers import REMOVED, Layer, scramble


class Found(NamedTuple):
    """What is served for each key. `earned` is negative for a key that has no row."""

    first_order: np.ndarray
    vectors: np.ndarray
    widths: np.ndarray
    earned: np.ndarray


class ServedTables:
    def __init__(self, folders: Sequence[str | Path]) -> None:
        """`folders` are a base and then its deltas, oldest first."""
        if isinstance(folders, (str, Path)):
            folders = [folders]
        self.folders = tuple(Path(folder) for folder in folders)
        if not self.folders:
            raise StorageError("Served tables need a base, and no folder was given.")
        layers = [
            Layer(folder, "delta" if place else "base") for place, folder in enumerate(self.folders)
        ]
        for (older, newer), (first, second) in zip(
            pairwise(layers), pairwise(self.folders), strict=True
        ):
            if newer.manifest.get("previous") != older.manifest["id"]:
                raise StorageError(
                    f"The delta {second} follows {newer.manifest.get('previous')}, but {first} is "
                    f"{older.manifest['id']}. Give its own base and every delta since, in order."
                )
        self._newest_first = layers[::-1]
        self.base_id: str = layers[0].manifest["id"]
        self.id: str = layers[-1].manifest["id"]
        self.widths: tuple[int, ...] = tuple(layers[0].manifest["widths"])
        self._width = max(self.widths)
        self._item = np.dtype(f"V{4 * self._width}")
        self._columns = None
        if min(self.widths) < self._width:
            self._masks = np.arange(self._width) < np.arange(self._width + 1)[:, None]
            self._columns = np.flatnonzero(self._masks[list(self.widths)])

    def __len__(self) -> int:
        return int(self._newest_first[0].manifest["served_rows"])

    def __bool__(self) -> bool:
        return True

    def pooled(
        self, keys: np.ndarray, slot_features: Sequence[int] | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sum each feature's slots of uint64 `keys` [B, slots]. An unknown key adds zeros.

        Returns the first-order weights [B, features] and the vectors [B, sum(widths)].
        """
        firsts, bags = _plan(tuple(slot_features), len(self.widths))
        if keys.dtype != np.uint64 or keys.ndim != 2 or keys.shape[1] != len(slot_features):
            raise ValueError(
                f"keys must be uint64 [B, {len(slot_features)}], not {keys.dtype} {keys.shape}."
            )
        weights, vectors, _ = self._read(keys.ravel())
        weights, vectors = weights.reshape(keys.shape), vectors.reshape(*keys.shape, self._width)
        if firsts is not None:
            slot_weights, slot_vectors = weights, vectors
            weights, vectors = weights.take(firsts, axis=1), vectors.take(firsts, axis=1)
            for feature, slots in bags:
                # Both add in slot order, as training does, and so round alike.
                weights[:, feature] = slot_weights[:, slots].cumsum(axis=1)[:, -1]
                vectors[:, feature] = slot_vectors[:, slots].sum(axis=1)
        vectors = vectors.reshape(len(keys), len(self.widths) * self._width)
        return weights, vectors if self._columns is None else vectors.take(self._columns, axis=1)

    def find(self, keys: np.ndarray) -> Found:
        """The rows of uint64 `keys` [n], with vectors padded to the widest feature."""
        earned = np.full(len(keys), REMOVED, np.float32)
        for layer, places, slots in self._locate(keys):
            earned[places] = layer.earned.take(slots)
        return Found(*self._read(keys), earned)

    def keys(self) -> np.ndarray:
        """Every key that has a row, sorted."""
        layers = self._newest_first
        keys, newest = np.unique(np.concatenate([layer.keys for layer in layers]), True)
        return keys[(np.concatenate([layer.earned for layer in layers])[newest] >= 0) & (keys != 0)]

    def _read(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if len(self._newest_first) == 1:
            [base] = self._newest_first
            slots = base.place(scramble(keys))
            weights, vectors, widths = base.read(slots, base.keys.take(slots) == keys)
        else:
            weights, widths = np.zeros(len(keys), np.float32), np.zeros(len(keys), np.int64)
            vectors = np.zeros((len(keys), self._width), np.float32)
            items = vectors.view(self._item)[:, 0]
            for layer, places, slots in self._locate(keys):
                weights[places], found, widths[places] = layer.read(slots)
                items.put(places, found.view(self._item))
        if self._columns is not None:
            vectors *= self._masks.take(widths, axis=0)
        return weights, vectors, widths

    def _locate(self, keys: np.ndarray) -> Iterator[tuple[Layer, np.ndarray, np.ndarray]]:
        """For each layer, the places of the keys that it is the newest to hold, and their slots."""
        places = keys.nonzero()[0]
        keys = keys.take(places)
        scrambled = scramble(keys)
        for layer in self._newest_first:
            slots = layer.place(scrambled)
            held = layer.keys.take(slots) == keys
            hits = held.nonzero()[0]
            if len(hits) == len(keys):
                yield layer, places, slots
                return
            if len(hits):
                yield layer, places.take(hits), slots.take(hits)
                if layer is not self._newest_first[-1]:
                    rest = (~held).nonzero()[0]
                    keys, scrambled, places = keys[rest], scrambled[rest], places[rest]


@lru_cache(maxsize=16)
def _plan(
    slot_features: tuple[int, ...], features: int
) -> tuple[np.ndarray | None, list[tuple[int, slice]]]:
    """Each feature's first slot (None if that is every slot), and the features with several."""
    if list(slot_features) != sorted(slot_features) or set(slot_features) != set(range(features)):
        raise ValueError(f"slot_features must name features 0 to {features - 1}, in order.")
    edges = np.searchsorted(slot_features, np.arange(features + 1))
    bags = [
        (feature, slice(first, last))
        for feature, (first, last) in enumerate(pairwise(edges.tolist()))
        if last - first > 1
    ]
    return edges[:-1] if bags else None, bags
