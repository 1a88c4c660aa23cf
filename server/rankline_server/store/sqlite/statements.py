"""Runs one statement for many rows."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

ROWS_A_STATEMENT = 1_000


def next_version(database: sqlite3.Connection, table: str) -> int:
    (latest,) = database.execute(f"SELECT max(version) FROM {table}").fetchone()
    return int(max((latest or 0) + 1, time.time_ns() // 1000))


def column(database: sqlite3.Connection, query: str, *values: Any) -> list[Any]:
    return [value for (value,) in database.execute(query, values)]


def insert(database: sqlite3.Connection, statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """`executemany` would win the GIL back from a busy event loop for each row."""
    for part in parts(rows):
        values = ",".join([f"({marks(part[0])})"] * len(part))
        database.execute(statement.format(values), list(chain.from_iterable(part)))


def parts(rows: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (rows[at : at + ROWS_A_STATEMENT] for at in range(0, len(rows), ROWS_A_STATEMENT))


def marks(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))
