"""The page's own routes. They are no public API, and may change with the page."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from rankline_contract.manifest.release import GATE_FILE, RECOMMENDER, Release
from rankline_contract.recommender.mapping import StoredEvent
from rankline_server.common.background import in_thread
from rankline_server.engines.engine import LocalEngine
from rankline_server.engines.shedding import ALWAYS_ROOM_FOR, Overloaded
from rankline_server.loading.served import Served
from rankline_server.store.base import StoreError

from ..json_routes import Call, Route
from ..runtime import Runtime
from ..schemas import Listed, ListRequest
from .answers import Source, Stopwatch, answer
from .items import described, example_customers, title_attribute
from .search import Search
from .shelf import Shelf

# Requests that wait for a release to open count in the gate, and must never be what fills it.
MOST_REQUESTS = ALWAYS_ROOM_FOR // 2
_MAX_BYTES = 64 << 10

Handler = Callable[[Served, Call], Awaitable[dict[str, Any]]]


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


class ConsoleRoutes:
    """All are POST, so that no cache keeps a reply and no proxy logs a customer's id."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._search, self._shelf = Search(runtime.changes), Shelf(runtime.changes)
        self._inside = 0

    def routes(self) -> list[Route]:
        def route(name: str, handler: Handler, kind: str | None = RECOMMENDER) -> Route:
            path, handle = f"/console/{name}", partial(self._handle, handler)
            return Route(
                "POST", path, handle, name, _Body, kind=kind, max_bytes=_MAX_BYTES, listed=False
            )

        return [
            route("overview", self._overview, kind=None),
            route("search", self._find),
            route("answer", self._answer),
        ]

    async def _handle(self, handler: Handler, served: Served, call: Call) -> bytes:
        if self._inside >= MOST_REQUESTS:
            raise Overloaded("the console has too many requests under way")
        self._inside += 1
        try:
            await self._runtime.changes.catch_up()
            served.apply_changes()
            return orjson.dumps(await handler(served, call))
        finally:
            self._inside -= 1

    async def _overview(self, served: Served, call: Call) -> dict[str, Any]:
        runtime = self._runtime
        loaded = runtime.releases.traffic.loaded
        locked = runtime.keys.refusal_of_private(call.scope["headers"])
        overview = {
            "kind": served.kind,
            "live": served.name,
            "variants": {variant: each.release.name for variant, each in loaded.items()},
            "takes_keys": runtime.keys.guard_writes,
            "locked": locked,
            "customers": [],
        }
        if served.kind == RECOMMENDER:
            overview["has_titles"] = title_attribute(served.catalogue) is not None
            # Until the store has been read, nothing tells who was erased.
            if locked is None and runtime.changes.ever_read:
                snapshot = served.queries.snapshot
                overview["customers"] = example_customers(snapshot, runtime.changes.erased)
        return overview

    async def _find(self, served: Served, call: Call) -> dict[str, Any]:
        text = _Words.model_validate_json(call.body).text
        found = await self._search.find(served.catalogue, text)
        return {"items": described(served.catalogue, found)}

    async def _answer(self, served: Served, call: Call) -> dict[str, Any]:
        question, changes = _Question.model_validate_json(call.body), self._runtime.changes
        if (question.user_id is None) == (question.history is None):
            raise HTTPException(422, "Give either user_id or history.")
        request = ListRequest(**question.model_dump(exclude={"release"}))
        locked = self._runtime.keys.refusal_of_private(call.scope["headers"])
        async with self._source(served, question.release, locked) as source:
            watch = Stopwatch()
            stored = await self._stored_events(question.user_id, watch)
            erased = changes.erased if locked is None and changes.ever_read else None
            found = await answer(source, request, stored or (), watch, erased)
        gate = None if locked else await in_thread(_gate_findings, source.release)
        return found | {"gate": gate, "store_failed": stored is None or not changes.ever_read}

    @asynccontextmanager
    async def _source(self, live: Served, name: str, locked: str | None) -> AsyncIterator[Source]:
        in_use = self._runtime.releases.traffic.loaded.values()
        loaded = next((each for each in in_use if each.release.name == name), None)
        if loaded is not None:
            with loaded:
                served: Served = loaded.state
                served.apply_changes()
                engine = "local" if isinstance(served.engine, LocalEngine) else "triton"
                yield Source(served.release, served.queries, served.engine.run, engine)
        elif locked is not None:
            raise HTTPException(403, f"Releases that are not served stay closed. {locked}")
        else:
            async with self._shelf.lend(live.release, int(name)) as source:
                yield source

    async def _stored_events(
        self, user_id: str | None, watch: Stopwatch
    ) -> list[StoredEvent] | None:
        """None if the store fails."""
        store = self._runtime.store
        if store is None or not user_id:
            return []
        if self._runtime.changes.failing:
            return None
        try:
            events, _ = await store.read(user_id, "")
        except StoreError:
            return None
        watch.lap("store")
        return events


def _gate_findings(release: Release) -> str | None:
    """What export wrote down when it compared this release with the one that was live."""
    path = release.repository / release.manifest.entry_model / release.name / GATE_FILE
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(_MAX_BYTES)
    except OSError:
        return None
