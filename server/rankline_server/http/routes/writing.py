"""The routes that write to the store: events, item changes and erasures."""

from __future__ import annotations

import asyncio
import re
import time
from typing import Annotated, Any

import orjson
from fastapi import Path
from starlette.exceptions import HTTPException

from rankline_contract.base.times import CLOCK_SKEW_SECONDS
from rankline_contract.catalogue.conditions import ItemChange, check_change
from rankline_contract.clicks.items import row_of
from rankline_contract.clicks.scoring import Scorer
from rankline_contract.errors import RequestError
from rankline_contract.recommender.mapping import unlearned_types
from rankline_server.common.times import seconds
from rankline_server.loading.intake import as_visits, store_events
from rankline_server.store.base import Change, NewEvent, Store, new_id
from rankline_server.store.changes import LEASE_SECONDS, item_entries

from ..replies import EventsStored, ItemsChanged, UserErased
from ..routing import ApiCall, Policy, api_router
from ..schemas import ChangedItem, EventsRequest, ItemsRequest, PostedEvent

MAX_ID_LENGTH = 1_024
MAX_CHANGED_FIELDS = 100_000
_YEAR = 365 * 86_400
_PENDING: dict[int | str, Any] = {202: {"description": "In force, with something pending"}}

router = api_router()


@router.post("/v1/events", response_model=EventsStored, summary="Store events")
@Policy(writes=True)
async def events(call: ApiCall, body: EventsRequest) -> bytes:
    runtime, loaded, now = call.runtime, call.loaded, time.time_ns() // 1000
    # No two events of this worker are received at once, so their order is never in doubt.
    first = max(now, runtime.last_received + 1)
    runtime.last_received = first + len(body.events)
    # An unset date falls in 1970 or before, unless the release's log counts time from zero.
    earliest = min(_YEAR, int(loaded.catalogue.arrays["moments"][-1]) - 10 * _YEAR)
    new = await call.run(_new_events, body.events, earliest, now // 1_000_000, first)
    changes, served = runtime.changes, dict.fromkeys(runtime.releases.by_variant.values())
    accepted = 0
    if new:
        visits = await call.run(as_visits, new, served)
        accepted = await store_events(visits, store_of(call), changes, served)
    types = dict.fromkeys(event.type for event in new if event.type)
    known_types = loaded.pipeline.settings.event_types
    if runtime.impressions is not None:
        runtime.impressions.add_events(new)
    unknown = loaded.catalogue.look_up([event.item_id for event in new])[1]
    loaded.meter.series("events", "accepted").inc(accepted)
    loaded.meter.series("events", "duplicate").inc(len(new) - accepted)
    loaded.meter.series("item_ids", call.route).inc(len(new))
    loaded.meter.series("unknown_items", call.route).inc(len(unknown))
    return orjson.dumps(
        {
            "accepted": accepted,
            "duplicates": len(new) - accepted,
            "unknown_items": unknown,
            "unknown_types": unlearned_types(types, known_types, changes.posted_types),
            "request_id": call.request_id,
        }
    )


@router.put("/v1/items", response_model=ItemsChanged, responses=_PENDING, summary="Change items")
@Policy(kind=None, writes=True)
async def items(call: ApiCall, body: ItemsRequest) -> bytes:
    ids, entries = await call.run(_item_changes, body.items)
    if call.loaded.release.manifest.scoring:
        await call.run(_check_features, body.items, call.loaded.release.scorer)
    call.end_turn()
    pending: list[str] = []
    if entries and store_of(call):
        await call.runtime.changes.put(entries)
        in_force = asyncio.ensure_future(until_in_force(call))
        pending = await call.runtime.publisher.publish()
        await in_force
    reply = {"updated": len(ids), "unknown_items": call.loaded.items.look_up(ids)[1]}
    return _with_pending(call, reply, pending)


@router.delete(
    "/v1/users/{id:path}", response_model=UserErased, responses=_PENDING, summary="Erase a user"
)
@Policy(kind=None, writes=True)
async def users(
    call: ApiCall, id: Annotated[str, Path(description="The user, percent-encoded.")]
) -> bytes:
    if not id:
        raise RequestError("The user's id is missing from the path.")
    until = int(time.time()) + CLOCK_SKEW_SECONDS
    call.runtime.changes.add_erased(await store_of(call).erase(id, until))
    pending, _ = await asyncio.gather(call.runtime.eraser.finish(), until_in_force(call))
    return _with_pending(call, {"erased": True}, pending)


def store_of(call: ApiCall) -> Store:
    if call.runtime.store is None:
        raise HTTPException(
            409, "This gateway has no store. Start it with --store and a file or a Redis URL."
        )
    return call.runtime.store


async def until_in_force(call: ApiCall) -> None:
    call.runtime.changes.store_answered()
    # The margin is for the loop's timers, which are coarser than the leases' clock.
    await asyncio.sleep(LEASE_SECONDS + 0.01)


def _with_pending(call: ApiCall, reply: dict[str, Any], pending: list[str]) -> bytes:
    call.status = 202 if pending else 200
    return orjson.dumps(reply | {"pending": pending, "request_id": call.request_id})


def _item_changes(items: list[ChangedItem]) -> tuple[list[str], list[Change]]:
    """The items' ids, and the store's entries."""
    ids, entries = [], []
    for place, item in enumerate(items):
        ids.append(_checked_id(item.item_id, f"items[{place}].item_id"))
        change = ItemChange(ids[-1], item.attributes, item.available)
        check_change(change)
        entries += item_entries(change)
        if len(entries) > MAX_CHANGED_FIELDS:
            raise RequestError(f"A request may change at most {MAX_CHANGED_FIELDS:,} fields.")
    return ids, entries


def _check_features(items: list[ChangedItem], scorer: Scorer) -> None:
    """A value that the click model cannot read would count as missing."""
    if scorer.schema.item is None:
        raise HTTPException(409, "This click model has no item column. Train with --item-column.")
    schema = scorer.sides.of_item.schema
    try:
        schema.encode_rows([row_of(item.attributes or {}, schema.columns) for item in items])
    except RequestError as error:
        raise RequestError(re.sub(r"^Row (\d+)", r"items[\1]", str(error))) from None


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
    new = NewEvent(user_id, session_id, item_id, moment, received, kind, event_id, request_id)
    if (amount := event.get("value")) is None:
        return new
    # The impression log and the store may both have it, and it must be added up once.
    return new._replace(value=amount, id=new_id(new))


def _checked_id(value: object, name: str) -> str:
    text = str(value)
    if not 0 < len(text) <= MAX_ID_LENGTH:
        raise RequestError(f"{name} must have 1 to {MAX_ID_LENGTH:,} characters.")
    return text
