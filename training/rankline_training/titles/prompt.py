"""The text around a user's token."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankline_contract.errors import DataError

TITLE, DESCRIPTION = "{title}", "{description}"


class ItemText(NamedTuple):
    title: str
    description: str


class Prompt(NamedTuple):
    before: str = "For the customer"
    after: str = f"\nTitle:\n{TITLE}\nAbout:\n{DESCRIPTION}\nTitle for this customer:\n"

    def pieces(self) -> list[str]:
        """Of `after`, with each placeholder as a piece of its own."""
        return list(
            filter(None, re.split(f"({re.escape(TITLE)}|{re.escape(DESCRIPTION)})", self.after))
        )

    def filled(self, item: ItemText) -> str:
        values = {TITLE: item.title, DESCRIPTION: item.description}
        return "".join(values.get(piece, piece) for piece in self.pieces())


def common_prompt(rows: Iterable[tuple[str, str, ItemText]]) -> Prompt:
    """The one that most rows were made from. Export has to fill it in for other items."""
    counts = Counter((has_both, prompt) for row in rows for has_both, prompt in _sources(*row))
    if not counts:
        raise DataError(
            "No row's prompt2 holds its original_title, so there is no telling how to ask for "
            "another item's title. Leave out prompt1 and prompt2 to use Rankline's."
        )
    return max(counts, key=lambda found: (found[0], counts[found]))[1]


def _sources(before: str, after: str, item: ItemText) -> Iterator[tuple[bool, Prompt]]:
    # A description often repeats the title, so it goes first.
    head, found, tail = after.rpartition(item.description) if item.description else ("", "", "")
    for part, template in ((head + tail, f"{head}{DESCRIPTION}{tail}"), (after, after))[
        not found :
    ]:
        if item.title in part:
            yield template != after, Prompt(before, template.replace(item.title, TITLE, 1))
            return
