"""What the commands share in talking to a terminal."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

RepositoryOption = Annotated[
    Path, typer.Option("--repository", metavar="DIR", help="The Triton model repository.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON only.")]


def printable(text: str) -> str:
    """Spell out control characters, with which a file could otherwise steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def tell(message: str) -> None:
    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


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
