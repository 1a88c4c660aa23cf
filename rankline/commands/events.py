"""`rankline events`."""

from __future__ import annotations

import re
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import typer

from rankline_contract.errors import ConfigError, StorageError
from rankline_releases.text import printable

from ..api.erasure import writing_table
from .terminal import RepositoryOption, StoreOption, tell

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
            help="Only events with this time or a later one: epoch seconds, or ISO 8601 such as "
            "2024-01-31 (UTC by default).",
        ),
    ] = None,
) -> None:
    """Write the stored events as a log that `train` reads. The gateway may keep running.

    Erased users are left out, and listed by hash in FILE.erased.json.
    """
    from rankline_contract.recommender.history import session_user
    from rankline_releases.copies.registry import DUMP
    from rankline_server.store import open_scan
    from rankline_training.reading.formats import dumps
    from rankline_training.reading.formats.writing import check_target

    check_target(out)
    start = None if since is None else epoch_seconds(since)
    _require_recommender(repository)
    scan = open_scan(store, repository)
    fields = attrgetter("user_id", "session_id", "item_id", "time", "received", "type", "id")
    with writing_table(repository, DUMP, out, tell):
        rows = dumps.gather(list(map(fields, page)) for page in scan.pages(start))
        owners = rows["user_id"].fill_null(session_user("") + rows["session"])
        void = rows["received"] < dumps.limits(owners, scan.void)
        rows = rows.filter(~void.fill_null(False))
        dumps.write_dump(rows, scan.erased, out)
    if rows.height:
        users, sessions = (rows[name].drop_nulls().n_unique() for name in ("user_id", "session"))
        said = f"Wrote {rows.height:,} event(s) of {users:,} user(s) and {sessions:,} session(s) to"
    else:
        said = f"The store has no events{f' since {since}' if since else ''}. Wrote an empty"
    typer.echo(printable(f"{said} {out}."))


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


def _require_recommender(repository: Path) -> None:
    from rankline_contract.manifest.live import read_live
    from rankline_contract.manifest.release import CLICK, Manifest

    if not repository.is_dir():
        raise StorageError(f"{repository} is not a folder. Give --repository as for `serve`.")
    if (live := read_live(repository)) is None:
        return
    manifest = Manifest.read(repository / live.entry_model / str(live.number))
    if manifest.kind == CLICK:
        raise ConfigError(f"{repository} holds a click model, whose gateway stores no events.")
