"""The tables of a SQLite store, and the steps from each version to the next."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from rankline_contract.errors import ConfigError

from ..base import FORMAT_VERSION, check_version, fingerprint, id_from, version_1_id

ERASURE = 0
"""When an erasure's purge is due."""

_APPLICATION_ID = int.from_bytes(b"Rnkl", "big")

_VERSION_1 = (
    "CREATE TABLE users (owner BLOB NOT NULL UNIQUE, user_id BLOB NOT NULL)",
    "CREATE TABLE sessions (owner BLOB PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID",
    "CREATE INDEX sessions_by_expiry ON sessions (expires)",
    """CREATE TABLE events (
        owner BLOB NOT NULL, time INTEGER NOT NULL, received INTEGER NOT NULL,
        item_id TEXT NOT NULL, type TEXT, request_id TEXT)""",
    "CREATE INDEX events_by_owner ON events (owner, time, received, item_id, type)",
    "CREATE TABLE receipts (event BLOB PRIMARY KEY, expires INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX receipts_by_expiry ON receipts (expires)",
    "CREATE TABLE changes (version INTEGER PRIMARY KEY, key TEXT UNIQUE, value TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
_VERSION_2 = (
    "DROP INDEX events_by_owner",
    "ALTER TABLE events ADD COLUMN id INTEGER",
    "ALTER TABLE events ADD COLUMN visit INTEGER",
    "UPDATE events SET id = version_1_id(time, received, item_id, type, rowid)",
    "CREATE INDEX events_by_owner ON events (owner, time, received, item_id, type, id)",
    # A receipt has no expiry while its event is stored.
    "ALTER TABLE receipts RENAME TO receipts_1",
    "CREATE TABLE receipts (id INTEGER PRIMARY KEY, expires INTEGER)",
    "INSERT OR IGNORE INTO receipts SELECT id_from(event), expires FROM receipts_1",
    "DROP TABLE receipts_1",
    "CREATE INDEX receipts_by_expiry ON receipts (expires) WHERE expires IS NOT NULL",
    "CREATE TABLE logins (user BLOB, session BLOB, PRIMARY KEY (user, session)) WITHOUT ROWID",
    """CREATE TABLE visits (
        version INTEGER PRIMARY KEY, item INTEGER NOT NULL, source INTEGER NOT NULL,
        time INTEGER NOT NULL, earlier INTEGER, arrives INTEGER NOT NULL, type TEXT)""",
    """CREATE TABLE last_visits (
        owner BLOB, item INTEGER, time INTEGER NOT NULL,
        PRIMARY KEY (owner, item)) WITHOUT ROWID""",
    # `asked` tells a purge that is under way from a later one with the same time.
    "CREATE TABLE purges (due INTEGER PRIMARY KEY, asked INTEGER NOT NULL)",
    # Version 1 kept an erased user's row, with zeros for the id, and purged only the log.
    f"INSERT INTO purges SELECT {ERASURE}, 0 FROM (SELECT 1 FROM users UNION SELECT 1 FROM events)",
    "DELETE FROM users WHERE owner NOT IN (SELECT owner FROM events)",
)
_VERSION_3 = ("ALTER TABLE events ADD COLUMN value REAL",)
_EVENTS = """CREATE TEMP VIEW events AS SELECT rowid, owner, time, received, item_id, type,
    request_id, {} AS id, NULL AS value FROM main.events"""
_AS_CURRENT = {
    1: (
        _EVENTS.format("version_1_id(time, received, item_id, type, rowid)"),
        "CREATE TEMP VIEW visits AS SELECT 0 AS version WHERE 0",
    ),
    2: (_EVENTS.format("id"),),
}


def user_owner(user_id: str) -> bytes:
    return b"u" + fingerprint(user_id)


def session_owner(session_id: str) -> bytes:
    return b"s" + fingerprint(session_id)


def version_of(database: sqlite3.Connection, path: Path) -> int:
    """0 for a new file. One that this Rankline cannot use is refused."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not tables:
        return 0
    if application != _APPLICATION_ID:
        raise ConfigError(f"{path} is another program's database. Give --store another file.")
    check_version(version, path)
    return int(version)


def read_as_current(database: sqlite3.Connection) -> None:
    """A command leaves an older store as it is, for the gateway that still runs on it."""
    database.create_function("version_1_id", 5, version_1_id)
    for view in _AS_CURRENT.get(database.execute("PRAGMA user_version").fetchone()[0], ()):
        database.execute(view)


def upgrade(database: sqlite3.Connection, version: int) -> None:
    database.create_function("version_1_id", 5, version_1_id)
    database.create_function("id_from", 1, id_from)
    database.execute("BEGIN IMMEDIATE")
    for step in (_VERSION_1, _VERSION_2, _VERSION_3)[version:]:
        for statement in step:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    database.execute("COMMIT")
