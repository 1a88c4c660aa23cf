"""`rankline impressions`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from rankline_contract.errors import ConfigError
from rankline_releases.text import printable

from ..api.erasure import writing_table
from .events import require_recommender, sorting_folder
from .shown_lists import MoreLogs, Placements, Routes, Since, Until, Window, question_of
from .terminal import RepositoryOption, StoreOption, tell

# A label with fewer rows may have none in the validation or the test.
_ENOUGH_TO_LEARN = 100

impressions = typer.Typer(no_args_is_help=True, help="Work with the impression log.")


@impressions.command()
def dump(
    repository: RepositoryOption,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet or .csv file to write.")],
    shown_log: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH...",
            help="The impression logs to read. By default, those that this repository's gateways "
            "wrote.",
        ),
    ] = None,
    more_logs: MoreLogs = None,
    store: StoreOption = None,
    window: Window = "24h",
    route: Routes = None,
    placement: Placements = None,
    since: Since = None,
    until: Until = None,
) -> None:
    """Write a labelled row for each item that was shown, from which `train` makes a ranker.

    An event counts for the list whose request_id it echoes.
    """
    scratch = sorting_folder(out)
    from rankline_releases.copies.registry import IMPRESSION_ROWS
    from rankline_server.experiments.outcomes import Outcomes
    from rankline_server.experiments.report.reading import LogFiles
    from rankline_server.store import NO_STORE, open_scan
    from rankline_training.reading.formats.writing import check_target

    from ..api.impressions import write_rows

    check_target(out)
    require_recommender(repository)
    question = question_of(window, route, placement, since, until)
    logs = LogFiles([*(shown_log or ()), *(more_logs or ())] or _known_logs(repository))
    scan = None if store == NO_STORE else open_scan(store, repository)
    with writing_table(repository, IMPRESSION_ROWS, out, tell):
        outcomes = Outcomes(repository, logs, scan, question)
        rows, columns = write_rows(outcomes, out, scratch)
    counts = dict(zip(columns, map(outcomes.counts.__getitem__, outcomes.labels()), strict=True))
    found = ", ".join(f"{count:,} with {name}" for name, count in counts.items())
    typer.echo(printable(f"Wrote {rows:,} row(s) to {out}: {found}."))
    if logs.skipped:
        tell(f"{logs.skipped:,} damaged line(s) of the log were left out.")
    if not outcomes.counts:
        tell("No event echoes the request_id of these lists. Send it with each event.")
        return
    wanted = [name for name, count in counts.items() if count >= _ENOUGH_TO_LEARN]
    options = [part for name in wanted for part in ("--label-column", name)]
    tell("Next: " + shlex.join(["rankline", "train", str(out), *options, "--out", "RUN"]))


def _known_logs(repository: Path) -> list[Path]:
    from rankline_releases.copies.registry import IMPRESSIONS, read_copies
    from rankline_releases.erasure.impressions import log_files

    files = []
    for copy in (copy for copy in read_copies(repository) if copy.kind == IMPRESSIONS):
        if path := copy.find(repository):
            files += log_files(path)
        elif not copy.is_gone(repository):
            raise ConfigError(f"The log {copy.places[-1]} is on another machine. Give --shown-log.")
    if not files:
        raise ConfigError(f"{repository} knows of no impression log. Serve with --shown-log.")
    return files
