"""What the commands share in talking to a terminal."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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


def printable(text: str) -> str:
    """Spell out control characters, with which a file could otherwise steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def tell(message: str) -> None:
    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)


def table(rows: Sequence[Sequence[str]], indent: int = 2) -> str:
    """Plain text, as wide as its cells need, so that a pipe gets every row whole."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=sys.maxsize, height=1, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(grid)
    return "\n".join((" " * indent + line).rstrip() for line in capture.get().splitlines())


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
