"""Maps raw events, from a request or from the store, to a history in a release's terms."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np

from ..catalogue.items import Catalogue
from ..errors import RequestError
from .event_types import UNTYPED, EventTypes, Meaning, like_the_log, meaning
from .history import LOCAL, ZONE_REACH, History
from .matching import DAY, Logged, Sought, held_at_the_end

StoredEvent = tuple[int, int, str, str | None, int]
"""Its time in epoch seconds, its receipt in epoch microseconds, its item, its type and its id."""

# In place of a type's code, for an event that the models do not read.
_UNKNOWN, _REMOVAL, _DISLIKE = -1, -2, -3


def map_history(
    catalogue: Catalogue,
    event_types: EventTypes | None,
    item_ids: Sequence[str],
    times: Sequence[int | None] | None = None,
    types: Sequence[str | None] | None = None,
    posted_types: Collection[str] = (),
) -> History:
    """An event without a time takes its predecessor's, and times settle the order."""
    items, unknown = catalogue.look_up(item_ids)
    seconds = None if times is None else _fill_times(times)
    history = History(items, seconds, unknown_items=unknown)
    if types is None and seconds is None and not unknown:
        return history
    kept = items >= 0
    if types is not None:
        codes = _type_codes(types, event_types, posted_types)
        if event_types and event_types.names[0] != UNTYPED and _UNKNOWN in codes:
            raise RequestError(
                f"{types[codes.tolist().index(_UNKNOWN)]!r} is not an event type of this release, "
                f"which knows {', '.join(event_types.names)}."
            )
        kept &= _give_types(history, codes, event_types)
    events = kept.nonzero()[0]
    return history.part(
        events if seconds is None else events[seconds[events].argsort(kind="stable")]
    )


def add_stored(
    catalogue: Catalogue,
    event_types: EventTypes | None,
    past: History,
    stored: Sequence[StoredEvent],
    exported: float,
    posted_types: Collection[str] = (),
) -> History:
    """Merge stored events, by time, into a snapshot's history. Those that it holds count once.

    `exported` is when the release was made, in epoch seconds. It cannot have learned an event that
    came later, unless that was a replay of its log. Items and types that it lacks are left out.
    """
    if past.ids is not None:
        learned = set(past.ids.tolist())
        stored = [event for event in stored if event[4] not in learned]
    if not stored:
        return past
    seconds, received, item_ids, names, _ = zip(*sorted(stored, key=itemgetter(0, 1)), strict=True)
    items, unknown = catalogue.look_up(item_ids)
    new = History(items, np.array(seconds, np.int64), None, past.user_attributes, unknown)
    codes = _type_codes(names, event_types, posted_types)
    kept = (items >= 0) & _give_types(new, codes, event_types)
    if len(past.disliked):
        new.disliked = np.concatenate((past.disliked, new.disliked))
    if len(past.items):
        early = np.array(received) < exported * 1e6
        kept[_held(past, new, event_types, kept, early, exported)] = False
    if not kept.all():
        new = new.part(kept)
    if not len(past.items):
        return new
    merged = _joined(past, new)
    if merged.times is not None and seconds[0] < merged.times[len(past.items) - 1]:
        return merged.part(merged.times.argsort(kind="stable"))
    return merged


def add_basket(past: History, basket: History, event_types: EventTypes | None) -> History:
    """As events of the request's time, which are of the cart's type or a view's if there is one."""
    if event_types is not None:
        meanings = list(map(meaning, event_types.names))
        kinds = (meanings.index(m) for m in (Meaning.CART, Meaning.VIEW) if m in meanings)
        basket.types = np.full(len(basket.items), next(kinds, 0), np.uint8)
        if past.types is None:
            past = replace(past, types=np.zeros(len(past.items), np.uint8))
    if not len(past.items):
        past = replace(past, times=np.empty(0, np.int64))
    elif past.times is not None and basket.times is not None:
        basket.times = basket.times.clip(past.times[-1])
    merged = _joined(past, basket)
    browsed = None if past.browsed is None else np.pad(past.browsed, (0, len(basket.items)))
    return replace(
        merged, unknown_items=past.unknown_items, disliked=past.disliked, browsed=browsed
    )


def stored_dislikes(catalogue: Catalogue, stored: Sequence[StoredEvent]) -> np.ndarray:
    ids = [event[2] for event in stored if event[3] and meaning(event[3]) is Meaning.DISLIKE]
    items = catalogue.look_up(ids)[0]
    return items[items >= 0]


def unlearned_types(
    names: Collection[str], event_types: EventTypes | None, posted_types: Collection[str]
) -> list[str]:
    """Those that the release's models cannot tell apart, or do not read, until they learn them."""
    known = like_the_log({*names, *posted_types}) if event_types is None else event_types.names
    return [name for name in names if name not in known]


