"""The store that several replicas share. Each operation is one script, and so atomic."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import orjson

from rankline_contract.catalogue.trends import item_key
from rankline_contract.catalogue.visits import Visit
from rankline_contract.recommender.history import session_digest, user_digest
from rankline_contract.recommender.mapping import StoredEvent
from rankline_server.common.coalescing import CoalescingQueue

from ..base import (
    FORMAT_VERSION,
    RECEIPT_SECONDS,
    SCAN_PAGE,
    Change,
    NewEvent,
    StoredChange,
    WriteHealth,
    fingerprint,
    in_order,
    logins,
    new_id,
    tombstone,
    version_1_id,
)
from ..upkeep import Tidying, purge_time
from . import layout
from .link import READ_SECONDS, SLOW_SECONDS, RedisLink
from .purge import UNDER_WAY, RedisPurge

_Write = tuple[Sequence[NewEvent], Sequence[tuple[str, str]]]
"""Events, and the (session, user) pairs to merge."""

_SESSIONS_AN_ERASURE = 1_000


class RedisStore:
    def __init__(self, url: str, session_seconds: float) -> None:
        self._link, self._session_seconds = RedisLink(url), session_seconds
        self._adds = CoalescingQueue(self._add_all)
        self._reads = CoalescingQueue(self._read_all)
        self._changes = CoalescingQueue(self._change_all)
        purge = RedisPurge(self._link)
        self._tidying = Tidying(purge.run, purge.holds_erased, UNDER_WAY)
        self.health = WriteHealth(self._try_a_write, always=True)

    async def add(self, events: Sequence[NewEvent]) -> int:
        return await self._adds.submit((in_order(events), logins(events)), len(events))

    async def read(
        self, user_id: str | None, session_id: str | None
    ) -> tuple[list[StoredEvent], list[StoredEvent]]:
        of_user, of_session = await self._reads.submit((_user(user_id), _session(session_id)))
        return _stored(of_user), _stored(of_session)

    async def scan(
        self, since: int | None = None, received: int = 0
    ) -> AsyncIterator[list[NewEvent]]:
        # Sessions go first. Events that move to a user meanwhile may then be met twice, and are
        # known again by their id, but cannot be missed.
        anonymous: set[int] = set()
        for prefix in (layout.SESSIONS, layout.USERS):
            async for lists in self._lists(prefix, since, received):
                page = []
                for owner, records in lists:
                    name = owner.removeprefix(prefix)
                    user, session = (name, None) if prefix == layout.USERS else (None, name)
                    for record, stored in zip(records, _stored(records), strict=True):
                        at, came, item_id, kind, own = stored
                        if (
                            own in anonymous
                            or came < received
                            or (since is not None and at < since)
                        ):
                            continue
                        if prefix == layout.SESSIONS:
                            anonymous.add(own)
                        rest: Any = record[4], own, *record[5:-2]
                        page.append(NewEvent(user, session, item_id, at, came, kind, None, *rest))
                if page:
                    yield page

    async def merge(self, session_id: str, user_id: str) -> None:
        await self._adds.submit(([], [(session_id, user_id)]))

    async def erase(self, user_id: str, until: int) -> dict[int, int]:
        # A script must be told its keys, so each call also returns sessions for the next.
        keys = [layout.CHANGES, layout.VERSIONS, layout.RECEIPTS, layout.UNPURGED]
        keys += [_logins(user_id), layout.VISITS]
        erased: dict[int, int] = {}
        digests = [user_digest(user_id)]
        hashes: list[str] = []
        while digests:
            erased |= dict.fromkeys(digests, until)
            tombstones = [tombstone(digest, until) for digest in digests]
            argument = tombstones, hashes, int(time.time()) + RECEIPT_SECONDS, _SESSIONS_AN_ERASURE
            owners = _user(user_id), *(layout.SESSIONS + each for each in hashes)
            theirs = [key for owner in owners for key in (owner, _last_visits(owner))]
            hashes = list(await self._write(layout.ERASE, keys + theirs, argument))
            digests = list(map(session_digest, hashes))
        return erased

    async def put_changes(self, changes: Sequence[Change]) -> None:
        await self._changes.submit(changes, len(changes))

    async def changes_after(self, version: int) -> tuple[int, list[StoredChange]]:
        keys = layout.CHANGES, layout.VERSIONS
        found = await self._link.run(layout.CHANGES_AFTER, keys, version, seconds=READ_SECONDS)
        page = [(key, value, int(float(score))) for key, value, score in found]
        return page[-1][2] if page else version, page

    async def visits_after(self, version: int) -> list[Visit]:
        return await self._link.run(
            layout.VISITS_AFTER, [layout.VISITS], version, seconds=READ_SECONDS
        )

    async def tidy(self) -> list[str]:
        return await self._tidying.run()

    async def close(self) -> None:
        await self._tidying.stop()
        await self._link.close()

    async def _owners(self, prefix: str) -> AsyncIterator[list[str]]:
        met: set[int] = set()
        cursor = None
        while cursor != 0:
            cursor, keys = await self._link.scan(cursor or 0, prefix)
            # SCAN may return a key again.
            yield [key.decode() for key in dict.fromkeys(keys) if hash(key) not in met]
            met.update(map(hash, keys))

    async def _lists(
        self, prefix: str, since: int | None, received: int
    ) -> AsyncIterator[list[tuple[str, list[Any]]]]:
        """Pages of owners with their records. A long list goes on in the next page."""
        async for owners in self._owners(prefix):
            if owners and (since is not None or received):
                limits = "-inf" if since is None else str(since), received
                places = await self._link.run(layout.ACTIVE, owners, limits, seconds=SLOW_SECONDS)
                owners = [owners[place] for place in places]
            start, last = 0, None
            while owners:
                lists = await self._link.run(
                    layout.PAGE, owners, (start, SCAN_PAGE), seconds=SLOW_SECONDS
                )
                first = lists[0]
                if last is not None:
                    # An event that was added further up has pushed some that were read down here.
                    first = [record for record in first if _place(record) > last]
                yield list(zip(owners, [first, *lists[1:]], strict=False))
                if sum(map(len, lists)) < SCAN_PAGE:
                    break
                if len(lists) > 1:
                    owners, start, last = owners[len(lists) - 1 :], 0, None
                start += len(lists[-1])
                last = max(_place(lists[-1][-1]), last or ())

    async def _read_all(self, pairs: list[tuple[str, str]]) -> list[tuple[Any, Any]]:
        owners = [owner for pair in pairs for owner in pair if owner]
        lists = iter(await self._link.run(layout.READ, owners, None, seconds=READ_SECONDS))
        return [(user and next(lists), session and next(lists)) for user, session in pairs]

    async def _add_all(self, writes: list[_Write]) -> list[int]:
        places = {layout.RECEIPTS: 1, layout.PURGES: 2, layout.VISITS: 3}

        def place(key: str) -> int:
            return places.setdefault(key, len(places) + 1)

        def encoded(e: NewEvent) -> tuple[Any, ...]:
            owner = _user(e.user_id) or _session(e.session_id)
            value = () if e.value is None else (e.value,)
            start = _json((e.time, e.received, e.item_id, e.type, e.request_id, *value))[:-1]
            fields = item_key(e.item_id), e.type, e.logged, *(e.logged_last or ())
            visit = e.is_visit and list(map(_json, fields))
            keys = place(owner), place(_last_visits(owner))
            return *keys, str(e.time), start, str(new_id(e)), bool(e.event_id), not e.user_id, visit

        def login(session_id: str, user_id: str) -> tuple[Any, ...]:
            hashed = fingerprint(session_id).hex()
            owners = layout.SESSIONS + hashed, _user(user_id)
            keys = *owners, _logins(user_id), *map(_last_visits, owners)
            return hashed, *map(place, keys)

        jobs = [([*map(encoded, new)], [login(*pair) for pair in pairs]) for new, pairs in writes]
        lifetime = self._session_seconds
        expiry = time.time() + lifetime
        times = max(lifetime * 1000, 1), expiry + RECEIPT_SECONDS, purge_time(expiry, lifetime)
        return await self._write(layout.ADD, list(places), (jobs, *(f"{t:.0f}" for t in times)))

    async def _change_all(self, jobs: list[Sequence[Change]]) -> list[None]:
        changes = [change for own in jobs for change in own]
        await self._write(layout.CHANGE, (layout.CHANGES, layout.VERSIONS), changes)
        return [None] * len(jobs)

    async def _try_a_write(self) -> None:
        """It changes nothing, but a Redis that is full, read-only or unable to save refuses it."""
        await self._link.command("SET", layout.FORMAT, FORMAT_VERSION, "NX")

    async def _write(self, script: str, keys: Sequence[str], argument: Any) -> Any:
        with self.health.watching():
            return await self._link.write(script, keys, argument)


def _stored(records: list[Any]) -> list[StoredEvent]:
    return [
        (
            at,
            got,
            item,
            kind,
            last if type(last) is int else version_1_id(at, got, item, kind, last),
        )
        for at, got, item, kind, *_, last in records
    ]


def _place(record: list[Any]) -> tuple[Any, ...]:
    """Redis's order in a sorted set: by score, then by bytes."""
    return record[0], orjson.dumps(record)


def _user(user_id: str | None) -> str:
    return layout.USERS + user_id if user_id else ""


def _session(session_id: str | None) -> str:
    return layout.SESSIONS + fingerprint(session_id).hex() if session_id else ""


def _logins(user_id: str) -> str:
    return layout.LOGINS + fingerprint(user_id).hex()


def _last_visits(owner: str) -> str:
    return layout.LAST_VISITS + fingerprint(owner).hex()


def _json(value: Any) -> str:
    return orjson.dumps(value).decode()
