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
    find, logged = live.catalogue.index.get, {}
    for user in {event.user_id for event in events if event.user_id and event.type in counted}:
        logged[user] = last_visits(live.logged_history(user), types[0])
    return [
        event._replace(is_visit=True, logged=logged.get(event.user_id, {}).get(find(event.item_id)))
        if event.type in counted
        else event
        for event in events
    ]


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
