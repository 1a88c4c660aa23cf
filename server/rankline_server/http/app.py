"""The HTTP gateway: one worker's FastAPI application."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import version

from fastapi.openapi.docs import get_swagger_ui_html
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..common.options import GatewayOptions
from ..loading.switching import Prepare, Releases
from .console import add_console
from .json_routes import Gateway
from .routes.reading import ReadRoutes
from .routes.status import add_status_routes
from .routes.writing import WriteRoutes
from .runtime import Runtime


def create_gateway(
    open_releases: Callable[[Prepare], Releases], options: GatewayOptions
) -> Gateway:
    """Serve it with uvicorn's `http` set to its `protocol`, which bounds what clients can hold."""
    runtime = Runtime(open_releases, options)
    # A proxy may strip a path prefix that the gateway never sees, so every link is relative.
    app = Gateway(
        runtime,
        title="Rankline",
        version=version("rankline"),
        servers=[{"url": "."}],
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_route("/docs", _docs, include_in_schema=False)
    app.add_route("/docs/", _to_docs, include_in_schema=False)
    for route in [*ReadRoutes(runtime).routes(), *WriteRoutes(runtime).routes()]:
        app.add_json_route(route)
    add_status_routes(app)
    add_console(app)
    return app


async def _docs(_: Request) -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="Rankline")


async def _to_docs(_: Request) -> Response:
    return RedirectResponse("../docs")
