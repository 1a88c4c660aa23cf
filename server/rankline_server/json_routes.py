"""FastAPI with a short path for JSON routes.

Its middleware, dependency solving and reply validation cost about as much as the model. These
routes skip all three, and are declared to FastAPI as well, for /docs and for wrong methods.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .problems import problem_for
from .schemas import Problem

MAX_BODY_BYTES = 4 << 20

Handler = Callable[[Any], Awaitable[bytes]]

_JSON = (b"content-type", b"application/json")
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem} for status in (400, 413, 422, 503)
}


class Gateway(FastAPI):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._json_routes: dict[str, tuple[Callable[[bytes], Any], Handler]] = {}

    def add_json_route(
        self,
        path: str,
        body: type[BaseModel],
        reply: type[BaseModel],
        handle: Handler,
        summary: str,
    ) -> None:
        """`handle` takes a validated `body` and returns the JSON of a `reply`."""

        async def declared(request: Any) -> Response:
            return Response(await handle(request), media_type="application/json")

        declared.__annotations__["request"] = body
        name = path.rpartition("/")[2]
        self.post(path, response_model=reply, responses=_PROBLEMS, summary=summary, name=name)(
            declared
        )
        self._json_routes[path] = body.model_validate_json, handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._json_routes.get(scope["path"]) if scope.get("method") == "POST" else None
        if route is None:
            return await super().__call__(scope, receive, send)
        validate, handle = route
        try:
            content = await handle(validate(await _read_body(receive)))
        except Exception as error:  # Every failure becomes a problem reply.
            return await problem_for(error)(scope, receive, send)
        headers = [_JSON, (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})


async def _read_body(receive: Receive) -> bytes:
    parts, size = [], 0
    while True:
        message = await receive()
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, f"A body may hold at most {MAX_BODY_BYTES:,} bytes.")
        if not message.get("more_body"):
            return b"".join(parts)
