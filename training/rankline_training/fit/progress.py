"""Tells the user how long work is going: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

Say = Callable[[str], None]

_LINE_SECONDS = 5


def time_left(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 120:
        return f"about {minutes / 60:.1f} h left"
    return f"about {minutes} min left" if seconds >= 100 else f"about {max(seconds, 1):.0f} s left"


def every_few_seconds(say: Say, title: str) -> Callable[[float], None]:
    """A function that takes the share done."""
    said = time.monotonic()

    def tell(done: float) -> None:
        nonlocal said
        if time.monotonic() - said > _LINE_SECONDS:
            say(f"{title}: {done:.0%}")
            said = time.monotonic()

    return tell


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

    @contextmanager
    def lines(self, title: str) -> Iterator[Callable[[float], None]]:
        """Like `bar`, for work that says nothing else: off a terminal, a line now and then."""
        self.say(title)
        with self.bar("") as show:
            yield show if self._console.is_terminal else every_few_seconds(self.say, title)
