"""Maps raw events, from a request or from the store, to a history in a release's terms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np

from .catalogue import Catalogue
from .errors import RequestError
from .history import History
from .settings import EventTypes

StoredEvent = tuple[int, int, str, str | None, int]
"""Its time in epoch seconds, when it was received in epoch microseconds, its item, type and id."""

# A shop's own log and the gateway stamp one event at slightly different times.
CLOCK_SLACK = 60
DAY = 86_400


def map_history(
    catalogue: Catalogue,
    event_types: EventTypes | None,
    item_ids: Sequence[str],
    times: Sequence[int | None] | None = None,
    types: Sequence[str | None] | None = None,
) -> History:
    """An event without a time takes its predecessor's, and times settle the order."""
    items, unknown = catalogue.look_up(item_ids)
    seconds = None if times is None else _fill_times(times)
    kinds = None if types is None or event_types is None else _type_codes(types, event_types)
    if not unknown and seconds is None:
        return History(items, None, kinds)
    kept = (items >= 0).nonzero()[0]
    if seconds is not None:
        kept = kept[seconds[kept].argsort(kind="stable")]
        seconds = seconds[kept]
    return History(items[kept], seconds, None if kinds is None else kinds[kept], None, unknown)


def add_stored(
    catalogue: Catalogue,
    event_types: EventTypes | None,
    past: History,
    stored: Sequence[StoredEvent],
    exported: float,
) -> History:
    """Merge stored events, by time, into a snapshot's history. Those that it holds count once.

    `exported` is when the release was made, in epoch seconds. It cannot have learned an event that
    came later, unless that was a replay of its log. Items and types that it lacks are left out.
    """
    if event_types is not None:
        known = {None, *event_types.names}
        stored = [event for event in stored if event[3] in known]
    if not stored:
        return past
    seconds, received, item_ids, names, _ = zip(*sorted(stored, key=itemgetter(0, 1)), strict=True)
    items, unknown = catalogue.look_up(item_ids)
    types = None if event_types is None else _type_codes(names, event_types)
    new = History(items, np.array(seconds, np.int64), types, past.user_attributes, unknown)
    held: Sequence[int] = ()
    if len(past.items) and past.times is None and min(received) < exported * 1e6:
        early = ((np.array(received) < exported * 1e6) & (items >= 0)).nonzero()[0]
        held = early[: held_at_the_end(_keys(past), _keys(new)[early])].tolist()
    elif len(past.items) and past.times is not None and seconds[0] < past.times[-1] + DAY:
        held = _held_in_snapshot(past, new, np.array(received) < exported * 1e6)
    if held or unknown:
        kept = items >= 0
        kept[list(held)] = False
        new = _part(new, kept)
    if not len(past.items):
        return new
    merged = _joined(past, new)
    if merged.times is not None and seconds[0] < merged.times[len(past.items) - 1]:
        return _part(merged, merged.times.argsort(kind="stable"))
    return merged


def _held_in_snapshot(past: History, new: History, early: np.ndarray) -> list[int]:
    assert past.times is not None and new.times is not None
    overlap = slice(int(past.times.searchsorted(new.times[0] - DAY)), None)
    logged: dict[int, list[int]] = defaultdict(list)
    for key, time in zip(_keys(past)[overlap].tolist(), past.times[overlap].tolist(), strict=True):
        logged[key].append(time)
    events = zip(_keys(new).tolist(), new.times.tolist(), early.tolist(), strict=True)
    return held_by_time(logged, events)


def held_by_time(
    logged: dict[int, list[int]], events: Iterable[tuple[int, int, bool]]
) -> list[int]:
    """The places of the events that pair with a logged one of the same key, each with its own.

    Both are in order of time. An event is its key, its time, and whether it is early enough for
    another clock to have logged it. A logged midnight stands for any time of that date.
    """
    waiting = {key: times[::-1] for key, times in logged.items()}
    held = []
    for place, (key, time, is_early) in enumerate(events):
        times = waiting.get(key, [])
        while times and times[-1] + (CLOCK_SLACK if times[-1] % DAY else DAY - 1) < time:
            times.pop()
        if not times:
            continue
        if is_early and times[-1] <= time + (CLOCK_SLACK if times[-1] % DAY else 0):
            times.pop()
            held.append(place)
        elif time in times:
            times.remove(time)
            held.append(place)
    return held


def held_at_the_end(logged: np.ndarray, stored: np.ndarray) -> int:
    """With no times to go by: the length of the longest run of first keys that ends the log."""
    for count in ((stored == logged[-1]).nonzero()[0][::-1] + 1).tolist():
        # A log that covers only the latest weeks may begin after the store does.
        length = min(count, len(logged))
        if stored[count - length] == logged[-length] and np.array_equal(
            stored[count - length : count], logged[-length:]
        ):
            return count
    return 0


def _keys(history: History) -> np.ndarray:
    keys = history.items.astype(np.int64) << 8
    return keys if history.types is None else keys | history.types


def _part(history: History, events: np.ndarray) -> History:
    times = None if history.times is None else history.times[events]
    types = None if history.types is None else history.types[events]
    attributes, unknown = history.user_attributes, history.unknown_items
    return History(history.items[events], times, types, attributes, unknown)


def _joined(past: History, new: History) -> History:
    times, types = (
        None if earlier is None or later is None else np.concatenate((earlier, later))
        for earlier, later in ((past.times, new.times), (past.types, new.types))
    )
    items = np.concatenate((past.items, new.items))
    return History(items, times, types, past.user_attributes, new.unknown_items)


def _fill_times(times: Sequence[int | None]) -> np.ndarray | None:
    latest = next((time for time in times if time is not None), None)
    if latest is None:
        return None
    return np.array([latest if time is None else (latest := time) for time in times], np.int64)


def _type_codes(types: Sequence[str | None], event_types: EventTypes) -> np.ndarray:
    codes: dict[str | None, int] = {name: code for code, name in enumerate(event_types.names)}
    codes[None] = 0
    try:
        return np.array([codes[name] for name in types], np.uint8)
    except KeyError as error:
        raise RequestError(
            f"{error.args[0]!r} is not an event type of this release, which knows "
            f"{', '.join(event_types.names)}."
        ) from None
