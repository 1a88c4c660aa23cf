"""Turns histories into the input of the retrieval model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base.arrays import Arrays
from .history import History
from .query import Query
from .settings import Gaps, Settings

# The last axis of `events`: the item, its time, the time of the step after it, its type, and
# whether to keep the item out of the results.
ITEM, TIME, NEXT_TIME, TYPE, HIDE = range(5)
EVENT_FIELDS = 5
PADDING = -1
# The last axis of `sizes`: the row's events, padding included, and how many items it wants.
WIDTH, WANTED = range(2)
# Room for what is filtered after the model. Past it, the whole catalogue is scored again.
_SPARE_ITEMS = 64


def request_time(history: History, time: int | None, gaps: Gaps | None) -> int | None:
    """The moment that the models take for now; None where they get no times.

    Requests come long after training. Past the gaps that it saw, the models do better with no
    times, as they were also trained, than with the longest gap.
    """
    if gaps is None or history.times is None:
        return None
    last = int(history.times[-1])
    if time is None:
        return last + gaps.typical
    return None if time - last > gaps.longest else max(time, last + gaps.shortest)


class EncodedHistory(NamedTuple):
    events: np.ndarray
    """[events, 5]"""
    wanted: int


def encode_history(query: Query, settings: Settings, least: int = 0) -> EncodedHistory:
    """It asks for the query's k items, or `least` if that is more.

    A history without times has all its times at zero, as some had in training.
    """
    history, latest = query.history, slice(-settings.max_length, None)
    items = history.items[latest]
    events = np.zeros((len(items), EVENT_FIELDS), np.int64)
    events[:, ITEM] = items
    now = request_time(history, query.time, settings.gaps)
    if now is not None and history.times is not None:
        times = events[:, TIME] = history.times[latest]
        following = times.searchsorted(times, "right") if settings.baskets else slice(1, None)
        events[:, NEXT_TIME] = np.concatenate((times, (now,)))[following]
    if history.types is not None:
        events[:, TYPE] = history.types[latest]
    filtered_later = len(query.exclude) + len(history.disliked)
    if settings.excludes_seen(query):
        if (types := settings.event_types) is not None:
            events[:, HIDE] = np.take(types.seen, events[:, TYPE])
        else:
            events[:, HIDE] = 1 if history.browsed is None else ~history.browsed[latest]
        filtered_later += len(history.items) - len(items)
    return EncodedHistory(events, max(query.k, least) + min(filtered_later, _SPARE_ITEMS))


def padded(histories: Sequence[EncodedHistory], width: int | None = None) -> Arrays:
    """`events` [rows, width, 5], padded on the right, and `sizes` [rows, 2]."""
    width = width or max([len(history.events) for history in histories])
    events = np.zeros((len(histories), width, EVENT_FIELDS), np.int64)
    events[:, :, ITEM] = PADDING
    for row, history in enumerate(histories):
        events[row, : len(history.events)] = history.events
    sizes = [(width, history.wanted) for history in histories]
    return {"events": events, "sizes": np.array(sizes, np.int64)}


def encode(
    queries: Sequence[Query], settings: Settings, least: int = 0, width: int | None = None
) -> Arrays:
    return padded([encode_history(query, settings, least) for query in queries], width)


def user_attributes(queries: Sequence[Query], settings: Settings) -> np.ndarray:
    # A tensor cannot be empty in Triton, so there is always one attribute.
    codes = np.zeros((len(queries), max(settings.user_attributes, 1)), np.int32)
    for row, query in enumerate(queries):
        if query.history.user_attributes is not None:
            codes[row, : settings.user_attributes] = query.history.user_attributes
    return codes
