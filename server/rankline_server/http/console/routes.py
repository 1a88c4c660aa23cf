"""The page's own routes. They are no public API, and may change with the page.

All are POST, so that no cache keeps a reply and no proxy logs a customer's id.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from rankline_contract.manifest.live import LIVE
from rankline_contract.manifest.release import RECOMMENDER
from rankline_contract.recommender.baselines import POPULAR
from rankline_contract.recommender.history import NO_HISTORY
from rankline_contract.recommender.query import Query
from rankline_server.common.background import in_thread
from rankline_server.engines.shedding import ALWAYS_ROOM_FOR, Overloaded
from rankline_server.experiments.assignment import variant_of
from rankline_server.loading.release import LoadedRelease
from rankline_server.store.changes import Changes

from ..bodies import parse
from ..lists import query_of, refuse_idle_objective
from ..routing import ApiCall, Policy, api_router
from ..schemas import Listed, ListRequest, Placement
from .answers import Stopwatch, answer
from .experiment import report
from .items import described, example_customers, listed
from .search import FOUND, Search
from .shelf import Shelf
from .status import history_of, latest_verdict, traffic, verdict_of

# Requests that wait for a release to open count as load, and must never be why others are shed.
MOST_REQUESTS = ALWAYS_ROOM_FOR // 2
_MAX_BYTES = 64 << 10

router = api_router(prefix="/console", include_in_schema=False)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Words(_Body):
    text: str = Field(max_length=200)


class _Customer(_Body):
    user_id: str | None = None


class _Item(_Body):
    id: str


class _Trial(_Body):
    user_id: str
    fields: Placement


class _Experiment(_Body):
    event: str = Field("", pattern=r"^[^\x00]{0,200}$")
    per: Literal["list", "user"] = "list"
    window: Literal["30m", "24h", "7d"] = "24h"


class _Question(_Body):
    release: str = Field(pattern=r"^[1-9][0-9]{0,8}$")
    user_id: str | None = None
    history: Annotated[Listed[str], Field(max_length=200)] | None = None
    k: int = Field(10, ge=1, le=100)
    exclude_seen: bool | None = None


class Console:
    """What one worker keeps for the page."""

    def __init__(self, changes: Changes) -> None:
        self.search, self.shelf = Search(changes), Shelf(changes)
        self.reporting = asyncio.Lock()
        self._inside = 0

    @asynccontextmanager
    async def admitting(self, live: LoadedRelease) -> AsyncIterator[Console]:
        if self._inside >= MOST_REQUESTS:
            raise Overloaded("the console has too many requests under way")
        self._inside += 1
        try:
            await live.changes.catch_up()
            live.refresh()
            yield self
        finally:
            self._inside -= 1


@router.post("/overview")
@Policy(kind=None, max_bytes=_MAX_BYTES, read=lambda call: parse(_Customer, call.content or b"{}"))
async def overview(call: ApiCall, body: _Customer) -> bytes:
    runtime, live, headers = call.runtime, call.loaded, call.scope["headers"]
    async with call.app.state.console.admitting(live):
        locked = runtime.keys.refusal_of_private(headers)
        found: dict[str, Any] = await in_thread(history_of, live.release) | {
            "kind": live.kind,
            "live": live.name,
            "variants": runtime.releases.names_by_variant,
            "customers_variant": _variant_of(call, body.user_id),
            "takes_keys": runtime.keys.guard_writes,
            "knows_key": runtime.keys.knows(headers),
            "locked": locked,
            "customers": [],
        }
        if live.kind == RECOMMENDER:
            found["has_titles"] = live.catalogue.attributes.title_name is not None
            found["attributes"] = live.catalogue.attributes.names
            # Until the store has been read, nothing tells who was erased.
            if locked is None and runtime.changes.ever_read:
                found["customers"] = example_customers(live.snapshot, runtime.changes.erased)
        return orjson.dumps(found)


@router.post("/status")
@Policy(kind=None, max_bytes=_MAX_BYTES)
async def status(call: ApiCall) -> bytes:
    runtime, live = call.runtime, call.loaded
    async with call.app.state.console.admitting(live):
        found = await in_thread(traffic, runtime.setup.metrics_folder)
        found |= {"time": time.time(), "engine": live.engine.name, "verdict": None}
        if runtime.keys.refusal_of_private(call.scope["headers"]) is None:
            found["verdict"] = await in_thread(latest_verdict, live.release)
        if live.kind == RECOMMENDER:
            (trending,) = live.pipeline.baseline(POPULAR, [Query(NO_HISTORY)])
            found["trending"] = described(live.catalogue, trending.item_ids)
        return orjson.dumps(found)


@router.post("/item")
@Policy(max_bytes=_MAX_BYTES)
async def item(call: ApiCall, body: _Item) -> bytes:
    async with call.app.state.console.admitting(live := call.loaded):
        catalogue, pipeline = live.catalogue, live.pipeline
        if (index := catalogue.index.get(body.id)) is None:
            raise HTTPException(404, f"Release {live.name} has no item {body.id[:80]!r}.")
        found = described(catalogue, [body.id])[0] | {
            "withdrawn": bool(catalogue.withdrawn[index]),
            "is_new": catalogue.unlearned is not None and bool(catalogue.unlearned[index]),
            "attributes": catalogue.attributes_of(body.id),
        }
        for find in (pipeline.similar, pipeline.together):
            if near := find(body.id, Query(NO_HISTORY)):
                found[find.__name__] = {"source": near.source, "items": listed(catalogue, near)}
        return orjson.dumps(found)


@router.post("/trial")
@Policy(max_bytes=_MAX_BYTES)
async def trial(call: ApiCall, body: _Trial) -> bytes:
    """A customer's list with a placement's rules, and without."""
    async with call.app.state.console.admitting(call.loaded):
        variant = _variant_of(call, body.user_id)
        fields = body.fields.model_dump(exclude_unset=True) | {"explain": True}
        stored, _ = await call.runtime.read_events(body.user_id) or ([], [])
        with call.runtime.releases.by_variant.get(variant, call.loaded) as loaded:
            loaded.refresh()
            found: dict[str, Any] = {"variant": variant, "release": loaded.name}
            for name, given in ("plain", {"k": body.fields.k}), ("ruled", fields):
                request = ListRequest(user_id=body.user_id, **given)
                refuse_idle_objective(request, loaded, "recommend")
                query = query_of(loaded, request, stored)
                (answered,) = await loaded.engine.run(loaded.pipeline.recommend([query]))
                found[name] = listed(loaded.catalogue, answered)
            return orjson.dumps(found | {"source": answered.source})


@router.post("/experiment")
@Policy(kind=None, max_bytes=_MAX_BYTES)
async def experiment(call: ApiCall, body: _Experiment) -> bytes:
    if locked := call.runtime.keys.refusal_of_private(call.scope["headers"]):
        raise HTTPException(403, f"Experiments' results stay closed. {locked}")
    options = [f"--{name}={value}" for name, value in body.model_dump().items() if value]
    async with call.app.state.console.admitting(call.loaded) as console, console.reporting:
        return await report(call.runtime.setup, options)


@router.post("/search")
@Policy(max_bytes=_MAX_BYTES)
async def search(call: ApiCall, body: _Words) -> bytes:
    async with call.app.state.console.admitting(call.loaded) as console:
        found = await console.search.find(call.loaded.catalogue, body.text)
        items = described(call.loaded.catalogue, found[:FOUND])
        return orjson.dumps({"items": items, "has_more": len(found) > FOUND})


@router.post("/answer")
@Policy(max_bytes=_MAX_BYTES)
async def lists(call: ApiCall, body: _Question) -> bytes:
    if (body.user_id is None) == (body.history is None):
        raise HTTPException(422, "Give either user_id or history.")
    request, changes = ListRequest(**body.model_dump(exclude={"release"})), call.runtime.changes
    locked = call.runtime.keys.refusal_of_private(call.scope["headers"])
    async with AsyncExitStack() as stack:
        console = await stack.enter_async_context(call.app.state.console.admitting(call.loaded))
        served = {each.name: each for each in call.runtime.releases.by_variant.values()}
        if loaded := served.get(body.release):
            stack.enter_context(loaded).refresh()
        elif locked is not None:
            raise HTTPException(403, f"Releases that are not served stay closed. {locked}")
        else:
            lending = console.shelf.lend(call.loaded.release, int(body.release))
            loaded = await stack.enter_async_context(lending)
        watch = Stopwatch()
        stored = await call.runtime.read_events(body.user_id or "")
        if stored and body.user_id and changes.store is not None:
            watch.lap("store")
        erased = changes.erased if locked is None and changes.ever_read else None
        found = await answer(loaded, request, stored[0] if stored else (), watch, erased)
        found["gate"] = None if locked else await in_thread(verdict_of, loaded.release, loaded.name)
    return orjson.dumps(found | {"store_failed": stored is None or not changes.ever_read})


def _variant_of(call: ApiCall, user_id: str | None) -> str:
    """The one that would answer, which is `live` while another has no release loaded."""
    releases = call.runtime.releases
    variant = variant_of(releases.routing, user_id, None)
    return variant if variant in releases.by_variant else LIVE
