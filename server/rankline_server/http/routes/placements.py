"""The routes that store, list and delete placements."""

from __future__ import annotations

import re
from typing import Annotated, Any

import orjson
from fastapi import Path
from starlette.exceptions import HTTPException

from rankline_contract.catalogue.conditions import parse_filter
from rankline_contract.clicks.second_stage import NO_RANKER
from rankline_contract.errors import RequestError, ServingError
from rankline_server.loading.release import LoadedRelease
from rankline_server.store.changes import Changes, placement_entry

from ..lists import check_objective, rules_of
from ..placements import MOST_PLACEMENTS, no_such_placement
from ..replies import PlacementList, StoredPlacement
from ..routing import ApiCall, Policy, api_router
from ..schemas import Placement
from .writing import store_of, until_in_force

_PATH, _MAX_BYTES = "/v1/placements/{name}", 64 << 10
Name = Annotated[str, Path(description="1 to 64 letters, digits, `-` or `_`.")]

router = api_router()


@router.get("/v1/placements", response_model=PlacementList, summary="List the placements")
@Policy()
async def placements(call: ApiCall) -> bytes:
    stored = (await _current(call)).placements
    listed = {name: orjson.Fragment(stored[name]) for name in sorted(stored)}
    return orjson.dumps({"placements": listed, "request_id": call.request_id})


@router.get(_PATH, response_model=StoredPlacement, summary="Read a placement")
@Policy()
async def placement(call: ApiCall, name: Name) -> bytes:
    changes = await _current(call)
    if name not in changes.placements:
        raise HTTPException(404, no_such_placement(name, changes))
    return _reply(call, name, orjson.Fragment(changes.placements[name]))


@router.put(_PATH, response_model=StoredPlacement, summary="Store or replace a placement")
@Policy(writes=True, max_bytes=_MAX_BYTES)
async def put_placement(call: ApiCall, name: Name, body: Placement) -> bytes:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise RequestError("A placement's name has 1 to 64 letters, digits, - or _.")
    store_of(call)
    changes, catalogue = await _current(call), call.loaded.catalogue
    if name not in changes.placements and len(changes.placements) >= MOST_PLACEMENTS:
        raise RequestError(f"There may be at most {MOST_PLACEMENTS} placements. Delete one first.")
    # A mistake should fail this request, not every later one.
    call.loaded.apply_changes()
    rules_of(body, catalogue)
    catalogue.check_filter(parse_filter(body.filter))
    catalogue.attributes.check(body.attributes if isinstance(body.attributes, list) else ())
    if body.objective is not None:
        _check_with_any(body.objective, [*call.runtime.releases.by_variant.values()])
    return await _write(call, name, body.model_dump(exclude_unset=True, exclude_none=True))


@router.delete(_PATH, response_model=StoredPlacement, summary="Delete a placement")
@Policy(writes=True)
async def delete_placement(call: ApiCall, name: Name) -> bytes:
    store_of(call)
    if name in (await _current(call)).placements:
        return await _write(call, name, None)
    # A retry must succeed too.
    return _reply(call, name, None)


def _check_with_any(objective: dict[str, Any], served: list[LoadedRelease]) -> None:
    """It may be meant for a variant."""
    faults = []
    for loaded in served:
        try:
            return check_objective(objective, loaded)
        except RequestError as error:
            faults.append(error)
    raise max(faults, key=lambda fault: str(fault) != NO_RANKER)


async def _current(call: ApiCall) -> Changes:
    await (changes := call.runtime.changes).catch_up()
    if not changes.ever_read:
        raise ServingError("The store cannot be read, and it holds the placements.")
    return changes


async def _write(call: ApiCall, name: str, fields: dict[str, Any] | None) -> bytes:
    try:
        entry = placement_entry(name, fields)
    except orjson.JSONEncodeError as error:
        raise RequestError(f"The placement cannot be stored: {error}.") from None
    await call.runtime.changes.put([entry])
    await until_in_force(call)
    return _reply(call, name, fields)


def _reply(call: ApiCall, name: str, fields: Any) -> bytes:
    return orjson.dumps({"name": name, "fields": fields, "request_id": call.request_id})
