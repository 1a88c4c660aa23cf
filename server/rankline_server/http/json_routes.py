"""FastAPI with a short path for JSON routes.

Its middleware, dependency solving and reply validation cost about as much as the model. These
routes skip all three, and are declared to FastAPI as well, for /docs and for wrong methods.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from fastapi import FastAPI, Request
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from rankline_contract.errors import RanklineError, ServingError, UnknownAttributeError
from rankline_contract.manifest.live import LIVE
from rankline_contract.manifest.release import RECOMMENDER

from ..engines.heavy import HEAVY_VALUES, Lane, values_in
from ..engines.shedding import Overloaded
from ..experiments.assignment import Visitor, wanted_by
from ..loading.served import Served
from ..loading.switching import Loaded, Traffic
from ..telemetry.logs import trace_of
from .keys import SECURITY_SCHEMES
from .problems import MEDIA_TYPE, Failure, failure_of
from .replies import Problem
from .runtime import Runtime

MAX_BODY_BYTES = 4 << 20
_BYTES_IN_ALL_BODIES = 128 << 20
# Large bodies never take the room of ordinary ones.
_SMALL_BODY_BYTES = 64 << 10
# As nginx has it. The client never sees it.
_CLIENT_LEFT = 499

_JSON = (b"content-type", b"application/json")
_PROBLEM = {"content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    422: {"description": "A field is unknown, of the wrong type or out of range", **_PROBLEM},
    503: {"description": "An overload or a fault. Try again after `Retry-After`", **_PROBLEM},
    "4XX": {"description": "The request is refused, and `detail` says why", **_PROBLEM},
}

Result = TypeVar("Result")


@dataclass(slots=True)
class Call:
    """One request. A handler may change its `status`, and set `note` for the log."""

    scope: Scope
    request_id: str
    arrived: float
    body: bytes = b""
    path_id: str = ""
    status: int = 200
    note: dict[str, Any] | None = None
    request: Any = None
    """What the route's `read` gave."""
    variant: str = LIVE
    """The one that answers."""
    wanted: str = LIVE
    """It differs from `variant` while its release is not loaded."""
    traffic: Traffic | None = None
    """What the choice was made from, if there was one to make."""
    is_heavy: bool = False
    waited_for_turn: float = 0.0
    _lane: Lane | None = None

    async def take_turn(self, lane: Lane, values: int) -> None:
        """For a request that turns out to be heavy. The time that it has taken so far counts."""
        if not self.is_heavy:
            self.is_heavy, started = True, monotonic()
            await lane.enter(values)
            self._lane, self.waited_for_turn = lane, monotonic() - started

    def end_turn(self) -> None:
        """It ends with the handler, which may end it sooner if all that is left is to wait."""
        if self._lane is not None:
            self._lane.leave(monotonic() - self.arrived - self.waited_for_turn)
            self._lane = None

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """For a step that changes nothing shared. That of a heavy request may go to a thread."""
        if self._lane is None:
            return function(*arguments)
        return await self._lane.run(function, *arguments)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    """It may hold `{id}` once."""
    handle: Callable[[Served, Call], Awaitable[bytes]]
    """Validates the call, and returns the JSON of a `reply`."""
    summary: str
    reply: type[BaseModel]
    body: type[BaseModel] | None = None
    kind: str | None = RECOMMENDER
    """The kind of release that it needs."""
    writes: bool = False
    max_bytes: int = MAX_BODY_BYTES
    light_bytes: int = HEAVY_VALUES
    """A larger body is weighed, and if it is heavy waits for its turn before it is parsed."""
    openapi: dict[str, Any] | None = None
    read: Callable[[Call], Visitor] | None = None
    """Validates the call before `handle`, which then gets the release of the visitor's variant."""
    listed: bool = True
    """Whether it is in the public schema."""


