"""The text around a user's token."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from rankline_contract.errors import DataError

TITLE, DESCRIPTION = "{title}", "{description}"
_PLACEHOLDER = re.compile(f"({re.escape(TITLE)}|{re.escape(DESCRIPTION)})")


class ItemText(NamedTuple):
    title: str
    description: str


class Prompt(NamedTuple):
    before: str = "For the customer"
    after: str = f"\nTitle:\n{TITLE}\nAbout:\n{DESCRIPTION}\nTitle for this customer:\n"

    def pieces(self) -> list[str]:
        """Of `after`, with each placeholder as a piece of its own."""
        return list(filter(None, _PLACEHOLDER.split(self.after)))

    def filled(self, item: ItemText) -> str:
        values = {TITLE: item.title, DESCRIPTION: item.description}
        return "".join(values.get(piece, piece) for piece in self.pieces())


def common_prompt(rows: Iterable[tuple[str, str, ItemText]]) -> Prompt:
    """The one that most rows were made from. Export has to fill it in for other items."""
    counts = Counter(Prompt(before, _with_blanks(after, item)) for before, after, item in rows)
    usable = [prompt for prompt in counts if TITLE in prompt.after]
    if not usable:
        raise DataError(
            "No row's prompt2 holds its original_title, so there is no telling how to ask for "
            "another item's title. Leave out prompt1 and prompt2 to use Rankline's."
        )
    # A row with no description does not show where one would go.
    return max(usable, key=lambda prompt: (DESCRIPTION in prompt.after, counts[prompt]))


def _with_blanks(text: str, item: ItemText) -> str:
    # A description often repeats the title, so it goes first.
    if item.description not in ("", item.title):
        text = DESCRIPTION.join(text.rsplit(item.description, 1))
    return text.replace(item.title, TITLE, 1)
