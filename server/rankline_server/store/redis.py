"""The store that several replicas share. Each operation is one script, and so atomic.

    rankline:user:ID, rankline:session:HASH   events, scored by time
    rankline:receipt:HASH                     an `event_id` that has been counted
    rankline:changes, rankline:versions       the value and the version of each change

An event is the JSON of [time, received, item_id, type, request_id, writer].
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import orjson
import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from rankline_contract.errors import ConfigError
from rankline_contract.mapping import StoredEvent

from .base import (
    CHANGES_PAGE,
    FORMAT_VERSION,
    MOST_EVENTS_READ,
    RECEIPT_SECONDS,
    SCAN_PAGE,
    Change,
    NewEvent,
    StoreError,
    check_version,
    fingerprint,
    logins,
    missing,
)
from .grouping import Grouped

_READ_SECONDS, _WRITE_SECONDS, _START_SECONDS, _SCAN_SECONDS = 1.0, 3.0, 5.0, 30.0
_KEYS_A_SCAN = 1_000
_USERS, _SESSIONS = "rankline:user:", "rankline:session:"
_VERSION_KEY = "rankline:format_version"
_TROUBLE = (redis.RedisError, OSError)

# Each script takes one JSON argument and returns one value, because redis-py spends microseconds
# of Python on every part of a command or a reply.
_ADD = f"""
local counts = {{}}
for place, write in ipairs(cjson.decode(ARGV[1])) do
  counts[place] = 0
  for _, event in ipairs(write[1]) do
    local owner, time, record, receipt, lifetime = unpack(event)
    if receipt == '' or redis.call('SET', receipt, '', 'NX', 'EX', {RECEIPT_SECONDS}) then
      redis.call('ZADD', owner, time, record)
      if lifetime ~= '' then redis.call('PEXPIRE', owner, lifetime) end
      counts[place] = counts[place] + 1
    end
  end
  for _, login in ipairs(write[2]) do
    local events = redis.call('ZRANGE', login[1], 0, -1, 'WITHSCORES')
    for at = 1, #events, 2 do redis.call('ZADD', login[2], events[at + 1], events[at]) end
    redis.call('DEL', login[1])
  end
end
return cjson.encode(counts)
"""
_READ = f"""
local lists = {{}}
for place, owner in ipairs(cjson.decode(ARGV[1])) do
  local events = owner == '' and {{}} or redis.call('ZRANGE', owner, -{MOST_EVENTS_READ}, -1)
  lists[place] = '[' .. table.concat(events, ',') .. ']'
end
return '[' .. table.concat(lists, ',') .. ']'
"""
_PAGE = """
local owners, start, room = unpack(cjson.decode(ARGV[1]))
local lists = {}
for place, owner in ipairs(owners) do
  local events = redis.call('ZRANGE', owner, start, start + room - 1)
  lists[place] = '[' .. table.concat(events, ',') .. ']'
  start, room = 0, room - #events
  if room == 0 then break end
end
return '[' .. table.concat(lists, ',') .. ']'
"""
_CHANGE = """
local changes, erased = unpack(cjson.decode(ARGV[1]))
local now = redis.call('TIME')
local latest = redis.call('ZRANGE', 'rankline:versions', -1, -1, 'WITHSCORES')[2]
local version = math.max(tonumber(latest or 0), now[1] * 1000000 + now[2])
for place, change in ipairs(changes) do
  redis.call('HSET', 'rankline:changes', change[1], change[2])
  redis.call('ZADD', 'rankline:versions', string.format('%.0f', version + place), change[1])
end
for _, user in ipairs(erased) do redis.call('DEL', user) end
return 'null'
"""
_CHANGES_AFTER = f"""
local found = redis.call('ZRANGEBYSCORE', 'rankline:versions', '(' .. ARGV[1], '+inf',
  'WITHSCORES', 'LIMIT', 0, {CHANGES_PAGE})
