"""`rankline train`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import _api
from .columns import with_columns
from .evaluate import report_text
from .terminal import tell

if TYPE_CHECKING:
    from rankline_training.reading import Columns


@with_columns
def train(
    data: Annotated[str, typer.Argument(help="An event log: a user, an item and perhaps a time.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new folder for the run.")],
    columns: Columns,
    items: Annotated[str | None, typer.Option(metavar="FILE", help="Item attributes.")] = None,
    users: Annotated[str | None, typer.Option(metavar="FILE", help="User attributes.")] = None,
    recipe: Annotated[
        str, typer.Option(help="default, hstu, hstu-large, sasrec, two-tower or a YAML file.")
    ] = "default",
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. Repeatable."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an unfinished run.")] = False,
) -> None:
    """Train a recommender on an event log, and test it beside simple baselines."""
    from rankline_training.recipe_files import parse_overrides
    from rankline_training.run_record import REPORT_FILE

    settings = parse_overrides(changes or [])
    _api.train(
        data,
        out,
        items=items,
        users=users,
        recipe=recipe,
        settings=settings,
        columns=columns,
        resume=resume,
    )
    typer.echo(report_text(_api.evaluate(out)))
    tell(f"\nReport: {out / REPORT_FILE}")
    tell(f"Next: rankline export {shlex.quote(str(out))} --repository model_repository")
