"""Counts that fade with time. They come out the same in whatever order their events arrive."""

from __future__ import annotations

import numpy as np

# Before any event, so that a row of zeros has seen none, and takes no memory until it does.
_ORIGIN = -(2.0**36)


def kept(seconds: np.ndarray | float, half_lives: np.ndarray) -> np.ndarray:
    """What is left after so long, at each half-life: [..., half_lives]."""
    return np.exp2(np.maximum(seconds, 0)[..., None] / -half_lives)


def weights(times: np.ndarray, earlier: np.ndarray, half_lives: np.ndarray) -> np.ndarray:
    """A visitor who comes back only renews the visit at `earlier`, which is NaN for a first one.

    So all of one visitor's events on an item add up to one at most.
    """
    return 1 - np.nan_to_num(kept(times - earlier, half_lives))


class DecayedCounts:
    """Each row holds its counts as of its own latest event."""

    def __init__(self, rows: int, half_lives: np.ndarray, kind: type = np.float64) -> None:
        self.half_lives = half_lives
        self.counts: np.ndarray = np.zeros((rows, len(half_lives)), kind)
        self._latest = np.zeros(rows)

    def add(self, rows: np.ndarray, times: np.ndarray, amounts: np.ndarray) -> None:
        """`amounts` is [events, half_lives]."""
        rows, places = np.unique(rows, return_inverse=True)
        before, times = self._latest[rows], times - _ORIGIN
        latest = before.copy()
        np.maximum.at(latest, places, times)
        amounts = amounts * kept(latest[places] - times, self.half_lives)
        sums = np.column_stack([np.bincount(places, column, len(rows)) for column in amounts.T])
        self.counts[rows] = self.counts[rows] * kept(latest - before, self.half_lives) + sums
        self._latest[rows] = latest

    def at(self, rows: np.ndarray, time: float) -> np.ndarray:
        """A row with a later event stays as it was then."""
        age = time - _ORIGIN - self._latest.take(rows)
        return self.counts.take(rows, axis=0) * kept(age, self.half_lives)

    def used(self, end: int | None = None) -> np.ndarray:
        return self._latest[:end].nonzero()[0]

    def latest(self, rows: np.ndarray) -> np.ndarray:
        return self._latest[rows] + _ORIGIN

    def move(self, row: int, to: int) -> None:
        self.counts[to], self._latest[to] = self.counts[row], self._latest[row]
        self.clear(row)

    def clear(self, rows: np.ndarray | int) -> None:
        self.counts[rows] = self._latest[rows] = 0
