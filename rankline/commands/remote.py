"""`rankline releases push` and `pull`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from rankline_contract.errors import NotPromotedError

from ..api.erasure import catch_up
from .terminal import RepositoryOption, tell

UrlArgument = Annotated[
    str,
    typer.Argument(
        metavar="URL",
        help="s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///PATH.",
    ),
]


def push(
    url: UrlArgument,
    repository: RepositoryOption,
    runs: Annotated[
        bool, typer.Option("--runs", help="Send the releases' runs too, for warm starts elsewhere.")
    ] = False,
) -> None:
    """Publish the repository to an object store, for `serve --follow`. Only what is new is sent."""
    from rankline_releases.remote import pushing
    from rankline_releases.remote.remote import Remote
    from rankline_releases.repository import Repository

    remote = Remote(url)
    overruled, live = pushing.push(remote, repository, runs), Repository.at(repository).live()
    catch_up(repository, tell)
    typer.echo(
        f"Sent {remote.sent_files:,} file(s), {remote.sent_bytes / 1e6:,.1f} MB. "
        f"Release {live.number} is live at {remote.url}."
    )
    if overruled is not None:
        reason = "A rollback has pinned the live one" if live.held else "What is live has changed"
        raise NotPromotedError(
            overruled.number,
            [f"{reason} at {remote.url} since the last push or pull, and is kept."],
            f"To serve it, run `rankline releases promote {overruled.number} --repository "
            f"{remote.url}`. Repeat any change of variants there too.",
        )


def pull(
    url: UrlArgument,
    repository: RepositoryOption,
    runs: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Put the live release's run in DIR, for a warm start."),
    ] = None,
) -> None:
    """Fetch a repository from an object store, or what has changed there."""
    from rankline_releases.remote import pulling
    from rankline_releases.remote.remote import Remote
    from rankline_releases.repository import Repository

    pulling.pull(Remote(url), repository, runs, tell)
    catch_up(repository, tell)
    found = Repository.at(repository)
    typer.echo(
        f"{repository} has {len(found.numbers())} release(s), and {found.live().number} is live."
    )
