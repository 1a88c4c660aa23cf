"""`rankline erase`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from rankline_releases.text import printable

from ..api import erasure
from .terminal import JsonOption

_PENDING = 3


def erase(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH",
            help="Runs, dumps, impression logs or output of `predict`, or folders that hold them.",
        ),
    ] = None,
    user: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A user to erase. Repeat it for more.")
    ] = None,
    repository: Annotated[
        str | None,
        typer.Option(
            metavar="DIR|URL",
            help="Erase every user whom this repository has erased, from the repository, its "
            "store and every file that it tracks. It tracks each PATH from then on.",
        ),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|URL",
            help="The gateway's store, as for `serve`. By default RANKLINE_STORE, or else "
            "store.sqlite in the repository.",
        ),
    ] = None,
    tombstones: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Erase the users in this erased.json too.")
    ] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Treat tracked files that cannot be found as deleted.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Erase users from runs, dumps and logs. Exits with code 3 if anything is pending."""
    pending = erasure.erase(
        *paths or (),
        users=user or (),
        repository=repository,
        store=store,
        tombstones=tombstones,
        forget=forget,
    )
    if as_json:
        typer.echo(json.dumps({"pending": pending}, indent=1))
    else:
        lines = [f"Pending: {printable(reason)}" for reason in pending]
        typer.echo("\n".join(lines) or "No erased user is left in these files.")
    if pending:
        raise typer.Exit(_PENDING)
