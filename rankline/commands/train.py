"""`rankline train`."""

from __future__ import annotations

import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..api import functions
from .columns import with_columns
from .evaluate import report_text
from .terminal import tell

if TYPE_CHECKING:
    from rankline_training.reading import Columns


@with_columns
def train(
    data: Annotated[
        str,
        typer.Argument(
            help="An event log, or rows with a click label: a file, a folder, a quoted glob or a "
            "URL."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new folder for the run.")],
    columns: Columns,
    items: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A file of item attributes, with one row for each item."),
    ] = None,
    users: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A file of user attributes, with one row for each user."),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="What to train: default, hstu, hstu-large, sasrec, two-tower, tdm, hllm or "
            "llm-id; a baseline (popular, recently-viewed, buy-again or transitions); dlrm, "
            "dlrm-dynamic or mmoe for labelled rows; hllm-creator for labelled titles; or a "
            "YAML file. By default the data decides, and a warm start uses the earlier run's "
            "recipe.",
            metavar="NAME|FILE",
        ),
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change one setting, with its value in YAML. `rankline settings` lists the keys. "
            "Repeatable.",
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Continue an unfinished run from its last checkpoint, with the same data and "
            "recipe.",
        ),
    ] = False,
    warm_start: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN",
            help="Continue training this run on new data. Give a repository to continue the run "
            "of its live release.",
        ),
    ] = None,
    afresh: Annotated[
        bool,
        typer.Option(
            "--afresh",
            help="With --warm-start, train new models from scratch on the earlier run's events "
            "and the new ones.",
        ),
    ] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION",
            help="With --warm-start, stop using one of the earlier run's reading options, such as "
            "min-rating, or all of them with 'all'. Repeatable.",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="Finish the whole command within this many minutes, training less if need be.",
        ),
    ] = None,
    nproc: Annotated[
        int,
        typer.Option(
            min=1, max=256, help="Train with this many processes on this machine.", metavar="N"
        ),
    ] = 1,
) -> None:
    """Train a recommender or a click model, and test it beside simple baselines."""
    if nproc > 1 and "RANK" not in os.environ:
        from rankline_training.fit.distributed.launch import launch

        raise typer.Exit(launch(nproc, sys.argv[1:]))

    from rankline_contract.manifest.live import LIVE_FILE
    from rankline_releases.files.runs import REPORT_FILE
    from rankline_training.config.loading import parse_overrides
    from rankline_training.runs.record import TITLES, read_record

    settings = parse_overrides(changes or [])
    functions.train(
        data,
        out,
        items=items,
        users=users,
        recipe=recipe,
        settings=settings,
        columns=replace(columns, forget=tuple(forget or ())),
        resume=resume,
        warm_start=warm_start,
        afresh=afresh,
        minutes=_left_of(minutes),
    )
    if os.environ.get("RANK", "0") != "0":
        return
    typer.echo(report_text(functions.evaluate(out)))
    tell(f"\nReport: {out / REPORT_FILE}")
    is_repository = warm_start is not None and (warm_start / LIVE_FILE).exists()
    repository = str(warm_start) if is_repository else "model_repository"
    runs = ["RUN", "--titles", str(out)] if read_record(out).kind == TITLES else [str(out)]
    tell("Next: " + shlex.join(["rankline", "export", *runs, "--repository", repository]))


def _left_of(minutes: float | None) -> float | None:
    """Starting Python counts too, and with --nproc so does starting the ranks."""
    if minutes is None or not minutes > 0:
        return minutes
    import psutil

    from rankline_training.fit.distributed.ranks import LAUNCHER_VARIABLE

    command = psutil.Process(int(os.environ.get(LAUNCHER_VARIABLE, os.getpid())))
    return max(minutes - (time.time() - command.create_time()) / 60, sys.float_info.min)
