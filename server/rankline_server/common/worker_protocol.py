"""What the supervisor and a worker tell each other: whole states, so that none can be missed."""

from __future__ import annotations

import asyncio
import json
import socket
from dataclasses import asdict, dataclass, field
from typing import Any

from rankline_contract.manifest.live import Ranges

_LONGEST_MESSAGE = 1 << 24


@dataclass(frozen=True)
class VerifiedRelease:
    """A release whose checksums the supervisor has verified."""

    entry_model: str
    number: int
    stamp: str
    """Of its files at that moment. While they still match it, nobody need verify them again."""


@dataclass(frozen=True)
class RemoteStatus:
    current_at: float
    """When the repository was last known to have all that the remote serves, in epoch seconds."""
    error: str | None = None


@dataclass(frozen=True)
class Status:
    """What the supervisor has seen since it started."""

    switches: int = 0
    refusals: int = 0
    worker_restarts: int = 0
    triton_restarts: int = 0
    triton_up: bool | None = None
    """None for the local engine."""
    behind: bool = False
    """Whether live.json names another live release than the one that is served."""
    variants_behind: int = 0
    """How many variants are without the release that it names for them."""
    refused: dict[str, str] = field(default_factory=dict)
    """The reason, by the release's name; by "live.json" while that file is unusable."""
    remote: RemoteStatus | None = None


@dataclass(frozen=True)
class Routing:
    """How traffic is divided among the named variants."""

    salt: str = ""
    slots: dict[str, Ranges] = field(default_factory=dict)
    releases: dict[str, str] = field(default_factory=dict)
    """The release of each variant that has one to serve."""

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Routing:
        slots = {name: tuple(map(tuple, ranges)) for name, ranges in content["slots"].items()}
        return cls(content["salt"], slots, content["releases"])


@dataclass(frozen=True)
class DesiredState:
    hold: dict[str, VerifiedRelease] = field(default_factory=dict)
    """The releases to have loaded, by name. Any other is drained and closed."""
    serve: str | None = None
    """The live release. With None, a worker keeps to what it serves."""
    status: Status = field(default_factory=Status)
    serial: int = 0
    routing: Routing = field(default_factory=Routing)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> DesiredState:
        hold = {name: VerifiedRelease(**verified) for name, verified in content["hold"].items()}
        remote, routing = content["status"]["remote"], Routing.from_json(content["routing"])
        status = Status(**content["status"] | {"remote": remote and RemoteStatus(**remote)})
        return cls(hold, content["serve"], status, content["serial"], routing)


@dataclass(frozen=True)
class WorkerState:
    serial: int = -1
    """Of the newest desired state that the worker has read."""
    ready: list[str] = field(default_factory=list)
    """The releases that it could serve at once."""
    held: list[str] = field(default_factory=list)
    """Those, and the ones that are draining."""
    failed: dict[str, str] = field(default_factory=dict)
    accepting: bool = False
    fatal: str | None = None
    """Why the worker could not start."""
    loading: str | None = None


def encode(message: DesiredState | WorkerState) -> bytes:
    return json.dumps(asdict(message)).encode() + b"\n"


class ControlSocket:
    """One end of a socket pair. Sending never blocks, even if the other end is frozen."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> ControlSocket:
        return cls(*await asyncio.open_unix_connection(sock=end, limit=_LONGEST_MESSAGE))

    def send(self, message: DesiredState | WorkerState) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self) -> dict[str, Any] | None:
        """None once the other end is gone."""
        try:
            return json.loads(await self._reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.close()
