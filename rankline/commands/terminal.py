"""What the commands share in talking to a terminal."""

from __future__ import annotations

import json
import re
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_contract.errors import ConfigError
from rankline_releases.text import printable

if TYPE_CHECKING:
    from rankline_releases.repository import Repository


def _local(path: Path) -> Path:
    # A path has lost the second slash.
    if re.match(r"(s3|gs|az|file):/", str(path)):
        raise typer.BadParameter(
            "This command takes a folder. Use `releases pull` and `push`, or `serve --follow`."
        )
    return path


RepositoryOption = Annotated[
    Path,
    typer.Option("--repository", metavar="DIR", callback=_local, help="The model repository."),
]
AnyRepositoryOption = Annotated[
    str,
    typer.Option(
        "--repository",
        metavar="DIR|URL",
        help="The model repository: a folder, or the address that it was pushed to.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON only.")]
StoreOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|URL",
        envvar="RANKLINE_STORE",
        help="The gateway's store, as for `serve`. By default store.sqlite in the repository.",
    ),
]


def open_repository(place: str) -> AbstractContextManager[Repository]:
    """A remote one's changes are committed at the end of the block."""
    from rankline_releases.repository import Repository

    if "://" not in place:
        return nullcontext(Repository.at(Path(place)))
    from rankline_releases.remote.editing import editing

    return editing(place)


def tell(message: str) -> None:
    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Turn the first Ctrl-C or SIGTERM into KeyboardInterrupt, and let the clean-up finish."""
    signals = (signal.SIGINT, signal.SIGTERM)

    def interrupt(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in signals}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def json_object(text: str, option: str) -> dict[str, Any]:
    try:
        if isinstance(found := json.loads(text), dict):
            return found
        cause = "it is no object"
    except ValueError as error:
        cause = str(error)
    raise ConfigError(f"{option} takes a JSON object, in single quotes for the shell: {cause}.")