def predicted_types(
    names: Collection[str | None], event_types: EventTypes | None, posted_types: Collection[str]
) -> set[str | None]:
    """Those whose events make an item popular. An event with no type always does."""
    codes = _type_codes(list(names), event_types, posted_types).tolist()
    targets = [True, False] if event_types is None else event_types.targets
    return {name for name, code in zip(names, codes, strict=True) if code >= 0 and targets[code]}


def last_visits(history: History, event_types: EventTypes | None) -> dict[int, int]:
    """The time of the latest event of a predicted type on each item."""
    if history.times is None:
        return {}
    if event_types is not None and history.types is not None:
        history = history.part(np.take(event_types.targets, history.types))
    assert history.times is not None
    return dict(zip(history.items.tolist(), history.times.tolist(), strict=True))


def _type_codes(
    types: Sequence[str | None], event_types: EventTypes | None, posted_types: Collection[str]
) -> np.ndarray:
    """For a release without types, 0 is an event like those of its log, and 1 any other."""
    names = set(filter(None, types))
    if not names:
        return np.zeros(len(types), np.int16)
    others = unlearned_types(names, event_types, posted_types)

    def code(name: str) -> int:
        if (found := meaning(name)) in (Meaning.DISLIKE, Meaning.REMOVAL):
            return _DISLIKE if found is Meaning.DISLIKE else _REMOVAL
        if event_types is None:
            return int(name in others)
        if name not in others:
            return event_types.names.index(name)
        return 0 if found is Meaning.PURCHASE and event_types.names[0] == UNTYPED else _UNKNOWN

    codes: dict[str | None, int] = {name: code(name) for name in names}
    return np.array([codes.get(name, 0) for name in types], np.int16)


def _give_types(history: History, codes: np.ndarray, event_types: EventTypes | None) -> np.ndarray:
    """Returns whether the models read each event."""
    if event_types is not None:
        history.types = codes.astype(np.uint8)
    elif 1 in codes:
        history.browsed = codes == 1
    if _DISLIKE in codes:
        history.disliked = history.items[(codes == _DISLIKE) & (history.items >= 0)]
    return codes >= 0


def _held(
    past: History,
    new: History,
    event_types: EventTypes | None,
    kept: np.ndarray,
    early: np.ndarray,
    exported: float,
) -> list[int]:
    """The places of the new events that the user's own log had too."""
    assert new.times is not None
    if past.times is None:
        if not early.any() or (past.ids is not None and past.ids.any()):
            return []
        logged, keys = _keys(past, event_types), _keys(new, event_types)
        places = (kept & early & np.isin(keys & 255, logged & 255)).nonzero()[0]
        return places[: held_at_the_end(logged, keys[places])].tolist()
    reach = DAY + ZONE_REACH
    if new.times[0] >= past.times[-1] + reach:
        return []
    own = past.times > new.times[0] - reach
    own = (own if past.ids is None else own & (past.ids == 0)).nonzero()[0]
    if not len(own):
        return []
    times = past.times[own].tolist()
    log = Logged(zip(range(len(own)), _keys(past, event_types)[own].tolist(), times, strict=True))
    places = (kept & (new.times < times[-1] + reach)).nonzero()[0]
    fields = (field[places].tolist() for field in (_keys(new, event_types), new.times, early))
    sought = list(map(Sought, places.tolist(), *fields))
    if past.origins is not None and LOCAL in past.origins[own]:
        log.pair_across_zones([event for event in sought if event.time <= exported], least=1)
    log.pair(sought)
    return list(log.pairs)


def _keys(history: History, event_types: EventTypes | None) -> np.ndarray:
    """Equal for the logged and the posted copy of an event."""
    keys = history.items.astype(np.int64) << 8
    if history.browsed is not None:
        return keys | history.browsed
    if history.types is None or event_types is None:
        return keys
    if event_types.names[0] == UNTYPED:
        return keys | np.where(np.take(event_types.targets, history.types), 0, history.types)
    return keys | history.types


def _joined(past: History, new: History) -> History:
    times, types = (
        None if earlier is None or later is None else np.concatenate((earlier, later))
        for earlier, later in ((past.times, new.times), (past.types, new.types))
    )
    browsed = None if new.browsed is None else np.pad(new.browsed, (len(past.items), 0))
    items = np.concatenate((past.items, new.items))
    return History(
        items, times, types, past.user_attributes, new.unknown_items, new.disliked, browsed
    )


def _fill_times(times: Sequence[int | None]) -> np.ndarray | None:
    latest = next((time for time in times if time is not None), None)
    if latest is None:
        return None
    return np.array([latest if time is None else (latest := time) for time in times], np.int64)
