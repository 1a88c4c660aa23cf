"""Stores posted events, with the visits that they count as and the items that they bring."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from rankline_contract.recommender.mapping import last_visits, predicted_types

from ..store.base import NewEvent, Store, StoreError
from ..store.changes import Changes, visited_entry
from .release import LoadedRelease

_COUNTING_SECONDS = 1.0


def as_visits(events: Sequence[NewEvent], served: Collection[LoadedRelease]) -> list[NewEvent]:
    """Mark those that a served release counts. The first is live. Any thread may do it."""
    live, names = next(iter(served)), {event.type for event in events}
    posted = live.changes.posted_types
    types = [loaded.pipeline.settings.event_types for loaded in served]
    counted = set().union(*(predicted_types(names, known, posted) for known in types))
    catalogue, logged, last = live.catalogue, {}, {}
    for user in {event.user_id for event in events if event.type in counted}:
        history = live.logged_history(user)
        logged[user] = last_visits(history, types[0])
        if history.times is not None and len(history.times):
            last[user] = history.times.item(-1), catalogue.keys.item(history.items[-1])

    def as_visit(event: NewEvent) -> NewEvent:
        came = logged[event.user_id].get(catalogue.index.get(event.item_id, -1))
        return event._replace(is_visit=True, logged=came, logged_last=last.get(event.user_id))

    return [as_visit(event) if event.type in counted else event for event in events]


async def store_events(
    events: Sequence[NewEvent], store: Store, changes: Changes, served: Collection[LoadedRelease]
) -> int:
    """Returns how many were new."""
    accepted = await store.add(events)
    changes.store_answered()
    # The events are stored. What cannot be noted now is noted with the next of its kind.
    with suppress(StoreError):
        if any(loaded.pipeline.settings.event_types is None for loaded in served):
            await changes.note_types(dict.fromkeys(event.type for event in events if event.type))
        if visits := [event for event in events if event.is_visit]:
            for loaded in served:
                await _count(visits, loaded)
    return accepted


async def _count(visits: list[NewEvent], loaded: LoadedRelease) -> None:
    catalogue, counts = loaded.catalogue, loaded.counts
    assert counts is not None
    unknown = list(filter(catalogue.admits, catalogue.look_up([v.item_id for v in visits])[1]))
    if unknown:
        await counts.catch_up(_COUNTING_SECONDS, show=False)
        joining = list(filter(counts.has_several_visitors, unknown))[: catalogue.room]
        await loaded.changes.put(list(map(visited_entry, joining)))
        loaded.apply_changes()
    if counts.lags(max(visit.time for visit in visits)):
        await counts.catch_up(_COUNTING_SECONDS)
