"""Has Redis rewrite its own files, which keep what was deleted from its memory."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base import StoreError
from . import layout
from .link import WRITE_SECONDS, RedisLink, RefusedError

UNDER_WAY = "Redis is still rewriting its append-only file or its snapshot."

_POLL_SECONDS = 0.05
_RECEIPTS_A_CALL = 5_000
_BY_HAND = f"Once its files are rewritten or removed, DEL {layout.UNPURGED} says so."


class _File(NamedTuple):
    """The command that rewrites it, and the fields of INFO that report on that."""

    name: str
    command: str
    starts: str
    running: str
    status: str


_AOF = _File(
    "append-only file",
    "BGREWRITEAOF",
    "aof_rewrites",
    "aof_rewrite_in_progress",
    "aof_last_bgrewrite_status",
)
_RDB = _File("snapshot", "BGSAVE", "rdb_saves", "rdb_bgsave_in_progress", "rdb_last_bgsave_status")


@dataclass
class _Round:
    """Only a rewrite that starts after `before` is known to lack what is `due`."""

    due: list[str]
    before: dict[str, Any]
    started: set[_File] = field(default_factory=set)

    def is_outdated(self, due: list[str], state: dict[str, Any]) -> bool:
        """A later expiry waits for the next round, or a busy store might never finish one."""
        return due[0] != self.due[0] or state["run_id"] != self.before["run_id"]

    def has_rewritten(self, file: _File, state: dict[str, Any]) -> bool:
        # Redis counts its rewrites, whoever asks for them, from version 7.
        started = file in self.started or state.get(file.starts) != self.before.get(file.starts)
        return started and not state.get(file.running) and state.get(file.status) == "ok"


class RedisPurge:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._round: _Round | None = None

    async def holds_erased(self) -> bool:
        return bool(await self._link.command("EXISTS", layout.UNPURGED))

    async def run(self) -> None:
        asked: set[_File] = set()
        while any(due := await self._due()):
            state = await self._state()
            current = self._round
            if current is None or current.is_outdated(due, state):
                if due[1]:
                    await self._drop_expired_sessions()
                    state = await self._state()
                current = self._round = _Round(due, state)
                asked.clear()
            stale = [f for f in await self._files(state) if not current.has_rewritten(f, state)]
            if not stale:
                keys = layout.UNPURGED, layout.PURGES
                await self._link.run(layout.PURGED, keys, current.due, seconds=WRITE_SECONDS)
                self._round = None
                continue
            # Redis writes one file at a time.
            if not any(state.get(n) for n in (_AOF.running, _RDB.running, "aof_rewrite_scheduled")):
                if (file := stale[0]) in asked:
                    raise StoreError(f"Redis failed to rewrite its {file.name}. See its log.")
                if await self._start(file):
                    asked.add(file)
                    current.started.add(file)
            await asyncio.sleep(_POLL_SECONDS)

    async def _due(self) -> list[str]:
        """The latest erasure and expiry that await a rewrite. It also drops expired receipts."""
        keys = layout.RECEIPTS, layout.UNPURGED, layout.PURGES
        while True:
            argument = int(time.time()), _RECEIPTS_A_CALL
            dropped, *due = await self._link.run(layout.DUE, keys, argument, seconds=WRITE_SECONDS)
            if dropped < _RECEIPTS_A_CALL:
                return due

    async def _drop_expired_sessions(self) -> None:
        """Redis drops an expired key when it meets it, and until then copies it to new files."""
        for prefix in (layout.SESSIONS, layout.LAST_VISITS):
            cursor = None
            while cursor != 0:
                cursor, _ = await self._link.scan(cursor or 0, prefix)

    async def _state(self) -> dict[str, Any]:
        try:
            return {"run_id": None} | await self._link.command("INFO")
        except RefusedError:
            raise StoreError(
                f"Redis refuses INFO, so its own files may hold the erased events. {_BY_HAND}"
            ) from None

    async def _files(self, state: dict[str, Any]) -> list[_File]:
        """BGSAVE must not give a snapshot to a Redis that has none: a restart would load it."""
        loaded = not state.get("aof_enabled") and state.get("rdb_last_load_keys_loaded")
        try:
            saves = any((await self._link.command("CONFIG GET", "save")).values())
        except RefusedError:
            # Hosted services often turn CONFIG off. Without a count either, assume the worse.
            saves = _RDB.starts not in state
        kept = {_AOF: state.get("aof_enabled"), _RDB: saves or loaded or state.get(_RDB.starts)}
        return [file for file, is_kept in kept.items() if is_kept]

    async def _start(self, file: _File) -> bool:
        """False if Redis has just begun to write a file for someone else."""
        try:
            await self._link.command(file.command)
        except RefusedError as error:
            if any(words in str(error) for words in ("in progress", "child process")):
                return False
            raise StoreError(
                f"Redis's {file.name} holds the erased events until its next rewrite, and Redis "
                f"refuses {file.command}. Have its operator run that."
            ) from error
        return True
