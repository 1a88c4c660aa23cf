"""The layout of a SQLite store, and how it is opened."""

from __future__ import annotations

import sqlite3
from contextlib import closing
from pathlib import Path

from rankline_contract.errors import ConfigError

from .base import FORMAT_VERSION, check_version, fingerprint, missing

_APPLICATION_ID = int.from_bytes(b"Rnkl", "big")
_START_SECONDS = 10.0

# When SQLite rebalances pages it can leave copies of rows behind, even under secure_delete. So a
# user's id stands only in `users`, whose rows never move: they are appended, and zeroed in place.
_SCHEMA = (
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
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


def user_owner(user_id: str) -> bytes:
    return b"u" + fingerprint(user_id)


def session_owner(session_id: str) -> bytes:
    return b"s" + fingerprint(session_id)


def connect(path: Path, lock_seconds: float, mode: str = "rw") -> sqlite3.Connection:
    address = f"{path.resolve().as_uri()}?mode={mode}"
    return sqlite3.connect(address, lock_seconds, isolation_level=None, uri=True)


def prepare_file(path: Path) -> None:
    """Create the store, or check that this file is one and can be written."""
    try:
        with closing(connect(path, _START_SECONDS, "rwc")) as database:
            if _is_new(database, path):
                database.execute("PRAGMA journal_mode = WAL")
                database.execute("BEGIN IMMEDIATE")
                # Another server may have got there first.
                for statement in _SCHEMA if _is_new(database, path) else ():
                    database.execute(statement)
                database.execute("COMMIT")
            # A copy made by `VACUUM INTO` has left WAL mode.
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("SELECT count(*) FROM sessions, changes WHERE 0")
        # No connection is open now: closing a file drops all of a process's locks on it.
        path.open("r+b").close()
    except (sqlite3.Error, OSError) as error:
        raise ConfigError(
            f"Cannot use {path} as the store: {error}. It must be a Rankline store, or a new "
            "file, in a folder that can be written. Choose another with --store."
        ) from error


def require_file(path: Path) -> None:
    """Check that a store is there, and change nothing."""
    try:
        if path.exists():
            with closing(connect(path, _START_SECONDS)) as database:
                if not _is_new(database, path):
                    return
    except (sqlite3.Error, OSError) as error:
        raise ConfigError(f"Cannot read the store {path}: {error}. Check --store.") from error
    raise missing(path)


def _is_new(database: sqlite3.Connection, path: Path) -> bool:
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not tables:
        return True
    if application != _APPLICATION_ID:
        raise ConfigError(f"{path} is another program's database. Give --store another file.")
    check_version(version, path)
    return False
