"""The console: a page at `/` that shows what is served, and the routes that only it calls."""

from __future__ import annotations

from ..json_routes import Gateway
from .files import add_files
from .routes import ConsoleRoutes


def add_console(app: Gateway) -> None:
    add_files(app)
    for route in ConsoleRoutes(app.runtime).routes():
        app.add_json_route(route)
