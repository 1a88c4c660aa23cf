"""`rankline settings`."""

from __future__ import annotations

import textwrap
from typing import Annotated

import typer

from rankline_releases.text import printable

_WIDTH = 100


def settings(
    recipe: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE", help="The recipe whose settings to list, as for `train`."
        ),
    ] = "default",
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a setting first, such as retrieval.model, to see that model's own. "
            "Repeatable.",
        ),
    ] = None,
) -> None:
    """List the keys that `train --set` takes, with their defaults and meanings."""
    from rankline_training.config.listing import settings_of
    from rankline_training.config.loading import parse_overrides
    from rankline_training.train import NAMED_RECIPES, load_recipe

    for setting in settings_of(load_recipe(recipe, parse_overrides(changes or []))):
        typer.echo(printable(f"{setting.key} = {setting.default}  ({setting.allowed})"))
        for line in textwrap.wrap(setting.meaning, _WIDTH - 4, break_on_hyphens=False):
            typer.echo(f"    {printable(line)}")
    others = ", ".join(name for name in NAMED_RECIPES if name != recipe)
    footer = f"For another recipe's settings, add --recipe with one of: {others}."
    typer.echo("\n" + textwrap.fill(footer, _WIDTH, break_on_hyphens=False))
