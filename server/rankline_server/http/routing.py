"""The route class of the API and the console: keys, load shedding, variants, metrics and logs.

FastAPI's dependency solving and reply validation cost about as much as the model, so it skips both.
A handler takes an `ApiCall`, then any `body` and path parameters, and returns its reply's JSON.
"""

from __future__ import annotations

import itertools
import logging
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar, get_type_hints
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from rankline_contract.errors import ServingError, UnknownAttributeError
from rankline_contract.manifest.live import LIVE
from rankline_contract.manifest.release import RECOMMENDER

from ..common.worker_protocol import Routing
from ..engines.heavy import HEAVY_VALUES, Lane, values_in
from ..engines.shedding import Overloaded
from ..experiments.assignment import wanted_by
from ..telemetry.logs import log_event, trace_of
from .bodies import parse, parse_or_show_example
from .problems import MEDIA_TYPE, as_http, problem_reply
from .replies import Problem
from .runtime import Runtime

# As nginx has it. The client never sees it.
_CLIENT_LEFT = 499
_JSON = (b"content-type", b"application/json")
_PROBLEM = {"content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    422: {"description": "A field is unknown, of the wrong type or out of range", **_PROBLEM},
    503: {"description": "An overload or a fault. Try again after `Retry-After`", **_PROBLEM},
    "4XX": {"description": "The request is refused, and `detail` says why", **_PROBLEM},
}
# Unique across workers and restarts, without asking the system for randomness each time.
_request_ids = map(f"{secrets.token_hex(10)}%012x".__mod__, itertools.count())

Result = TypeVar("Result")


class ApiCall(Request):
    """One request. A handler may change its `status`, and set `note` for the log."""

    content = b""
    asked: Any = None
    """The request's fields, validated."""
    status = 200
    note: dict[str, Any] | None = None
    variant = wanted = LIVE
    """The one that answers, which is not the one wanted while that has no release loaded."""
    routing: Routing | None = None
    """What the choice was made from, if there was one to make."""
    is_heavy = False
    waited_for_turn = 0.0
    _lane: Lane | None = None

    def __init__(self, scope: Scope, route: str) -> None:
        super().__init__(scope)
        self.runtime: Runtime = scope["app"].runtime
        self.route, self.request_id, self.arrived = route, next(_request_ids), monotonic()
        self.loaded = self.runtime.releases.current

    async def take_turn(self, values: int, lane: Lane | None = None) -> None:
        """For a request that turns out to be heavy. The time that it has taken so far counts."""
        if not self.is_heavy:
            self.is_heavy, started, lane = True, monotonic(), lane or self.runtime.heavy_reads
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

    def choose_release(self, by_variant: bool) -> None:
        releases = self.runtime.releases
        if by_variant and (releases.routing.slots or self.asked.variant is not None):
            self.wanted, self.routing = wanted_by(self.asked, releases.routing), releases.routing
            if self.wanted in releases.by_variant:
                self.variant = self.wanted
        self.loaded = releases.by_variant[self.variant]

    def record(self, bug: Exception | None = None) -> None:
        """Count it and log it, once it is answered."""
        meter, seconds, status = self.loaded.meter, monotonic() - self.arrived, self.status
        meter.add("requests", self.route, str(status))
        if status == 200:
            meter.add("request_seconds", self.route, amount=seconds)
        if self.wanted != self.variant:
            meter.count_for_variant(self.wanted, "not_loaded")
        elif self.routing is not None and status >= 400:
            meter.count_for_variant(self.variant, "failed" if status >= 500 else "refused")
        elif self.routing is not None:
            result = "degraded" if "degraded" in (self.note or ()) else "ok"
            meter.count_for_variant(self.variant, result, seconds)
        options, log = self.runtime.options, self.runtime.log
        is_odd = status >= 400 or self.note or seconds >= options.slow_seconds
        is_wanted = is_odd if options.log == "problems" else bug is not None
        if options.log == "all" or (is_wanted and log.has_room()):
            level = logging.ERROR if status >= 500 else logging.WARNING if is_odd else logging.INFO
            self._log(level, seconds, bug)

    def _log(self, level: int, seconds: float, bug: Exception | None) -> None:
        fields = {
            "request_id": self.request_id,
            "route": self.route,
            "status": self.status,
            "ms": round(seconds * 1000, 2),
            "release": self.loaded.name,
            **({} if self.routing is None else {"variant": self.variant}),
            **(self.note or {}),
        }
        if "x-request-id" in self.headers:
            fields["client_request_id"] = self.headers["x-request-id"][:128]
        if bug is not None:
            fields["trace"] = trace_of(bug)
        log_event(level, "request", **fields)


@dataclass(frozen=True)
class Policy:
    """Decorates a handler, below its route."""

    kind: str | None = RECOMMENDER
    """The kind of release that it needs."""
    writes: bool = False
    by_variant: bool = False
    """Whether the release of the visitor's variant answers."""
    max_bytes: int = 4 << 20
    light_bytes: int = HEAVY_VALUES
    """A larger body is weighed, and if it is heavy waits for its turn before it is parsed."""
    read: Callable[[ApiCall], Any] | None = None
    """Validates the request, in place of the type of the handler's `body`."""

    def __call__(self, handler: Result) -> Result:
        vars(handler)["policy"] = self
        return handler


