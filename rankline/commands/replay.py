"""`rankline replay`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

from rankline_contract.errors import ConfigError, StorageError

from .columns import with_columns
from .evaluate import metrics_table
from .terminal import JsonOption, RepositoryOption, tell

if TYPE_CHECKING:
    from rankline_training.reading import Columns


@with_columns
def replay(
    data: Annotated[str, typer.Argument(help="Events that came after the release's log.")],
    repository: RepositoryOption,
    columns: Columns,
    requests: Annotated[
        int, typer.Option(min=1, help="The most lists to ask for and score.", metavar="N")
    ] = 10_000,
    as_json: JsonOption = False,
) -> None:
    """Post a later log to the live release, event by event, and score it beside the baselines."""
    import asyncio

    from rankline_contract.manifest.release import CLICK, Release
    from rankline_training.fit.progress import Progress
    from rankline_training.reading import read_events
    from rankline_training.reading.report import skipped_notes
    from rankline_training.recommender.run import Run
    from rankline_training.recommender.warm.reading import earlier_reading
    from rankline_training.runs.provenance import live_run

    from ..api.replay import replay

    release, run = Release.live(repository), None
    if release.kind == CLICK:
        raise ConfigError(f"{repository} holds a click model, and replay is for recommenders.")
    try:
        run = Run.open(live_run(repository) or repository)
    except StorageError:
        tell(f"The run of release {release.name} cannot be read, so repeat its reading options.")
    log = read_events(data, columns, earlier_reading(run))
    for note in (*skipped_notes(log.skipped), *log.notes):
        tell(note)
    with Progress().lines(f"Replaying {log.frame.height:,} events") as show:
        report = asyncio.run(replay(log.frame, release, requests, tell, show))
    if as_json:
        return typer.echo(json.dumps(report, indent=1))
    sections = {f"Release {release.name}": report, "First-time visitors": report.get("first_time")}
    for title, part in sections.items():
        if part:
            table = metrics_table(part["metrics"], report["served"])
            typer.echo(f"\n{title}, {part['requests']:,} requests\n{table}")
