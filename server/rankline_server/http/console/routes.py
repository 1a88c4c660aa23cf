"""The page's own routes. They are no public API, and may change with the page.

All are POST, so that no cache keeps a reply and no proxy logs a customer's id.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

import orjson
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from rankline_contract.manifest.release import RECOMMENDER, Release
from rankline_releases.verdict import TEXT_FILE
from rankline_server.common.background import in_thread
from rankline_server.engines.shedding import ALWAYS_ROOM_FOR, Overloaded
from rankline_server.loading.release import LoadedRelease
from rankline_server.store.changes import Changes

from ..routing import ApiCall, Policy, api_router
from ..schemas import Listed, ListRequest
from .answers import Stopwatch, answer
from .items import described, example_customers
from .search import Search
from .shelf import Shelf

# Requests that wait for a release to open count as load, and must never be why others are shed.
MOST_REQUESTS = ALWAYS_ROOM_FOR // 2
_MAX_BYTES = 64 << 10

router = api_router(prefix="/console", include_in_schema=False)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Words(_Body):
    text: str = Field(max_length=200)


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
@Policy(kind=None, max_bytes=_MAX_BYTES)
async def overview(call: ApiCall) -> bytes:
    runtime, live = call.runtime, call.loaded
    async with call.app.state.console.admitting(live):
        locked = runtime.keys.refusal_of_private(call.scope["headers"])
        found = {
            "kind": live.kind,
            "live": live.name,
            "variants": runtime.releases.names_by_variant,
            "takes_keys": runtime.keys.guard_writes,
            "locked": locked,
            "customers": [],
        }
        if live.kind == RECOMMENDER:
            found["has_titles"] = live.catalogue.attributes.title_name is not None
            # Until the store has been read, nothing tells who was erased.
            if locked is None and runtime.changes.ever_read:
                found["customers"] = example_customers(live.snapshot, runtime.changes.erased)
        return orjson.dumps(found)


@router.post("/search")
@Policy(max_bytes=_MAX_BYTES)
async def search(call: ApiCall, body: _Words) -> bytes:
    async with call.app.state.console.admitting(call.loaded) as console:
        found = await console.search.find(call.loaded.catalogue, body.text)
        return orjson.dumps({"items": described(call.loaded.catalogue, found)})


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
        found["gate"] = None if locked else await in_thread(_gate_findings, loaded.release)
    return orjson.dumps(found | {"store_failed": stored is None or not changes.ever_read})


def _gate_findings(release: Release) -> str | None:
    """What export wrote down when it compared this release with the one that was live."""
    path = release.repository / release.manifest.entry_model / release.name / TEXT_FILE
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(_MAX_BYTES)
    except OSError:
        return None
