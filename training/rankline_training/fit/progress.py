"""Tells the user how long work is going: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

Say = Callable[[str], None]


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        # Under torchrun, rank 0 speaks for all.
        quiet = quiet or os.environ.get("RANK", "0") != "0"
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True, emoji=False)

    @contextmanager
    def bar(self, title: str) -> Iterator[Callable[[float], None]]:
        """Yield a function that takes the share done."""
        with bars.Progress(
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        ) as display:
            task = display.add_task(title, total=1)
            yield lambda done: display.update(task, completed=done)
