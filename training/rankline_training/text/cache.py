"""Keeps encoded texts on disk. SQLite's transactions guard against other and killed writers."""

from __future__ import annotations

import hashlib
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

# Part of each file's name, so that versions of Rankline can share a folder.
FORMAT_VERSION = 1
_WAIT_SECONDS = 60
_TEXTS_AT_ONCE = 500


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rankline", "text").expanduser()


class VectorCache:
    """One file for each `model` key. If that cannot be used, the work says so and goes on."""

    def __init__(self, folder: Path | None, model: str, say: Callable[[str], None]) -> None:
        self.path = folder and folder / f"{model}.v{FORMAT_VERSION}.sqlite"
        self._say = say

    def get(self, texts: Sequence[str], size: int) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            wanted = {_key(text): text for text in texts[start : start + _TEXTS_AT_ONCE]}
            query = f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(wanted))})"
            for key, vector in self._execute(query, list(wanted)):
                if len(vector) == 4 * size:
                    found[wanted[key]] = np.frombuffer(vector, "<f4")
        return found

    def put(self, texts: Sequence[str], vectors: np.ndarray) -> None:
        rows = zip(map(_key, texts), (row.tobytes() for row in vectors.astype("<f4")), strict=True)
        self._execute("INSERT OR REPLACE INTO vectors VALUES (?, ?)", *rows)

    def _execute(self, query: str, *parameters: Sequence[Any]) -> list[Any]:
        """Run the query with each set of parameters, in one transaction."""
        if self.path is None:
            return []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(
                self.path, timeout=_WAIT_SECONDS, isolation_level="IMMEDIATE"
            )
            with closing(database), database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key PRIMARY KEY, vector)")
                return [row for each in parameters for row in database.execute(query, each)]
        except (OSError, sqlite3.Error) as error:
            self._say(
                f"Going on without the text cache {self.path} ({error}). Remove it, or set "
                "retrieval.text.cache to another folder."
            )
            self.path = None
            return []


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
