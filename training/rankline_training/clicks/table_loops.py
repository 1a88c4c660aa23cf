"""A static table's look-up and update on a CPU, where PyTorch's sparse path sorts every batch."""

from __future__ import annotations

import numpy as np
from numba import njit

_FAST = {"contract", "reassoc"}


@njit(cache=True, nogil=True, fastmath=_FAST)
def look_up(
    vectors: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    slot_features: np.ndarray,
    pooled: np.ndarray,
    first_order: np.ndarray,
) -> None:
    """Add the `rows` [batch, slots] to `pooled` [batch, features, width] and `first_order`."""
    for sample in range(rows.shape[0]):
        for slot in range(rows.shape[1]):
            row, feature = rows[sample, slot], slot_features[slot]
            first_order[sample, feature] += weights[row]
            for column in range(vectors.shape[1]):
                pooled[sample, feature, column] += vectors[row, column]


@njit(cache=True, nogil=True, fastmath=_FAST)
def sum_by_row(
    rows: np.ndarray, slot_features: np.ndarray, pooled: np.ndarray, first_order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The batch's distinct rows but the padding, and the sums of their two gradients."""
    size = 16
    while size < 2 * rows.size:
        size *= 2
    places = np.full(size, -1, np.int32)
    distinct, found = np.empty(rows.size, np.int32), 0
    vector_sums = np.empty((rows.size, pooled.shape[2]), np.float32)
    weight_sums = np.zeros((rows.size, 1), np.float32)
    for sample in range(rows.shape[0]):
        for slot in range(rows.shape[1]):
            row, feature = rows[sample, slot], slot_features[slot]
            if row == 0:
                continue
            probe = (np.int64(row) * 2_654_435_761 >> 8) & (size - 1)
            while places[probe] >= 0 and distinct[places[probe]] != row:
                probe = (probe + 1) & (size - 1)
            if places[probe] < 0:
                places[probe], distinct[found] = found, row
                for column in range(pooled.shape[2]):
                    vector_sums[found, column] = 0
                found += 1
            place = places[probe]
            weight_sums[place, 0] += first_order[sample, feature, 0]
            for column in range(pooled.shape[2]):
                vector_sums[place, column] += pooled[sample, feature, column]
    return distinct[:found], vector_sums[:found], weight_sums[:found]


@njit(cache=True, nogil=True, fastmath=_FAST)
def adagrad(
    table: np.ndarray,
    squares: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    scale: float,
    rate: float,
) -> None:
    """Row-wise Adagrad on distinct `rows`, whose gradients are `scale` times `sums`."""
    width = table.shape[1]
    for place, row in enumerate(rows):
        total = np.float32(0)
        for column in range(width):
            total += sums[place, column] * sums[place, column]
        squares[row] += total * scale * scale / width
        step = np.float32(rate * scale / np.sqrt(squares[row]))
        for column in range(width):
            table[row, column] -= step * sums[place, column]
