"""The HTTP gateway: one worker's FastAPI application."""

from __future__ import annotations

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib import resources
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rankline_contract.errors import RanklineError

from ..common.options import WorkerSetup
from .console import files, routes
from .keys import SECURITY_SCHEMES
from .problems import as_http, problem_reply
from .routes import placements, reading, status, writing
from .routing import ApiRoute
from .runtime import Runtime


class Gateway(FastAPI):
    """Serve it with uvicorn's `http` set to `runtime.connections.protocol`, for their limits."""

    def __init__(self, setup: WorkerSetup, supervisor: socket.socket | None = None) -> None:
        api = reading.router, writing.router, placements.router, status.api
        routers = *api, status.probes, routes.router
        # Otherwise FastAPI looks for OpenTelemetry's providers anew in each request.
        is_traced = any(name.startswith(("OTEL_", "FASTAPI_OTEL_")) for name in os.environ)
        super().__init__(
            # Routes are tried in order, and `include_router` would match each request twice.
            routes=[route for router in (*routers, files.router) for route in router.routes],
            title="Rankline",
            version=version("rankline"),
            # A proxy may strip a path prefix that the gateway never sees, so links are relative.
            servers=[{"url": "."}],
            root_path_in_servers=False,
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            exception_handlers={HTTPException: self._refuse},
            lifespan=Gateway._running,
            telemetry=None if is_traced else {"tracing": False, "metrics": False, "logs": False},
        )
        self.runtime = Runtime(setup, supervisor)
        self.state.console = routes.Console(self.runtime.changes)
        self.startup_error: RanklineError | None = None
        self.add_route("/docs", _docs, include_in_schema=False)
        self.add_route("/docs/", _to_docs, include_in_schema=False)
        for name in ("swagger-ui-bundle.js", "swagger-ui.css"):
            self.add_route(f"/docs/{name}", partial(_docs_file, name), include_in_schema=False)
        if origins := setup.options.cors_origins:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )
        if setup.options.path_prefix:
            self.add_middleware(_under_prefix, setup.options.path_prefix)

    def openapi(self) -> dict[str, Any]:
        schema, keys = super().openapi(), self.runtime.keys
        for route in (r for r in self.routes if isinstance(r, ApiRoute) and r.include_in_schema):
            if keys.guard_writes if route.policy.writes else keys.guard_reads:
                schema["components"]["securitySchemes"] = SECURITY_SCHEMES
                for method in map(str.lower, route.methods or ()):
                    operation = schema["paths"][route.path_format][method]
                    operation["security"] = [{name: []} for name in SECURITY_SCHEMES]
        return schema

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        try:
            async with self.runtime.running():
                yield
        except RanklineError as error:
            self.startup_error = error
            raise

    async def _refuse(self, _: Request, error: Exception) -> Response:
        reply = problem_reply(as_http(error))
        self.runtime.count("requests", "other", str(reply.status_code))
        return reply


def _under_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    """A path without the prefix is answered too, for probes and for a proxy that strips it."""

    async def prefixed(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and f"{scope['path']}/".startswith(f"{prefix}/"):
            scope["root_path"] = prefix
            scope["path"] += "/" if scope["path"] == prefix else ""
        await app(scope, receive, send)

    return prefixed


async def _docs(_: Request) -> Response:
    """With nothing from another host, so that it works offline."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Rankline",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="console/icon.svg",
        swagger_ui_parameters={"validatorUrl": None},
    )


async def _docs_file(name: str, _: Request) -> Response:
    return FileResponse(str(resources.files("fastapi_offline") / "static" / name))


async def _to_docs(_: Request) -> Response:
    return RedirectResponse("../docs")
