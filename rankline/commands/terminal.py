"""What the commands share in talking to a terminal."""

from __future__ import annotations

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_contract.errors import ConfigError
from rankline_releases.text import printable

if TYPE_CHECKING:
    from rankline_releases.repository import Repository

RepositoryOption = Annotated[
    Path, typer.Option("--repository", metavar="DIR", help="The Triton model repository.")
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


def open_repository(path: Path) -> Repository:
    from rankline_releases.repository import Repository

    return Repository.at(path)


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
