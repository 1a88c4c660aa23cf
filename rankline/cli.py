"""The `rankline` command."""

from __future__ import annotations

import os
import sys
import time
from typing import Annotated

import typer

from rankline_contract.errors import NotPromotedError, RanklineError

from .commands.bench import bench
from .commands.demo import demo
from .commands.erase import erase
from .commands.evaluate import evaluate
from .commands.events import events
from .commands.export import export
from .commands.impressions import impressions
from .commands.inspect import inspect
from .commands.label import label
from .commands.metavars import WithMetavars
from .commands.predict import predict
from .commands.releases import releases
from .commands.replay import replay
from .commands.serve import serve
from .commands.settings import settings
from .commands.terminal import tell
from .commands.train import train
from .commands.variants import variants

_MISTAKE, _NOT_PROMOTED = 2, 3
_WAIT_FOR_RANK_0 = 5

app = typer.Typer(
    cls=WithMetavars, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
_FIRST_STEPS = demo, inspect, train, evaluate, export, serve
for command in (*_FIRST_STEPS, settings, replay, predict, label, bench, erase):
    app.command()(command)
app.add_typer(releases, name="releases")
app.add_typer(variants, name="variants")
app.add_typer(events, name="events")
app.add_typer(impressions, name="impressions")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(version("rankline"))
        raise typer.Exit


@app.callback()
def _rankline(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """From an interaction log to a live recommender. Start with `rankline demo`."""


def main() -> None:
    try:
        app(prog_name="rankline")
    except NotPromotedError as error:
        tell(str(error))
        sys.exit(_NOT_PROMOTED)
    except (RanklineError, OSError) as error:
        if os.environ.get("RANK", "0") != "0":
            # If rank 0 has the same error, torchrun ends this process, and it is printed once.
            time.sleep(_WAIT_FOR_RANK_0)
        tell(f"Error: {error}")
        sys.exit(_MISTAKE)