local page = {{found[#found] or ARGV[1]}}
for at = 1, #found, 2 do
  page[#page + 1] = {{found[at], redis.call('HGET', 'rankline:changes', found[at]) or 'null'}}
end
return cjson.encode(page)
"""


class RedisStore:
    def __init__(self, url: str, session_seconds: float) -> None:
        # A retry is the caller's to make, with an `event_id`.
        never = redis.asyncio.retry.Retry(NoBackoff(), 0)
        self._redis = redis.asyncio.Redis.from_url(url, retry=never, socket_timeout=None)
        self._scripts = {
            source: self._redis.register_script(source)
            for source in (_ADD, _READ, _PAGE, _CHANGE, _CHANGES_AFTER)
        }
        self._session_ms = str(max(round(session_seconds * 1000), 1))
        # Keeps apart the equal events that two workers receive in one microsecond.
        self._writer = secrets.token_hex(3)
        self._adds: Grouped[Any, int] = Grouped(lambda adds: self._run(_ADD, adds, _WRITE_SECONDS))
        self._reads, self._changes = Grouped(self._read_all), Grouped(self._change_all)

    async def add(self, events: Sequence[NewEvent]) -> int:
        merges = [(_session(session), _user(user)) for session, user in logins(events)]
        return await self._adds.submit((list(map(self._encoded, events)), merges), len(events))

    async def read(
        self, user_id: str | None, session_id: str | None
    ) -> tuple[list[StoredEvent], list[StoredEvent]]:
        of_user, of_session = await self._reads.submit((_user(user_id), _session(session_id)))
        return [tuple(e[:4]) for e in of_user], [tuple(e[:4]) for e in of_session]

    async def scan(self, since: int | None = None) -> AsyncIterator[list[NewEvent]]:
        # Sessions go first. Events that move to a user meanwhile may then be met twice, and are
        # known again by their hash, but cannot be missed.
        anonymous: set[int] = set()
        for prefix in (_SESSIONS, _USERS):
            async for lists in self._lists(prefix):
                page = []
                for owner, records in lists:
                    name = owner.removeprefix(prefix)
                    user, session = (name, None) if prefix == _USERS else (None, name)
                    for record in records:
                        moment, received, item_id, kind, request_id, _ = record
                        if since is not None and moment < since:
                            continue
                        if prefix == _SESSIONS:
                            anonymous.add(hash(tuple(record)))
                        elif hash(tuple(record)) in anonymous:
                            continue
                        page.append(
                            NewEvent(
                                user, session, item_id, moment, received, kind, None, request_id
                            )
                        )
                if page:
                    yield page

    async def merge(self, session_id: str, user_id: str) -> None:
        await self._adds.submit(([], [(_session(session_id), _user(user_id))]))

    async def erase(self, user_id: str, tombstone: Change) -> None:
        await self._changes.submit(([tombstone], _user(user_id)))

    async def put_changes(self, changes: Sequence[Change]) -> None:
        await self._changes.submit((changes, ""), len(changes))

    async def changes_after(self, version: int) -> tuple[int, list[Change]]:
        latest, *changes = await self._run(_CHANGES_AFTER, version, _READ_SECONDS)
        return int(float(latest)), list(map(tuple, changes))

    async def tidy(self) -> bool:
        return True

    async def close(self) -> None:
        with suppress(*_TROUBLE):
            await self._redis.connection_pool.disconnect()

    def _encoded(self, event: NewEvent) -> tuple[str, ...]:
        fields = event.time, event.received, event.item_id, event.type, event.request_id
        return (
            _user(event.user_id) or _session(event.session_id),
            str(event.time),
            orjson.dumps((*fields, self._writer)).decode(),
            f"rankline:receipt:{fingerprint(event.event_id).hex()}" if event.event_id else "",
            "" if event.user_id else self._session_ms,
        )

    async def _owners(self, prefix: str) -> AsyncIterator[list[str]]:
        met: set[int] = set()
        cursor = None
        while cursor != 0:
            call = self._redis.scan(cursor or 0, f"{prefix}*", _KEYS_A_SCAN)
            cursor, keys = await _answer(call, _SCAN_SECONDS)
            # SCAN may return a key again.
            yield [key.decode() for key in dict.fromkeys(keys) if hash(key) not in met]
            met.update(map(hash, keys))

    async def _lists(self, prefix: str) -> AsyncIterator[list[tuple[str, list[Any]]]]:
        """Pages of owners with their records. A long list goes on in the next page."""
        async for owners in self._owners(prefix):
            start, last = 0, None
            while owners:
                lists = await self._run(_PAGE, (owners, start, SCAN_PAGE), _SCAN_SECONDS)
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
        lists = await self._run(_READ, [owner for pair in pairs for owner in pair], _READ_SECONDS)
        return list(zip(lists[::2], lists[1::2], strict=True))

    async def _change_all(self, jobs: list[tuple[Sequence[Change], str]]) -> list[None]:
        changes = [change for own, _ in jobs for change in own]
        await self._run(_CHANGE, (changes, [user for _, user in jobs if user]), _WRITE_SECONDS)
        return [None] * len(jobs)

    async def _run(self, script: str, argument: Any, seconds: float) -> Any:
        call = self._scripts[script](args=[orjson.dumps(argument)])
        return orjson.loads(await _answer(call, seconds))


async def _answer(call: Awaitable[Any], seconds: float) -> Any:
    try:
        return await asyncio.wait_for(call, seconds)
    except asyncio.TimeoutError:
        raise StoreError(f"The store did not answer in {seconds:g} s.") from None
    except (redis.ConnectionError, OSError) as error:
        raise StoreError("The store cannot be reached.") from error
    except redis.RedisError as error:
        raise StoreError(f"The store refused: {error}") from error


def _place(record: list[Any]) -> tuple[Any, ...]:
    """Redis's order in a sorted set: by score, then by bytes."""
    return record[0], orjson.dumps(record)


def _user(user_id: str | None) -> str:
    return _USERS + user_id if user_id else ""


def _session(session_id: str | None) -> str:
    return _SESSIONS + fingerprint(session_id).hex() if session_id else ""


def check_redis(url: str, say: Callable[[str], None]) -> None:
    """Refuse a Redis that cannot serve as the store, and warn of one that can lose events."""
    with _connected(url) as (client, shown):
        version = client.get(_VERSION_KEY)
        if version is None:
            client.set(_VERSION_KEY, FORMAT_VERSION, nx=True)
        check_version(int(version or 0), shown)
        client.eval("return 1", 0)
        risks = _risks(client)
    for risk in risks:
        say(f"Warning: {shown} {risk}")


def require_redis(url: str) -> None:
    """Check that a store is there, and change nothing."""
    with _connected(url) as (client, shown):
        version = client.get(_VERSION_KEY)
        check_version(int(version or 0), shown)
        # A Redis that was emptied under a running gateway has its later events, but no version.
        if version is None and not any(client.scan_iter("rankline:*", _KEYS_A_SCAN)):
            raise missing(shown)


@contextmanager
def _connected(url: str) -> Iterator[tuple[Any, str]]:
    try:
        parts = urlsplit(url)
        # Messages end up in logs, so leave out any password.
        shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        client = redis.Redis.from_url(
            url,
            retry=redis.retry.Retry(NoBackoff(), 0),
            socket_timeout=_START_SECONDS,
            socket_connect_timeout=_START_SECONDS,
        )
    except ValueError:
        raise ConfigError(
            "--store is not a Redis URL. Write it like redis://HOST:6379/0."
        ) from None
    try:
        with client:
            yield client, shown
    except (*_TROUBLE, TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot use {shown} as the store: {str(error).rstrip('.')}. Check that Redis runs "
            "there, or change --store."
        ) from error


def _risks(client: Any) -> list[str]:
    try:
        state = client.info()
    except redis.ResponseError:
        return ["does not show its settings. Check that it has `appendonly yes`."]
    risks = []
    if not state.get("aof_enabled"):
        risks.append(
            "loses acknowledged events when it stops. Start it with `--appendonly yes "
            "--appendfsync always`."
        )
    else:
        # Hosted services often turn CONFIG off.
        with suppress(redis.ResponseError):
            if client.config_get("appendfsync").get("appendfsync", "always") != "always":
                risks.append(
                    "can lose its latest events if its machine fails. Set `appendfsync always`."
                )
    if state.get("maxmemory") and state.get("maxmemory_policy") != "noeviction":
        risks.append("drops events when its memory is full. Set `maxmemory-policy noeviction`.")
    return risks
