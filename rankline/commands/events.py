"""`rankline events`."""

from __future__ import annotations

import os
import re
import secrets
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import typer

from rankline_contract.errors import ConfigError, StorageError
from rankline_releases.text import printable

from ..api.erasure import writing_table
from .terminal import RepositoryOption, StoreOption, tell

_SORT_MEGABYTES = "256"

events = typer.Typer(no_args_is_help=True, help="Work with the events that the gateway stores.")


@events.command()
def dump(
    repository: RepositoryOption,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet or .csv file to write.")],
    store: StoreOption = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Write only events with this time or a later one: epoch seconds, or ISO 8601 "
            "such as 2024-01-31 (UTC by default).",
        ),
    ] = None,
    new: Annotated[
        bool,
        typer.Option(
            "--new",
            help="Write only what has arrived since the dump that the live release was trained "
            "on, late events included. It overlaps that dump a little.",
        ),
    ] = False,
) -> None:
    """Write the stored events as a log that `train` reads. The gateway may keep running.

    Erased users are left out, and listed by hash in FILE.erased.json.
    """
    from rankline_releases.copies.registry import DUMP
    from rankline_server.store import open_scan

    scratch = sorting_folder(out)
    from rankline_training.reading.formats import dumping
    from rankline_training.reading.formats.writing import check_target

    check_target(out)
    start = None if since is None else epoch_seconds(since)
    require_recommender(repository)
    scan, received = open_scan(store, repository), _resume_at(repository) if new else 0
    fields = attrgetter("user_id", "session_id", "item_id", "time", "received", "type", "id")
    with writing_table(repository, DUMP, out, tell):
        pages = (map(fields, page) for page in scan.pages(start, received))
        written = dumping.dump(pages, scan.void, scan.erased, out, scratch)
    if written.events:
        said = (
            f"Wrote {written.events:,} event(s) of {written.users:,} user(s) and "
            f"{written.sessions:,} session(s) to"
        )
    else:
        which = f"{'new ' * new}events{f' since {since}' if since else ''}"
        said = f"The store has no {which}. Wrote an empty"
    typer.echo(printable(f"{said} {out}."))


def sorting_folder(out: Path) -> Path:
    """Call it before Polars is imported."""
    # By this name, an erasure finds what a killed dump has left.
    scratch = out.absolute().parent / f".{secrets.token_hex(4)}.{out.name}.parts-events"
    # Polars reads these as it starts. It then sorts on the disk what does not fit.
    os.environ.setdefault("POLARS_OOC_MEMORY_BUDGET_MB", _SORT_MEGABYTES)
    os.environ.setdefault("POLARS_OOC_SPILL_DIR", str(scratch))
    return scratch


def _resume_at(repository: Path) -> int:
    """0 unless the live release's run has learned from a dump that says where it ended."""
    from rankline_training.runs.provenance import live_run
    from rankline_training.runs.record import read_record

    run = live_run(repository)
    return 0 if run is None else read_record(run).data.resume_at or 0


def epoch_seconds(text: str, option: str = "--since") -> int:
    from rankline_contract.base.times import iso_seconds
    from rankline_contract.recommender.query import EARLIEST_TIME, LATEST_TIME

    with suppress(ValueError):
        if not re.fullmatch(r"-?[0-9]+", text):
            return int(iso_seconds(text) // 1)
        # Eight digits are more likely a date than a time in 1970.
        if len(text) != 8 and EARLIEST_TIME <= int(text) <= LATEST_TIME:
            return int(text)
    raise ConfigError(
        f"{option} {text[:40]!r} is not a time. Give epoch seconds, or ISO 8601 such as 2024-01-31 "
        "or 2024-01-31T08:00:00Z."
    )


def require_recommender(repository: Path) -> None:
    from rankline_contract.manifest.live import read_live
    from rankline_contract.manifest.release import CLICK, Manifest

    if not repository.is_dir():
        raise StorageError(f"{repository} is not a folder. Give --repository as for `serve`.")
    if (live := read_live(repository)) is None:
        return
    manifest = Manifest.read(repository / live.entry_model / str(live.number))
    if manifest.kind == CLICK:
        raise ConfigError(f"{repository} holds a click model, whose gateway stores no events.")
