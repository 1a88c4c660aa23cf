"""Finds items by title or id, most popular first, in turns short enough for the event loop."""

from __future__ import annotations

import asyncio
from time import monotonic
from weakref import WeakKeyDictionary

import numpy as np

from rankline_contract.catalogue.items import Catalogue
from rankline_server.store.changes import Changes

from .items import title_of

FOUND = 12
IDLE_SECONDS = 300.0
_PAGE_ITEMS = 128
_TURN_SECONDS = 0.001


class Search:
    """Keeps the folded text of the items that it has gone through, until it is idle."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._serial = changes.serial
        self._pages: WeakKeyDictionary[Catalogue, dict[int, str]] = WeakKeyDictionary()
        self._forgetting: asyncio.TimerHandle | None = None

    async def find(self, catalogue: Catalogue, text: str) -> list[str]:
        """The item with this id, then those whose title and id hold every word.

        One more than `FOUND` tells that there are others.
        """
        pages, words = self._pages_of(catalogue), text.casefold().split()
        found = dict.fromkeys(id_ for id_ in (text, text.strip()) if id_ in catalogue.index)
        turn_ends = monotonic() + _TURN_SECONDS
        # Pages are kept, so they follow an order that stays. New items come after it.
        order = catalogue.released_trends.top(catalogue.released)
        order = np.append(order, np.arange(catalogue.released, len(catalogue)))
        for start in range(0, len(order), _PAGE_ITEMS):
            items = order[start : start + _PAGE_ITEMS]
            if start not in pages or pages[start].count("\n") + 1 < len(items):
                pages[start] = _page(catalogue, items.tolist())
            if all(word in pages[start] for word in words):
                for item, line in zip(items.tolist(), pages[start].split("\n"), strict=True):
                    if all(word in line for word in words):
                        found[catalogue.ids[item]] = None
                if len(found) > FOUND:
                    break
            if monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = monotonic() + _TURN_SECONDS
        return list(found)[: FOUND + 1]

    def _pages_of(self, catalogue: Catalogue) -> dict[int, str]:
        self._serial, changes = self._changes.items_after(self._serial)
        title = catalogue.attributes.title_name
        if any(title in (change.attributes or ()) for change in changes):
            self._pages.clear()
        if self._forgetting is not None:
            self._forgetting.cancel()
        self._forgetting = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._pages.clear)
        return self._pages.setdefault(catalogue, {})


def _page(catalogue: Catalogue, items: list[int]) -> str:
    lines = (f"{catalogue.ids[item]} {title_of(catalogue, item) or ''}" for item in items)
    return "\n".join(line.replace("\n", " ") for line in lines).casefold()
