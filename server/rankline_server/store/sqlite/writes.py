"""What each write does to a SQLite store. They run inside a transaction."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from rankline_contract.catalogue.trends import item_key
from rankline_contract.recommender.history import session_digest, user_digest

from ..base import RECEIPT_SECONDS, VISIT_SECONDS, Change, NewEvent, logins, new_id, tombstone
from ..upkeep import purge_time
from .layout import ERASURE, session_owner, user_owner

_ROWS_A_STATEMENT = 1_000
_ASK_FOR_PURGE = "REPLACE INTO purges VALUES (?, random())"
_EARLIER = """SELECT column1, column2,
    (SELECT time FROM last_visits WHERE owner = column1 AND item = column2),
    (SELECT time || ' ' || item_id FROM events WHERE owner = column1
        ORDER BY time DESC, received DESC LIMIT 1)
    FROM (VALUES {})"""
_MERGE_LAST_VISITS = """INSERT INTO last_visits SELECT ?, item, time FROM last_visits WHERE owner = ?
    ON CONFLICT (owner, item) DO UPDATE SET time = max(time, excluded.time)"""
_DROP_OLD_VISITS = """DELETE FROM visits
    WHERE version IN (SELECT version FROM visits WHERE version < ? LIMIT ?)"""


def add(database: sqlite3.Connection, events: Sequence[NewEvent], session_seconds: float) -> int:
    now, new = time.time(), _not_yet_received(database, events)
    anonymous = {e.session_id or "" for e in new.values() if not e.user_id}
    sessions = {session_id: session_owner(session_id) for session_id in anonymous}
    users = _register(database, {e.user_id for e in new.values() if e.user_id})
    for part in _parts(list(sessions.values())):
        # A visitor who returns after the expiry starts afresh, whether or not it has been tidied.
        query = f"SELECT owner FROM sessions WHERE expires <= ? AND owner IN ({_marks(part)})"
        _drop_sessions(database, _column(database, query, now, *part), session_seconds)
    renewed = [(owner, now + session_seconds) for owner in sessions.values()]
    _insert(database, "REPLACE INTO sessions VALUES {}", renewed)
    owners = {
        own: users[e.user_id] if e.user_id else sessions[e.session_id or ""]
        for own, e in new.items()
    }
    visits = _add_visits(database, new, owners)
    rows = [
        (owners[own], e.time, e.received, e.item_id, e.type, e.request_id, own, visits.get(own))
        for own, e in new.items()
    ]
    _insert(database, "INSERT INTO events VALUES {}", rows)
    merge(database, logins(events))
    return len(new)


def merge(database: sqlite3.Connection, pairs: Sequence[tuple[str, str]]) -> None:
    """Of (session, user). A login is noted also if the session is empty: it may fill later."""
    owners = [(user_owner(user_id), session_owner(session_id)) for session_id, user_id in pairs]
    _insert(database, "INSERT OR IGNORE INTO logins VALUES {}", owners)
    ended = "DELETE FROM sessions WHERE owner = ? AND expires > ?"
    for (user, session), (_, user_id) in zip(owners, pairs, strict=True):
        if database.execute(ended, (session, time.time())).rowcount:
            _register(database, {user_id})
            database.execute("UPDATE events SET owner = ? WHERE owner = ?", (user, session))
            database.execute(_MERGE_LAST_VISITS, (user, session))
            database.execute("DELETE FROM last_visits WHERE owner = ?", (session,))


def erase(database: sqlite3.Connection, user_id: str, until: int) -> dict[int, int]:
    user, before = user_owner(user_id), database.total_changes
    sessions = _column(database, "SELECT session FROM logins WHERE user = ?", user)
    for part in _parts([user, *sessions]):
        theirs = f"SELECT visit FROM events WHERE owner IN ({_marks(part)})"
        database.execute(f"DELETE FROM visits WHERE version IN ({theirs})", part)
    _delete(database, [user, *sessions])
    database.execute("DELETE FROM users WHERE owner = ?", (user,))
    database.execute("DELETE FROM logins WHERE user = ?", (user,))
    # A request that only asks whether the purge is done must not start another.
    if database.total_changes > before:
        database.execute(_ASK_FOR_PURGE, (ERASURE,))
    digests = [user_digest(user_id), *(session_digest(owner[1:].hex()) for owner in sessions)]
    put_changes(database, [tombstone(digest, until) for digest in digests])
    return dict.fromkeys(digests, until)


def put_changes(database: sqlite3.Connection, changes: Sequence[Change]) -> None:
    first = _next_version(database, "changes")
    rows = [(version, *change) for version, change in enumerate(changes, first)]
    _insert(database, "REPLACE INTO changes VALUES {}", rows)


def drop_some_expired(database: sqlite3.Connection, session_seconds: float) -> None:
    now, some = time.time(), f"WHERE expires <= ? LIMIT {_ROWS_A_STATEMENT}"
    expired = _column(database, f"SELECT owner FROM sessions {some}", now)
    _drop_sessions(database, expired, session_seconds)
    database.execute(f"DELETE FROM receipts WHERE id IN (SELECT id FROM receipts {some})", (now,))


def _add_visits(
    database: sqlite3.Connection, new: dict[int, NewEvent], owners: dict[int, bytes]
) -> dict[int, int]:
    """Before the events themselves are stored. Returns the version of each one's visit."""
    keys = {own: item_key(event.item_id) for own, event in new.items()}
    pairs = list({(owners[own], keys[own]) for own, event in new.items() if event.is_visit})
    if not pairs:
        return {}
    came, was_on = {}, {}
    for part in _parts(pairs):
        query = _EARLIER.format(",".join(["(?,?)"] * len(part)))
        for owner, key, earlier, last in database.execute(query, list(chain(*part))).fetchall():
            came[owner, key] = earlier
            if last is not None:
                at, _, item_id = last.partition(" ")
                was_on[owner] = int(at), item_key(item_id)
    first, visits = _next_version(database, "visits"), {}
    for own, event in sorted(new.items(), key=lambda entry: (entry[1].time, entry[1].received)):
        owner, key = owners[own], keys[own]
        at, source = was_on.get(owner, (event.time, 0))
        if at <= event.time:
            was_on[owner] = event.time, key
        known = (came.get((owner, key)), event.logged)
        earlier = max((each for each in known if each is not None), default=None)
        if event.is_visit and (earlier is None or earlier < event.time):
            came[owner, key], source = (
                event.time,
                source if at <= event.time and source != key else 0,
            )
            visits[own] = first + len(visits), key, source, event.time, earlier, event.type
    _insert(database, "INSERT INTO visits VALUES {}", list(visits.values()))
    latest = [(*pair, at) for pair, at in came.items() if at is not None]
    _insert(database, "REPLACE INTO last_visits VALUES {}", latest)
    database.execute(_DROP_OLD_VISITS, (first - VISIT_SECONDS * 1_000_000, 2 * len(new)))
    return {own: visit[0] for own, visit in visits.items()}


