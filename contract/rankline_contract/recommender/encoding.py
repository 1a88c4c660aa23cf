"""Turns histories into the input of the retrieval model."""

from __future__ import annotations

from collections.abc import Sequence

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


def encode(
    queries: Sequence[Query], settings: Settings, least: int = 0, width: int | None = None
) -> Arrays:
    """`events` [rows, width, 5], padded on the right, and `sizes` [rows, 2].

    Each row asks for its query's k items, or `least` if that is more. A history without times has
    all its times at zero, as some had in training.
    """
    width = width or min(max([len(query.history.items) for query in queries]), settings.max_length)
    events = np.zeros((len(queries), width, EVENT_FIELDS), np.int64)
    sizes = []
    for place, query in enumerate(queries):
        history = query.history
        items = history.items[-width:]
        row = events[place, : len(items)]
        row[:, ITEM] = items
        if len(items) < width:
            events[place, len(items) :, ITEM] = PADDING
        now = request_time(history, query.time, settings.gaps)
        if now is not None and history.times is not None:
            times = row[:, TIME] = history.times[-width:]
            following = times.searchsorted(times, "right") if settings.baskets else slice(1, None)
            row[:, NEXT_TIME] = np.concatenate((times, (now,)))[following]
        if history.types is not None:
            row[:, TYPE] = history.types[-width:]
        filtered_later = len(query.exclude) + len(history.disliked)
        if settings.excludes_seen(query):
            types = settings.event_types
            if types is not None:
                row[:, HIDE] = np.take(types.seen, row[:, TYPE])
            else:
                row[:, HIDE] = 1 if history.browsed is None else ~history.browsed[-width:]
            filtered_later += len(history.items) - len(items)
        sizes.append((width, max(query.k, least) + min(filtered_later, _SPARE_ITEMS)))
    return {"events": events, "sizes": np.array(sizes, np.int64)}


def user_attributes(queries: Sequence[Query], settings: Settings) -> np.ndarray:
    # A tensor cannot be empty in Triton, so there is always one attribute.
    codes = np.zeros((len(queries), max(settings.user_attributes, 1)), np.int32)
    for row, query in enumerate(queries):
        if query.history.user_attributes is not None:
            codes[row, : settings.user_attributes] = query.history.user_attributes
    return codes
