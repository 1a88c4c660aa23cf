"""A worker's copy of the item changes, erasures, placements and posted event types in the store.

A worker trusts its copy for one lease after reading the store, and a writer waits one lease before
it acknowledges. So a change is in force on every worker and replica once it is acknowledged, and
requests need not ask the store.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import takewhile
from time import monotonic
from typing import Any

import orjson

from rankline_contract.catalogue.conditions import ItemChange
from rankline_contract.recommender.history import Erased

from ..telemetry.logs import log_event
from .base import CHANGES_PAGE, ERASED, Change, Store, StoredChange, StoreError

LEASE_SECONDS = 0.25
_POLL_SECONDS = 0.1
_AVAILABLE, _ATTRIBUTE, _NAMED, _VISITED = "available", "attribute", "named", "visited"
_PLACEMENT, _TYPE, _MOST_TYPES = "placement", "type", 256
# A large write goes in parts, with time between them for every worker to take each one in.
_PART, _PART_PAUSE_SECONDS = 2_000, 0.02


def item_entries(change: ItemChange) -> list[Change]:
    """An entry for each field, so that writers never need to read, and the latest stands."""
    fields = (change.attributes or {}).items()
    entries = [_entry((_ATTRIBUTE, change.item_id, name), value) for name, value in fields]
    if change.available is not None:
        entries.append(_entry((_AVAILABLE, change.item_id), change.available))
    return entries or [_entry((_NAMED, change.item_id), True)]


def visited_entry(item_id: str) -> Change:
    """Says that several visitors have come to an item that a release lacks."""
    return _entry((_VISITED, item_id), True)


def placement_entry(name: str, fields: dict[str, Any] | None) -> Change:
    """None deletes it."""
    return _entry((_PLACEMENT, name), fields)


def _entry(key: tuple[object, ...], value: object) -> Change:
    return orjson.dumps(key).decode(), orjson.dumps(value).decode()


def _item_change(key: str, version: int, text: str) -> ItemChange:
    (kind, item_id, *name), value = orjson.loads(key), orjson.loads(text)
    attributes = {name[0]: value} if kind == _ATTRIBUTE else None
    available = value if kind == _AVAILABLE else None
    return ItemChange(item_id, attributes, available, version, kind == _VISITED)


class Changes:
    def __init__(self, store: Store | None) -> None:
        self.store = store
        self.erased: dict[int, int] = {}
        self.erasures = 0
        """Rises whenever `erased` changes."""
        self.serial = 0
        """The version of the latest change to an item."""
        self.availability_version = self.attributes_version = 0
        self.posted_types: frozenset[str] = frozenset()
        """Noted only while a release has no types."""
        self.placements: dict[str, str] = {}
        """The JSON of each."""
        self.trusted_until = 0.0 if store else math.inf
        self.failure: str | None = None
        self.ever_read = store is None
        self.on_items: Callable[[], None] = lambda: None
        self._items: dict[str, tuple[int, str]] = {}
        """As the store has them, which is compact and gives the garbage collector no work."""
        self._version = 0
        self._reading: asyncio.Task[None] | None = None
        self._large_write = asyncio.Lock()
        """Several at once would fill each other's pauses."""

    @property
    def failing(self) -> bool:
        return self.failure is not None

    def items_after(self, serial: int) -> tuple[int, Iterator[ItemChange]]:
        """The later changes in order, and the serial to go on from. With 0, any thread may ask."""
        latest, items = self.serial, self._items if serial else self._items.copy()
        later = list(takewhile(lambda entry: entry[1][0] > serial, reversed(items.items())))
        return latest, (_item_change(key, *entry) for key, entry in reversed(later))

    def availability(self) -> dict[str, bool]:
        """As it was last set for each item. Any thread may ask."""
        entries, start = self._items.copy().items(), f'["{_AVAILABLE}"'
        changes = (_item_change(key, *entry) for key, entry in entries if key.startswith(start))
        return {change.item_id: bool(change.available) for change in changes}

    def attribute_lines(self) -> Iterator[str]:
        """For `changed_attributes`, cut from the stored JSON unparsed. Any thread may ask."""
        start = f'["{_ATTRIBUTE}",'
        for key, (version, text) in reversed(self._items.copy().items()):
            if key.startswith(start):
                yield f"[{version},{key[len(start) : -1]},{text}]\n"

    async def put(self, entries: Sequence[Change]) -> None:
        """Store them, and return when this worker's copy has them."""
        assert self.store is not None
        async with self._large_write if len(entries) > _PART else nullcontext():
            for start in range(0, len(entries), _PART):
                if start:
                    await asyncio.sleep(_PART_PAUSE_SECONDS)
                await self.store.put_changes(entries[start : start + _PART])
                self.store_answered()
                # A read that is under way may have begun before the write.
                await self._read()
                await self._read()

    async def note_types(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self.posted_types]
        await self.put(
            [_entry((_TYPE, n), True) for n in new[: _MOST_TYPES - len(self.posted_types)]]
        )

    def add_erased(self, erased: Erased) -> None:
        for digest, until in erased.items():
            if until > self.erased.get(digest, -math.inf):
                self.erased[digest] = until
                self.erasures += 1

    async def keep_up(self) -> None:
        while self.store is not None:
            await asyncio.sleep(_POLL_SECONDS)
            await self._read()

    async def catch_up(self) -> None:
        """Return when the copy is as new as this call, or the store is known to fail."""
        now = monotonic()
        while self.trusted_until < now:
            await self._read()

    def store_answered(self) -> None:
        """A write has succeeded, so the next read must not take the store for failed."""
        if self.failing:
            self.trusted_until = 0.0

    async def _read(self) -> None:
        if self._reading is None:
            self._reading = asyncio.create_task(self._read_pages())
        await asyncio.shield(self._reading)

    async def _read_pages(self) -> None:
        assert self.store is not None
        try:
            while True:
                started = monotonic()
                version, page = await self.store.changes_after(self._version)
                self._take(page)
                self._version = version
                if len(page) < CHANGES_PAGE:
                    break
                await asyncio.sleep(0)
        except Exception as error:  # Serving goes on, whatever is wrong with the store.
            detail = str(error) if isinstance(error, StoreError) else repr(error)
            if not self.failing:
                log_event(logging.ERROR, "store_failed", detail=detail)
            self.failure, self.trusted_until = detail, math.inf
        else:
            if self.failing:
                log_event(logging.INFO, "store_recovered")
            self.failure, self.ever_read = None, True
            self.trusted_until = started + LEASE_SECONDS
        finally:
            self._reading = None

    def _take(self, page: Iterable[StoredChange]) -> None:
        before = self.serial
        for key, text, version in page:
            kind, name, *_ = orjson.loads(key)
            if kind == ERASED:
                self.add_erased({name: orjson.loads(text)})
            elif kind == _PLACEMENT and text == "null":
                self.placements.pop(name, None)
            elif kind == _PLACEMENT:
                self.placements[name] = text
            elif kind == _TYPE and len(self.posted_types) < _MOST_TYPES:
                self.posted_types |= {name}
            elif kind in (_AVAILABLE, _ATTRIBUTE, _NAMED, _VISITED):
                # It moves to the end, which keeps the entries in the order of their versions.
                self._items.pop(key, None)
                self._items[key] = version, text
                self.serial = version
                if kind == _AVAILABLE:
                    self.availability_version = version
                elif kind == _ATTRIBUTE:
                    self.attributes_version = version
        if self.serial != before:
            self.on_items()