def _next_version(database: sqlite3.Connection, table: str) -> int:
    (latest,) = database.execute(f"SELECT max(version) FROM {table}").fetchone()
    return int(max((latest or 0) + 1, time.time_ns() // 1000))


def _not_yet_received(
    database: sqlite3.Connection, events: Sequence[NewEvent]
) -> dict[int, NewEvent]:
    new: dict[int, NewEvent] = {}
    for event in events:
        new.setdefault(new_id(event), event)
    for part in _parts([own for own, event in new.items() if event.event_id]):
        for own in _column(
            database, f"SELECT id FROM receipts WHERE id IN ({_marks(part)})", *part
        ):
            del new[own]
    receipts = [(own,) for own, event in new.items() if event.event_id]
    _insert(database, "INSERT INTO receipts (id) VALUES {}", receipts)
    return new


def _register(database: sqlite3.Connection, user_ids: set[str]) -> dict[str, bytes]:
    owners = {user_id: user_owner(user_id) for user_id in user_ids}
    rows = [(owner, user_id.encode()) for user_id, owner in owners.items()]
    _insert(database, "INSERT OR IGNORE INTO users VALUES {}", rows)
    return owners


def _drop_sessions(database: sqlite3.Connection, owners: list[bytes], lifetime: float) -> None:
    if owners:
        _delete(database, owners)
        database.execute(_ASK_FOR_PURGE, (purge_time(time.time(), lifetime),))


def _delete(database: sqlite3.Connection, owners: list[bytes]) -> None:
    """The receipts stay for a while, so that a late retry does not bring an event back."""
    for part in _parts(owners):
        theirs = f"WHERE owner IN ({_marks(part)})"
        database.execute(
            f"UPDATE receipts SET expires = ? WHERE id IN (SELECT id FROM events {theirs})",
            (int(time.time()) + RECEIPT_SECONDS, *part),
        )
        for table in ("events", "sessions", "last_visits"):
            database.execute(f"DELETE FROM {table} {theirs}", part)


def _column(database: sqlite3.Connection, query: str, *values: Any) -> list[Any]:
    return [value for (value,) in database.execute(query, values)]


def _insert(database: sqlite3.Connection, statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """`executemany` would win the GIL back from a busy event loop for each row."""
    for part in _parts(rows):
        values = ",".join([f"({_marks(part[0])})"] * len(part))
        database.execute(statement.format(values), list(chain.from_iterable(part)))


def _parts(rows: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (rows[at : at + _ROWS_A_STATEMENT] for at in range(0, len(rows), _ROWS_A_STATEMENT))


def _marks(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))
