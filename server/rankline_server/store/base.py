"""What every store does. Ids are raw, so that what is stored outlives releases."""

from __future__ import annotations

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import orjson

from rankline_contract.catalogue.visits import Visit
from rankline_contract.errors import ConfigError, ServingError
from rankline_contract.recommender.mapping import StoredEvent
from rankline_contract.recommender.query import MAX_LIST

FORMAT_VERSION = 3
MOST_EVENTS_READ = MAX_LIST
RECEIPT_SECONDS = 30 * 86_400
"""How long an `event_id` is known after its event was erased or has expired."""
CHANGES_PAGE = 5_000
SCAN_PAGE = 5_000
VISITS_PAGE = 2_000
VISIT_SECONDS = 30 * 86_400
"""How long a visit is kept, for workers that start later."""
ERASED = "erased"

Change = tuple[str, str]
"""A key and its value, both JSON. The latest value of a key stands."""
StoredChange = tuple[str, str, int]
"""A change and its version, which is when it was made, in epoch microseconds."""

_PROBE_SECONDS = 1.0
_RANDOM = random.Random()


class StoreError(ServingError):
    """The store failed. A write may or may not have taken place."""


class NewEvent(NamedTuple):
    user_id: str | None
    session_id: str | None
    item_id: str
    time: int
    received: int
    """Epoch microseconds. It orders the events of one second."""
    type: str | None = None
    event_id: str | None = None
    request_id: str | None = None
    id: int = 0
    """The store gives it if it is 0, and it never changes."""
    value: float | None = None
    is_visit: bool = False
    """Whether it counts towards its item's popularity."""
    logged: int | None = None
    """When the training log last has this user on this item."""
    logged_last: tuple[int, int] | None = None
    """The time of the user's last event there, and its item's key."""


class WriteHealth:
    def __init__(self, try_a_write: Callable[[], Awaitable[None]], always: bool) -> None:
        """Unless `always`, a write is tried only after one has failed."""
        self._try_a_write, self._always = try_a_write, always
        self.failure: str | None = None
        """Why this worker's writes fail, or None while they work."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.failure = str(error)
            raise

    async def keep_up(self) -> None:
        while True:
            if self._always or self.failure:
                with suppress(StoreError), self.watching():
                    await self._try_a_write()
                    self.failure = None
            await asyncio.sleep(_PROBE_SECONDS)


class Store(Protocol):
    """A write is durable when it returns. Any method may raise StoreError, and none hangs."""

    health: WriteHealth

    async def add(self, events: Sequence[NewEvent]) -> int:
        """Store all or none, and return how many were new. Both ids in an event merge them."""

    async def read(
        self, user_id: str | None, session_id: str | None
    ) -> tuple[list[StoredEvent], list[StoredEvent]]:
        """The latest events of the user and of the session, as of one moment, in any order."""

    def scan(self, since: int | None = None, received: int = 0) -> AsyncIterator[list[NewEvent]]:
        """Pages of the events from the time `since` and the receipt `received` on, in any order.

        An event that is stored throughout comes once, even if its session merges meanwhile. It has
        a `user_id`, or else as `session_id` the hex of the session's hash, and in place of
        its `event_id` an `id`.
        """

    async def merge(self, session_id: str, user_id: str) -> None:
        """Move the session's events to the user."""

    async def erase(self, user_id: str, until: int) -> dict[int, int]:
        """Delete the user and each session that logged in as them. Returns their tombstones."""

    async def put_changes(self, changes: Sequence[Change]) -> None: ...

    async def changes_after(self, version: int) -> tuple[int, list[StoredChange]]:
        """A page of later changes, oldest first, and the version to go on from.

        Versions follow the clock, so they go on rising in a store that has lost its data.
        """

    async def visits_after(self, version: int) -> list[Visit]:
        """A page of later visits, oldest first. They name no visitor, and outlive sessions.

        An event that is not its visitor's latest on its item makes none. An erasure deletes them.
        """

    async def tidy(self) -> list[str]:
        """Purge what is erased or has expired. Returns why erased data may still be on disk."""

    async def close(self) -> None: ...


def fingerprint(text: str) -> bytes:
    """Stands for an id that is only ever compared, such as a session's, which may be a secret."""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def new_id(event: NewEvent) -> int:
    """Without an `event_id`, two events that agree in every field are still two."""
    if event.event_id:
        return id_from(fingerprint(event.event_id))
    return event.id or _RANDOM.getrandbits(63) or 1


def version_1_id(time: int, received: int, item_id: str, kind: str | None, place: int | str) -> int:
    """Version 1 kept no ids. `place` parts equal events: SQLite's rowid, or the Redis writer."""
    fields = orjson.dumps((time, received, item_id, kind, place))
    return id_from(hashlib.blake2b(fields, digest_size=8).digest())


def id_from(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True) or 1


def tombstone(digest: int, until: int) -> Change:
    return orjson.dumps((ERASED, digest)).decode(), str(until)


def in_order(events: Iterable[NewEvent]) -> list[NewEvent]:
    return sorted(events, key=lambda event: (event.time, event.received))


def logins(events: Sequence[NewEvent]) -> list[tuple[str, str]]:
    """The distinct (session, user) pairs that these events join."""
    pairs = ((e.session_id, e.user_id) for e in events if e.session_id and e.user_id)
    return list(dict.fromkeys(pairs))


def missing(store: object) -> ConfigError:
    return ConfigError(
        f"There is no store at {store}. `rankline serve` makes one when it starts. If it runs "
        "with --store or RANKLINE_STORE, give the same here."
    )


def check_version(version: int, store: object) -> None:
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"The store {store} has format version {version}, and this Rankline reads up to "
            f"{FORMAT_VERSION}. Upgrade Rankline."
        )