class Gateway(FastAPI):
    def __init__(self, runtime: Runtime, **settings: Any) -> None:
        super().__init__(lifespan=Gateway._running, **settings)
        self.runtime = runtime
        self.protocol = runtime.connections.protocol
        self.on_ready: Callable[[], None] | None = None
        self.startup_error: RanklineError | None = None
        self._fixed: dict[tuple[str, str], Route] = {}
        self._with_id: list[tuple[re.Pattern[bytes], Route]] = []
        self._body_bytes = 0
        # Unique across workers and restarts, without asking the system for randomness each time.
        self._request_ids = map(f"{secrets.token_hex(10)}%012x".__mod__, itertools.count())
        logs = runtime.options.log
        self._slow = {"all": 0.0, "none": float("inf")}.get(logs, runtime.options.slow_seconds)
        self.add_exception_handler(HTTPException, self._refuse)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        try:
            async with self.runtime.running():
                if self.on_ready is not None:
                    self.on_ready()
                yield
        except RanklineError as error:
            self.startup_error = error
            raise

    def add_json_route(self, route: Route) -> None:
        async def declared(request: Any) -> None:
            raise HTTPException(404)

        async def declared_without_body() -> None:
            raise HTTPException(404)

        declared.__annotations__["request"] = route.body
        guarded = self.runtime.keys.guard_writes if route.writes else self.runtime.keys.guard_reads
        extra = dict(route.openapi or {})
        if guarded:
            extra["security"] = [{name: []} for name in SECURITY_SCHEMES]
        self.add_api_route(
            route.path.replace("{id}", "{id:path}"),
            declared if route.body else declared_without_body,
            methods=[route.method],
            response_model=route.reply,
            responses=_PROBLEMS,
            summary=route.summary,
            name=route.path.replace("/{id}", "").rpartition("/")[2],
            openapi_extra=extra,
            include_in_schema=route.listed,
        )
        if "{id}" in route.path:
            self._with_id.append((re.compile(route.path.replace("{id}", "(.*)").encode()), route))
        else:
            self._fixed[route.method, route.path] = route

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        if self.runtime.keys.guard_writes:
            schema["components"]["securitySchemes"] = SECURITY_SCHEMES
        return schema

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        route, raw_id = self._fixed.get((scope["method"], scope["path"])), None
        if route is None:
            route, raw_id = self._match(scope)
            if route is None:
                return await super().__call__(scope, receive, send)
        runtime, size = self.runtime, 0
        call, served = Call(scope, next(self._request_ids), monotonic()), runtime.served
        try:
            if route.writes:
                runtime.keys.check_write(scope["headers"])
            else:
                runtime.keys.check_read(scope["headers"])
            gate = runtime.writes if route.writes else runtime.reads
            gate.check()
            message = await receive()
            if message.get("more_body", True):
                call.body = await self._read_rest(message, receive, scope, route.max_bytes)
                # The queue may have grown meanwhile, and the client's time is not ours.
                gate.check()
                call.arrived = monotonic()
            else:
                call.body = message["body"]
            if raw_id is not None:
                call.path_id = _decoded(raw_id)
            size = self._hold(len(call.body), 0)
            gate.inside += 1
            try:
                if size > route.light_bytes and (values := values_in(call.body)) > HEAVY_VALUES:
                    lane = runtime.heavy_writes if route.writes else runtime.heavy_reads
                    await call.take_turn(lane, values)
                loaded = runtime.releases.current
                if route.kind != loaded.state.kind and route.kind is not None:
                    raise _wrong_kind(route, loaded.state)
                if route.read is not None:
                    visitor = call.request = (
                        await call.run(route.read, call) if call.is_heavy else route.read(call)
                    )
                    loaded, traffic = runtime.releases.current, runtime.releases.traffic
                    if traffic.slots or visitor.variant is not None:
                        loaded = _choose(call, visitor, traffic)
                with loaded:
                    served = loaded.state
                    content = await route.handle(served, call)
            finally:
                gate.inside -= 1
                self._body_bytes -= size
                if call.is_heavy:
                    call.end_turn()
                    served.meter.count("heavy_requests", route.path)
                else:
                    runtime.last_ordinary = call.arrived
        except Exception as error:  # Every failure becomes a problem reply.
            return await self._fail(route.path, served, call, error, send)
        headers = [_JSON, (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": call.status, "headers": headers})
        await send({"type": "http.response.body", "body": content})
        seconds = monotonic() - call.arrived
        if call.status == 200:
            served.meter.succeeded(route.path, seconds)
        else:
            served.meter.count("requests", route.path, str(call.status))
        if call.traffic is not None:
            _count_for_variant(served, call, seconds)
        if seconds >= self._slow or call.note:
            self._log(route.path, served, call)

    def _match(self, scope: Scope) -> tuple[Route | None, bytes | None]:
        """By the path as it was sent, so that an id may hold anything."""
        for pattern, route in self._with_id:
            if route.method == scope["method"] and (found := pattern.fullmatch(scope["raw_path"])):
                return route, found[1]
        return None, None

    async def _read_rest(
        self, message: Message, receive: Receive, scope: Scope, max_bytes: int
    ) -> bytes:
        parts, size = [], 0
        announced = int(dict(scope["headers"]).get(b"content-length", 0))
        try:
            while message["type"] == "http.request":
                parts.append(message.get("body", b""))
                if max(announced, size + len(parts[-1])) > max_bytes:
                    raise HTTPException(413, f"A body may hold at most {max_bytes:,} bytes.")
                size += self._hold(len(parts[-1]), size)
                if not message.get("more_body"):
                    return b"".join(parts)
                message = await receive()
        finally:
            self._body_bytes -= size
        raise HTTPException(_CLIENT_LEFT, "The client left before it had sent its request.")

    def _hold(self, size: int, held: int) -> int:
        if held + size > _SMALL_BODY_BYTES and self._body_bytes + size > _BYTES_IN_ALL_BODIES:
            raise Overloaded("it holds too many large requests")
        self._body_bytes += size
        return size

    async def _fail(
        self, route: str, served: Served, call: Call, error: Exception, send: Send
    ) -> None:
        if isinstance(error, UnknownAttributeError) and not self.runtime.changes.ever_read:
            error = ServingError("The store cannot be read, and the request needs an attribute.")
        failure = failure_of(error)
        call.status = failure.status
        if failure.status != _CLIENT_LEFT:
            reply = _response(failure, call.request_id)
            head = {"status": failure.status, "headers": reply.raw_headers}
            await send({"type": "http.response.start", **head})
            await send({"type": "http.response.body", "body": reply.body})
        served.meter.count("requests", route, str(failure.status))
        if call.traffic is not None:
            _count_for_variant(served, call)
        if isinstance(error, Overloaded):
            served.meter.count("shed", route)
        # The detail of a client's error may quote personal data, and the client has it anyway.
        if failure.status >= 500:
            call.note = (call.note or {}) | {"detail": failure.detail}
        self._log(route, served, call, error if failure.status == 500 else None)

    async def _refuse(self, _: Request, error: Exception) -> Response:
        failure = failure_of(error)
        self.runtime.served.meter.count("requests", "other", str(failure.status))
        return _response(failure)

    def _log(self, route: str, served: Served, call: Call, bug: Exception | None = None) -> None:
        log, wanted = self.runtime.log, self.runtime.options.log
        if (wanted == "none" and bug is None) or (wanted != "all" and not log.has_room()):
            return
        seconds = monotonic() - call.arrived
        fields = {
            "request_id": call.request_id,
            "route": route,
            "status": call.status,
            "ms": round(seconds * 1000, 2),
            "release": served.name,
            **({} if call.traffic is None else {"variant": call.variant}),
            **(call.note or {}),
        }
        for name, value in call.scope["headers"]:
            if name == b"x-request-id":
                fields["client_request_id"] = value[:128].decode("latin-1")
        if bug is not None:
            fields["trace"] = trace_of(bug)
        is_odd = call.status >= 400 or call.note or seconds >= self.runtime.options.slow_seconds
        level = "error" if call.status >= 500 else "warning" if is_odd else "info"
        log.write(level, "request", fields)


def _choose(call: Call, visitor: Visitor, traffic: Traffic) -> Loaded:
    call.wanted, call.traffic = wanted_by(visitor, traffic), traffic
    if call.wanted in traffic.loaded:
        call.variant = call.wanted
    return traffic.loaded[call.variant]


def _count_for_variant(served: Served, call: Call, seconds: float | None = None) -> None:
    if call.wanted != call.variant:
        served.meter.routed(call.wanted, "not_loaded")
    elif call.status >= 400:
        served.meter.routed(call.variant, "failed" if call.status >= 500 else "refused")
    else:
        degraded = call.note is not None and "degraded" in call.note
        served.meter.routed(call.variant, "degraded" if degraded else "ok", seconds)


def _response(failure: Failure, request_id: str = "") -> Response:
    return Response(failure.content(request_id), failure.status, failure.headers, MEDIA_TYPE)


def _decoded(raw_id: bytes) -> str:
    try:
        return unquote_to_bytes(raw_id).decode()
    except UnicodeDecodeError:
        raise HTTPException(400, "The id in the path is not percent-encoded UTF-8.") from None


def _wrong_kind(route: Route, served: Served) -> HTTPException:
    other = "/v1/recommend" if served.kind == RECOMMENDER else "/v1/score"
    return HTTPException(
        409,
        f"{route.path} needs a {route.kind} release, and this gateway serves a {served.kind} "
        f"release. Call {other}.",
    )