class ApiRoute(APIRoute):
    def __init__(self, path: str, endpoint: Callable[..., Any], **settings: Any) -> None:
        super().__init__(path, endpoint, **settings)
        self.policy: Policy = vars(endpoint)["policy"]
        self._body = body = get_type_hints(endpoint).get("body")
        parser = parse_or_show_example if self.policy.writes else parse
        self._read = self.policy.read or (lambda call: body and parser(body, call.content))
        # An id may hold anything, even a line end.
        self.path_regex = re.compile(self.path_regex.pattern, re.DOTALL)
        self.app = self._serve

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = ApiCall(scope, self.path_format)
        try:
            content = await self._answer(call, receive)
        except Exception as error:  # Every failure becomes a problem reply.
            return await _refuse(call, error, send)
        headers = [_JSON, (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": call.status, "headers": headers})
        await send({"type": "http.response.body", "body": content})
        call.record()

    async def _answer(self, call: ApiCall, receive: Receive) -> bytes:
        runtime, policy, arguments = call.runtime, self.policy, call.scope["path_params"]
        runtime.keys.check(call.scope["headers"], policy.writes)
        shedder = runtime.writes if policy.writes else runtime.reads
        shedder.check()
        message = await receive()
        if message.get("more_body", True):
            call.content = await _read_rest(call, message, receive, policy.max_bytes)
            # The queue may have grown meanwhile, and the client's time is not ours.
            shedder.check()
            call.arrived = monotonic()
        else:
            call.content = message["body"]
        if arguments:
            _check_encoding(call.scope["raw_path"])
        size = runtime.hold_body(len(call.content))
        shedder.inside += 1
        try:
            if size > policy.light_bytes and (values := values_in(call.content)) > HEAVY_VALUES:
                await call.take_turn(values, runtime.heavy_writes if policy.writes else None)
            if policy.kind not in (call.loaded.kind, None):
                raise _wrong_kind(call, policy)
            call.asked = await call.run(self._read, call) if call.is_heavy else self._read(call)
            call.choose_release(policy.by_variant)
            if self._body is not None:
                arguments = arguments | {"body": call.asked}
            with call.loaded:
                return await self.endpoint(call, **arguments)
        finally:
            shedder.inside -= 1
            runtime.body_bytes -= size
            if call.is_heavy:
                call.end_turn()
                call.loaded.meter.series("heavy_requests", call.route).inc()
            else:
                runtime.last_ordinary = call.arrived


def api_router(**settings: Any) -> APIRouter:
    return APIRouter(route_class=ApiRoute, responses=_PROBLEMS, **settings)


async def _read_rest(call: ApiCall, message: Message, receive: Receive, max_bytes: int) -> bytes:
    parts, size, announced = [], 0, int(call.headers.get("content-length", 0))
    try:
        while message["type"] == "http.request":
            parts.append(message.get("body", b""))
            if max(announced, size + len(parts[-1])) > max_bytes:
                raise HTTPException(413, f"A body may hold at most {max_bytes:,} bytes.")
            size += call.runtime.hold_body(len(parts[-1]), size)
            if not message.get("more_body"):
                return b"".join(parts)
            message = await receive()
    finally:
        call.runtime.body_bytes -= size
    raise HTTPException(_CLIENT_LEFT, "The client left before it had sent its request.")


async def _refuse(call: ApiCall, error: Exception, send: Send) -> None:
    if isinstance(error, UnknownAttributeError) and not call.runtime.changes.ever_read:
        error = ServingError("The store cannot be read, and the request needs an attribute.")
    refusal = as_http(error)
    call.status = refusal.status_code
    if call.status != _CLIENT_LEFT:
        await problem_reply(refusal, call.request_id)(call.scope, call.receive, send)
    if isinstance(error, Overloaded):
        call.loaded.meter.series("shed", call.route).inc()
    # The detail of a client's error may quote personal data, and the client has it anyway.
    if call.status >= 500:
        call.note = (call.note or {}) | {"detail": refusal.detail}
    call.record(error if call.status == 500 else None)


def _check_encoding(raw_path: bytes) -> None:
    """The server has replaced what it could not decode, which would name another id."""
    try:
        unquote_to_bytes(raw_path).decode()
    except UnicodeDecodeError:
        raise HTTPException(400, "The id in the path is not percent-encoded UTF-8.") from None


def _wrong_kind(call: ApiCall, policy: Policy) -> HTTPException:
    other = "/v1/recommend" if call.loaded.kind == RECOMMENDER else "/v1/score"
    return HTTPException(
        409,
        f"{call.route} needs a {policy.kind} release, and this gateway serves a "
        f"{call.loaded.kind} release. Call {other}.",
    )
