"""The HTTP gateway: one worker's FastAPI application."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import version

from .console import add_console
from .json_routes import Gateway
from .options import GatewayOptions
from .read_routes import ReadRoutes
from .runtime import Runtime
from .status_routes import add_status_routes
from .switching import Prepare, Releases
from .write_routes import WriteRoutes


def create_gateway(
    open_releases: Callable[[Prepare], Releases], options: GatewayOptions
) -> Gateway:
    """Serve it with uvicorn's `http` set to its `protocol`, which bounds what clients can hold."""
    runtime = Runtime(open_releases, options)
    app = Gateway(runtime, title="Rankline", version=version("rankline"), redoc_url=None)
    for route in [*ReadRoutes(runtime).routes(), *WriteRoutes(runtime).routes()]:
        app.add_json_route(route)
    add_status_routes(app)
    add_console(app)
    return app
