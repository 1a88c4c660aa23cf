"""Turns histories into the input of the retrieval model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .arrays import Arrays
from .history import History
from .settings import Gaps

# The last axis of `events`: the item, its time, and the time of the basket that follows it.
ITEM, TIME, NEXT_TIME = range(3)
PADDING = -1


def request_time(history: History, time: int | None, gaps: Gaps | None) -> int | None:
    """The moment that the models take for now; None where they get no times.

    Requests come long after training, or with no time at all, so the gap since the last event is
    held to those that training saw.
    """
    if gaps is None or history.times is None:
        return None
    last = int(history.times[-1])
    if time is None:
        return last + gaps.typical
    return last + min(max(time - last, gaps.shortest), gaps.longest)


def encode(histories: Sequence[History], moments: Sequence[int | None], max_length: int) -> Arrays:
    """`events` [rows, width, 3], padded on the right, and `widths` [rows, 1].

    A history without times has all its times at zero, as some had in training.
    """
    width = min(max(len(history.items) for history in histories), max_length)
    events = np.zeros((len(histories), width, 3), np.int64)
    for row, history, now in zip(events, histories, moments, strict=True):
        items = history.items[-width:]
        length = len(items)
        row[:length, ITEM] = items
        if length < width:
            row[length:, ITEM] = PADDING
        if now is not None and history.times is not None:
            times = history.times[-width:]
            row[:length, TIME] = times
            row[:length, NEXT_TIME] = np.concatenate((times, (now,)))[
                times.searchsorted(times, "right")
            ]
    return {"events": events, "widths": np.full((len(histories), 1), width, np.int64)}
