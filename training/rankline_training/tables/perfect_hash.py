"""Lays rows out as `rankline_contract.served_tables.layers.Layer` reads them.

Keys fall into small buckets. Largest first, each bucket tries multipliers until one sends all its
keys to free slots.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import uint64

from rankline_contract.errors import StorageError
from rankline_contract.served_tables.layers import scramble

from .compiled import copy_runs, kernel, spread
from .rows import Rows, starts_of

_LOAD = 0.9


def lay_out(rows: Rows, widest: int) -> dict[str, np.ndarray]:
    multipliers, slots, size = _place(rows["key"])
    arrays = {"multipliers": multipliers}
    names = {"keys": "key", "first_order": "first_order", "earned": "earned", "sizes": "size"}
    for name, column in names.items():
        arrays[name] = np.zeros(size, rows[column].dtype)
        arrays[name][slots] = rows[column]
    # The zeros in front serve for rows with no vector, and those behind pad the last row.
    starts = np.concatenate([[widest], arrays.pop("sizes")]).cumsum(dtype=np.int64)
    vectors = np.zeros(starts[-1] + widest, np.float32)
    copy_runs(rows.values, starts_of(rows["size"]), vectors, starts[slots], rows["size"])
    return arrays | {"starts": starts, "vectors": vectors}


def _place(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    size, bits = int(len(keys) / _LOAD) + 8, max((len(keys) // 4).bit_length(), 1)
    scrambled = scramble(keys)
    order = scrambled.argsort()
    scrambled = scrambled[order]
    if np.any(scrambled[1:] == scrambled[:-1]):
        raise StorageError("The tables are damaged: they hold a key twice.")
    counts = np.bincount((scrambled >> np.uint64(64 - bits)).view(np.int64), minlength=1 << bits)
    buckets = np.argsort(-counts.astype(np.int16), kind="stable")
    multipliers, placed = np.zeros(1 << bits, np.uint64), np.empty(len(keys), np.int64)
    _search(
        scrambled, buckets, starts_of(counts), counts, np.zeros(size, bool), multipliers, placed
    )
    slots = np.empty_like(placed)
    slots[order] = placed
    return multipliers, slots, size


@kernel
def _search(
    scrambled: Any, buckets: Any, starts: Any, counts: Any, taken: Any, multipliers: Any, slots: Any
) -> None:
    size, attempt = uint64(len(taken)), uint64(0)
    for bucket in buckets:
        start = place = starts[bucket]
        while place < start + counts[bucket]:
            if place == start:
                attempt += uint64(1)
                multipliers[bucket] = spread(attempt) | uint64(1)
            slot = (((scrambled[place] * multipliers[bucket]) >> uint64(32)) * size) >> uint64(32)
            if taken[slot]:
                for undone in range(start, place):
                    taken[slots[undone]] = False
                place = start
            else:
                taken[slot], slots[place] = True, slot
                place += 1
