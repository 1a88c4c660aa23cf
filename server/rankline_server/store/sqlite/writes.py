"""What each write does to a SQLite store. They run inside a transaction."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Sequence
from operator import attrgetter

from rankline_contract.recommender.history import session_digest, user_digest

from ..base import RECEIPT_SECONDS, Change, NewEvent, logins, new_id, tombstone
from ..upkeep import purge_time
from .layout import ERASURE, session_owner, user_owner
from .statements import ROWS_A_STATEMENT, column, insert, marks, next_version, parts
from .visits import add_visits

_FIELDS = attrgetter("time", "received", "item_id", "type", "request_id")
_ASK_FOR_PURGE = "REPLACE INTO purges VALUES (?, random())"
_MERGE_LAST_VISITS = """INSERT INTO last_visits
    SELECT ?, item, time FROM last_visits WHERE owner = ?
    ON CONFLICT (owner, item) DO UPDATE SET time = max(time, excluded.time)"""


def add(database: sqlite3.Connection, events: Sequence[NewEvent], session_seconds: float) -> int:
    now, new = time.time(), _not_yet_received(database, events)
    anonymous = {e.session_id or "" for e in new.values() if not e.user_id}
    sessions = {session_id: session_owner(session_id) for session_id in anonymous}
    users = _register(database, {e.user_id for e in new.values() if e.user_id})
    for part in parts(list(sessions.values())):
        # A visitor who returns after the expiry starts afresh, whether or not it has been tidied.
        query = f"SELECT owner FROM sessions WHERE expires <= ? AND owner IN ({marks(part)})"
        _drop_sessions(database, column(database, query, now, *part), session_seconds)
    renewed = [(owner, now + session_seconds) for owner in sessions.values()]
    insert(database, "REPLACE INTO sessions VALUES {}", renewed)
    owners = {
        own: users[e.user_id] if e.user_id else sessions[e.session_id or ""]
        for own, e in new.items()
    }
    visits = add_visits(database, new, owners)
    rows = [(owners[own], *_FIELDS(e), own, visits.get(own), e.value) for own, e in new.items()]
    insert(database, "INSERT INTO events VALUES {}", rows)
    merge(database, logins(events))
    return len(new)


def merge(database: sqlite3.Connection, pairs: Sequence[tuple[str, str]]) -> None:
    """Of (session, user). A login is noted also if the session is empty: it may fill later."""
    owners = [(user_owner(user_id), session_owner(session_id)) for session_id, user_id in pairs]
    insert(database, "INSERT OR IGNORE INTO logins VALUES {}", owners)
    ended = "DELETE FROM sessions WHERE owner = ? AND expires > ?"
    for (user, session), (_, user_id) in zip(owners, pairs, strict=True):
        if database.execute(ended, (session, time.time())).rowcount:
            _register(database, {user_id})
            database.execute("UPDATE events SET owner = ? WHERE owner = ?", (user, session))
            database.execute(_MERGE_LAST_VISITS, (user, session))
            database.execute("DELETE FROM last_visits WHERE owner = ?", (session,))


def erase(database: sqlite3.Connection, user_id: str, until: int) -> dict[int, int]:
    user, before = user_owner(user_id), database.total_changes
    sessions = column(database, "SELECT session FROM logins WHERE user = ?", user)
    for part in parts([user, *sessions]):
        theirs = f"SELECT visit FROM events WHERE owner IN ({marks(part)})"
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
    first = next_version(database, "changes")
    rows = [(version, *change) for version, change in enumerate(changes, first)]
    insert(database, "REPLACE INTO changes VALUES {}", rows)


def drop_some_expired(database: sqlite3.Connection, session_seconds: float) -> None:
    now, some = time.time(), f"WHERE expires <= ? LIMIT {ROWS_A_STATEMENT}"
    expired = column(database, f"SELECT owner FROM sessions {some}", now)
    _drop_sessions(database, expired, session_seconds)
    database.execute(f"DELETE FROM receipts WHERE id IN (SELECT id FROM receipts {some})", (now,))


def _not_yet_received(
    database: sqlite3.Connection, events: Sequence[NewEvent]
) -> dict[int, NewEvent]:
    new: dict[int, NewEvent] = {}
    for event in events:
        new.setdefault(new_id(event), event)
    for part in parts([own for own, event in new.items() if event.event_id]):
        for own in column(database, f"SELECT id FROM receipts WHERE id IN ({marks(part)})", *part):
            del new[own]
    receipts = [(own,) for own, event in new.items() if event.event_id]
    insert(database, "INSERT INTO receipts (id) VALUES {}", receipts)
    return new


def _register(database: sqlite3.Connection, user_ids: set[str]) -> dict[str, bytes]:
    owners = {user_id: user_owner(user_id) for user_id in user_ids}
    rows = [(owner, user_id.encode()) for user_id, owner in owners.items()]
    insert(database, "INSERT OR IGNORE INTO users VALUES {}", rows)
    return owners


def _drop_sessions(database: sqlite3.Connection, owners: list[bytes], lifetime: float) -> None:
    if owners:
        _delete(database, owners)
        database.execute(_ASK_FOR_PURGE, (purge_time(time.time(), lifetime),))


def _delete(database: sqlite3.Connection, owners: list[bytes]) -> None:
    """The receipts stay for a while, so that a late retry does not bring an event back."""
    for part in parts(owners):
        theirs = f"WHERE owner IN ({marks(part)})"
        database.execute(
            f"UPDATE receipts SET expires = ? WHERE id IN (SELECT id FROM events {theirs})",
            (int(time.time()) + RECEIPT_SECONDS, *part),
        )
        for table in ("events", "sessions", "last_visits"):
            database.execute(f"DELETE FROM {table} {theirs}", part)
