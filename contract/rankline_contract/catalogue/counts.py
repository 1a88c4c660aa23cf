"""Each item's visitors at several half-lives: those of a release, and those that came since."""

from __future__ import annotations

import math

import numpy as np

from ..base.arrays import Arrays
from .decay import DecayedCounts, kept, weights
from .trends import ALL_TIME, RECENT, REPEAT_RATE, Transitions, Trends

SEVERAL_VISITORS = 3
_DAY = 86_400
# A log without times says nothing of its pace.
UNTIMED_HALF_LIVES = np.array([2, 7, np.inf, 28, 90]) * _DAY
_ROUNDING = 1e-9
# Down to this share of the log's traffic, its counts fade by the clock.
_QUIET_SHARE = 0.25
# Counts that are older by this share of a half-life list nearly the same items.
_STILL_FRESH = 1 / 64


def half_lives_around(recent: float, span: float) -> np.ndarray:
    """In the order of the popularity table's columns."""
    return np.array([recent / 4, recent, np.inf, recent * 4, span / 16])


def stored_counts(arrays: Arrays, timed: bool) -> Arrays:
    """A catalogue's arrays. One of release 3 or older has only a table to tell its counts from."""
    if "counts" in arrays:
        return arrays
    first, end = arrays["moments"][[0, -1]].tolist()
    span, table = max(end - first, 1), arrays["popularity"][-1].astype(np.float64)
    relative = np.expm1(table[:, [0, RECENT, ALL_TIME, ALL_TIME, RECENT]]) / 10
    # The rarest item is taken to have had one event, and the traffic to have been even.
    average = 1 / relative[:, ALL_TIME].min(where=relative[:, ALL_TIME] > 0, initial=1)
    half_lives = half_lives_around(span / 16, span)
    return arrays | {
        "counts": relative * average * np.minimum(half_lives / span / math.log(2), 1),
        "half_lives": half_lives if timed else UNTIMED_HALF_LIVES,
        "counts_time": np.array([end, end + 2 * _DAY] if timed else [np.nan, np.inf]),
        "counted_items": np.array([round(relative[:, ALL_TIME].sum())]),
    }


class Counts:
    """The release's counts stay apart from later ones, so that workers share them."""

    def __init__(self, arrays: Arrays, rows: int, untimed_end: float = 0) -> None:
        """Later events may go to `rows` rows. A log without times is taken to end at that time."""
        self.half_lives, self.settled = arrays["half_lives"], arrays["counts"]
        self.time = float(np.nan_to_num(arrays["counts_time"][0], nan=untimed_end))
        """That of the settled counts."""
        self.later = DecayedCounts(rows, self.half_lives)
        self.transitions = Transitions.stored(arrays)
        self.repeat_rates = arrays["popularity"][-1, :, REPEAT_RATE]
        self._items = int(arrays["counted_items"][0])
        self._slowest = np.where(np.isinf(self.half_lives), 0, self.half_lives).argmax()

    @property
    def fresh_seconds(self) -> float:
        return float(self.half_lives[RECENT] * _STILL_FRESH)

    def add(self, rows: np.ndarray, times: np.ndarray, earlier: np.ndarray) -> None:
        """`earlier` is when the same visitor last came to the same item, or NaN."""
        self.later.add(rows, times, weights(times, earlier, self.half_lives))

    def settle(self, time: float) -> None:
        """Make the later events part of the release's."""
        rows = self.later.used()
        counts = self.settled * kept(time - self.time, self.half_lives)
        counts[rows] += self.later.at(rows, time)
        self.settled, self.time = counts, time
        self.later.clear(rows)

    def trends(self, size: int) -> Trends:
        """Of the first `size` rows, as of the newest events.

        Each item's latest visitor waits for the next before counting, so nobody lifts an item
        alone. Nor does one event after a long silence make all the others old: time moves on with
        the items that have several visitors.
        """
        rows = self.later.used(size)
        others, latest = self.later.counts[rows] - 1, self.later.latest(rows)
        others[others < _ROUNDING] = 0
        is_busy = others[:, self._slowest] > SEVERAL_VISITORS - 1.5
        time = latest[is_busy].max(initial=self.time)
        counts = np.zeros((size, len(self.half_lives)))
        counts[: len(self.settled)] = self.settled * self._left(time, others[:, ALL_TIME].sum())
        counts[rows] += others * kept(time - latest, self.half_lives)
        # Relative to the average item, so that a quiet night and a busy season look alike.
        counts /= np.maximum(counts.sum(0) / (10 * self._items), 1e-300)
        table = np.insert(np.log1p(counts, dtype=np.float32), REPEAT_RATE, 0, axis=1)
        table[: len(self.repeat_rates), REPEAT_RATE] = self.repeat_rates
        return Trends(table.astype(np.float16), self.transitions, time)

    def _left(self, time: float, visits: float) -> np.ndarray:
        """The share of the settled counts that remains, at each half-life.

        They fade only as visits replace them. Otherwise, after a log that ended long ago, the
        first few visitors would be all that is popular.
        """
        replaced = visits / np.maximum(self.settled.sum(0) * _QUIET_SHARE, 1)
        return np.maximum(kept(time - self.time, self.half_lives), np.exp(-replaced))
