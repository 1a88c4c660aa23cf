"""Turns histories into the input of the retrieval model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .arrays import Arrays
from .history import History
from .query import Query
from .settings import Gaps, Settings

# The last axis of `events`: the item, its time, the time of the step after it, and its type.
ITEM, TIME, NEXT_TIME, TYPE = range(4)
EVENT_FIELDS = 4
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


def encode(queries: Sequence[Query], settings: Settings, width: int | None = None) -> Arrays:
    """`events` [rows, width, 4], padded on the right, and `widths` [rows, 1].

    A history without times has all its times at zero, as some had in training.
    """
    width = width or min(max(len(query.history.items) for query in queries), settings.max_length)
    events = np.zeros((len(queries), width, EVENT_FIELDS), np.int64)
    for row, query in zip(events, queries, strict=True):
        history = query.history
        now = request_time(history, query.time, settings.gaps)
        items = history.items[-width:]
        length = len(items)
        row[:length, ITEM] = items
        if length < width:
            row[length:, ITEM] = PADDING
        if now is not None and history.times is not None:
            times = history.times[-width:]
            row[:length, TIME] = times
            following = times.searchsorted(times, "right") if settings.baskets else slice(1, None)
            row[:length, NEXT_TIME] = np.concatenate((times, (now,)))[following]
        if history.types is not None:
            row[:length, TYPE] = history.types[-width:]
    return {"events": events, "widths": np.full((len(queries), 1), width, np.int64)}


def user_attributes(queries: Sequence[Query], settings: Settings) -> np.ndarray:
    # A tensor cannot be empty in Triton, so there is always one attribute.
    codes = np.zeros((len(queries), max(settings.user_attributes, 1)), np.int32)
    for row, query in zip(codes, queries, strict=True):
        if query.history.user_attributes is not None:
            row[: settings.user_attributes] = query.history.user_attributes
    return codes
