"""A static table's look-up and update on a CPU, where PyTorch's sparse path sorts every batch."""

from __future__ import annotations

import numpy as np
from numba import njit, uint64

from rankline_training.tables.compiled import AHEAD, add_run, kernel, prefetch, spread


@kernel
def look_up(
    vectors: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    slot_features: np.ndarray,
    pooled: np.ndarray,
    first_order: np.ndarray,
) -> None:
    """Add the `rows` [batch, slots] to `pooled` [batch, features, width] and `first_order`."""
    features, width = pooled.shape[1], pooled.shape[2]
    for sample in range(len(rows)):
        for slot in range(rows.shape[1]):
            coming = rows[min(sample + 1, len(rows) - 1), slot]
            prefetch(vectors, coming)
            prefetch(weights, coming)
            row, feature = np.int64(rows[sample, slot]), slot_features[slot]
            for label in range(weights.shape[1]):
                first_order[sample, feature, label] += weights[row, label]
            add_run(pooled, (sample * features + feature) * width, vectors, row * width, width)


def sum_by_row(
    rows: np.ndarray, slot_features: np.ndarray, pooled: np.ndarray, first_order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The batch's distinct rows but the padding, and the sums of their two gradients."""
    places = np.full(2 << rows.size.bit_length(), -1, np.int32)
    distinct = np.empty(rows.size, np.int32)
    weight_sums = np.zeros((rows.size, first_order.shape[2]), np.float32)
    vector_sums = np.empty((rows.size, pooled.shape[2]), np.float32)
    given = map(np.ascontiguousarray, (rows, slot_features, pooled, first_order))
    found = _sum_by_row(*given, places, distinct, vector_sums, weight_sums)
    return distinct[:found], vector_sums[:found], weight_sums[:found]


@kernel
def _sum_by_row(
    rows: np.ndarray,
    slot_features: np.ndarray,
    pooled: np.ndarray,
    first_order: np.ndarray,
    places: np.ndarray,
    distinct: np.ndarray,
    vector_sums: np.ndarray,
    weight_sums: np.ndarray,
) -> int:
    features, width, found, last = pooled.shape[1], pooled.shape[2], 0, len(places) - 1
    for sample in range(len(rows)):
        for slot in range(rows.shape[1]):
            row, feature = rows[sample, slot], slot_features[slot]
            if row == 0:
                continue
            probe = np.int64(spread(uint64(row)) >> uint64(32)) & last
            while places[probe] >= 0 and distinct[places[probe]] != row:
                probe = (probe + 1) & last
            if places[probe] < 0:
                places[probe], distinct[found] = found, row
                for column in range(width):
                    vector_sums[found, column] = 0
                found += 1
            place = np.int64(places[probe])
            for label in range(first_order.shape[2]):
                weight_sums[place, label] += first_order[sample, feature, label]
            add_run(
                vector_sums, place * width, pooled, (sample * features + feature) * width, width
            )
    return found


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
def adagrad(
    table: np.ndarray,
    squares: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    scale: float,
    rate: float,
) -> None:
    """Row-wise Adagrad on distinct `rows`, whose gradients are `scale` times `sums`."""
    width = uint64(table.shape[1])
    for signed in range(len(rows)):
        place, row = uint64(signed), uint64(rows[signed])
        coming = rows[min(signed + AHEAD, len(rows) - 1)]
        prefetch(table, coming)
        prefetch(squares, coming)
        total = np.float32(0)
        for column in range(width):
            total += sums[place, column] * sums[place, column]
        squares[row] += total * scale * scale / width
        step = np.float32(rate * scale / np.sqrt(squares[row]))
        for column in range(width):
            table[row, column] -= step * sums[place, column]
