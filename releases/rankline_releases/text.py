"""Text for a terminal."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """Spell out control characters, with which a file could otherwise steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[str]], indent: int = 2, right: Collection[int] = ()) -> str:
    """Plain text, as wide as its cells need, so that a pipe gets every row whole."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    for place in right:
        grid.columns[place].justify = "right"
    console = Console(width=sys.maxsize, height=1, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(grid)
    return "\n".join((" " * indent + line).rstrip() for line in capture.get().splitlines())
