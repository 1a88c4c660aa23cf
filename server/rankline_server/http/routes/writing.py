"""The routes that write to the store: events, item changes and erasures."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

import orjson
from starlette.exceptions import HTTPException

from rankline_contract.catalogue.conditions import ItemChange, check_change
from rankline_contract.errors import RequestError
from rankline_contract.recommender.history import CLOCK_SKEW_SECONDS
from rankline_contract.recommender.mapping import unlearned_types
from rankline_server.loading.served import Served
from rankline_server.store.availability import publish_availability
from rankline_server.store.base import Change, NewEvent, Store, StoreError
from rankline_server.store.changes import LEASE_SECONDS, item_entries

from ..bodies import read_body
from ..json_routes import Call, Route
from ..replies import EventsStored, ItemsChanged, UserErased
from ..runtime import Runtime
from ..schemas import EventsRequest, ItemsRequest, PostedEvent, seconds
from .reading import id_parameter

MAX_ID_LENGTH = 1_024
MAX_CHANGED_FIELDS = 100_000
_EVENTS = "/v1/events"
_YEAR = 365 * 86_400


class WriteRoutes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._received = 0

    def routes(self) -> list[Route]:
        pending = {"responses": {"202": {"description": "In force, with something pending"}}}
        erasing = {
            "parameters": [id_parameter("The user")],
            **pending,
        }

        def route(*fields: Any, **more: Any) -> Route:
            return Route(*fields, **more, writes=True)  # type: ignore[misc]

        return [
            route("POST", _EVENTS, self._add, "Store events", EventsStored, EventsRequest),
            route(
                "PUT",
                "/v1/items",
                self._change,
                "Change items",
                ItemsChanged,
                ItemsRequest,
                openapi=pending,
            ),
            route(
                "DELETE", "/v1/users/{id}", self._erase, "Erase a user", UserErased, openapi=erasing
            ),
        ]

    @property
    def _store(self) -> Store:
        if self._runtime.store is None:
            raise HTTPException(
                409, "This gateway has no store. Start it with --store and a file or a Redis URL."
            )
        return self._runtime.store

    async def _add(self, served: Served, call: Call) -> bytes:
        posted = (await call.run(read_body, EventsRequest, call.body)).events
        now = time.time_ns() // 1000
        # No two events of this worker are received at once, so their order is never in doubt.
        first = max(now, self._received + 1)
        self._received = first + len(posted)
        # An unset date falls in 1970 or before, unless the release's log counts time from zero.
        earliest = min(_YEAR, int(served.catalogue.arrays["moments"][-1]) - 10 * _YEAR)
        events = await call.run(_new_events, posted, earliest, now // 1_000_000, first)
        accepted = await self._store.add(events) if events else 0
        changes, known_types = self._runtime.changes, served.release.pipeline.settings.event_types
        changes.store_answered()
        types = dict.fromkeys(event.type for event in events if event.type)
        if known_types is None:
            # The events are stored, and their type is noted when it next comes.
            with suppress(StoreError):
                await changes.note_types(types)
        if self._runtime.shown is not None:
            self._runtime.shown.add_events(events)
        unknown = served.catalogue.look_up([event.item_id for event in events])[1]
        meter = served.meter
        meter.count("events", "accepted", amount=accepted)
        meter.count("events", "duplicate", amount=len(events) - accepted)
        meter.count("item_ids", _EVENTS, amount=len(events))
        meter.count("unknown_items", _EVENTS, amount=len(unknown))
        return orjson.dumps(
            {
                "accepted": accepted,
                "duplicates": len(events) - accepted,
                "unknown_items": unknown,
                "unknown_types": unlearned_types(types, known_types, changes.posted_types),
                "request_id": call.request_id,
            }
        )

    async def _change(self, served: Served, call: Call) -> bytes:
        ids, entries, sets_availability = await call.run(_item_changes, call.body)
        call.end_turn()
        pending: list[str] = []
        if entries and self._store:
            changes = self._runtime.changes
            await changes.put(entries)
            in_force = asyncio.ensure_future(self._until_in_force())
            if sets_availability:
                pending = await publish_availability(changes, served.release.repository)
            await in_force
        call.status = 202 if pending else 200
        reply = {"updated": len(ids), "unknown_items": served.catalogue.look_up(ids)[1]}
        return orjson.dumps(reply | {"pending": pending, "request_id": call.request_id})

    async def _erase(self, served: Served, call: Call) -> bytes:
        if not call.path_id:
            raise RequestError("The user's id is missing from the path.")
        until = int(time.time()) + CLOCK_SKEW_SECONDS
        self._runtime.changes.add_erased(await self._store.erase(call.path_id, until))
        pending, _ = await asyncio.gather(self._runtime.eraser.finish(), self._until_in_force())
        call.status = 202 if pending else 200
        return orjson.dumps({"erased": True, "pending": pending, "request_id": call.request_id})

    async def _until_in_force(self) -> None:
        self._runtime.changes.store_answered()
        # The margin is for the loop's timers, which are coarser than the leases' clock.
        await asyncio.sleep(LEASE_SECONDS + 0.01)


def _item_changes(body: bytes) -> tuple[list[str], list[Change], bool]:
    """The items' ids, the store's entries, and whether any is of availability."""
    items, ids, entries = read_body(ItemsRequest, body).items, [], []
    for place, item in enumerate(items):
        ids.append(_checked_id(item.item_id, f"items[{place}].item_id"))
        change = ItemChange(ids[-1], item.attributes, item.available)
        check_change(change)
        entries += item_entries(change)
        if len(entries) > MAX_CHANGED_FIELDS:
            raise RequestError(f"A request may change at most {MAX_CHANGED_FIELDS:,} fields.")
    return ids, entries, any(item.available is not None for item in items)


def _new_events(posted: list[PostedEvent], earliest: int, now: int, first: int) -> list[NewEvent]:
    events = []
    for place, event in enumerate(posted):
        try:
            events.append(_new_event(event, earliest, now, first + place))
        except RequestError as error:
            raise RequestError(f"events[{place}]: {error}") from None
    return events


def _new_event(event: PostedEvent, earliest: int, now: int, received: int) -> NewEvent:
    user_id, session_id, kind, event_id, request_id = (
        None if (value := event.get(name)) is None else _checked_id(value, name)
        for name in ("user_id", "session_id", "type", "event_id", "request_id")
    )
    if user_id is None and session_id is None:
        raise RequestError("An event needs a user_id or a session_id.")
    moment = seconds(event.get("time"))
    if moment is None:
        moment = now
    elif moment > now + CLOCK_SKEW_SECONDS:
        # It would stay the newest in its history.
        raise RequestError(
            f"Its time is {moment - now:,} s in the future. Check the sender's clock and time "
            "zone, or leave the time out to mean now."
        )
    elif moment < earliest:
        raise RequestError(
            f"Its time, {event['time']}, looks like an unset date. Leave the time out to mean now."
        )
    item_id = _checked_id(event["item_id"], "item_id")
    return NewEvent(user_id, session_id, item_id, moment, received, kind, event_id, request_id)


def _checked_id(value: object, name: str) -> str:
    text = str(value)
    if not 0 < len(text) <= MAX_ID_LENGTH:
        raise RequestError(f"{name} must have 1 to {MAX_ID_LENGTH:,} characters.")
    return text
