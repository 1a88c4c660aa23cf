"""The gateway's settings."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from rankline_contract.errors import ConfigError

from .devices import CPU

READ_KEYS_VARIABLE, WRITE_KEYS_VARIABLE = "RANKLINE_READ_KEYS", "RANKLINE_WRITE_KEYS"
TRITON_SECONDS = 2.0

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_PREFIX = re.compile(r"(/[\w~-][\w~.-]*)*", re.ASCII)
_OWN_PATHS = ("v1", "health", "metrics", "console", "docs", "openapi.json")


@dataclass(frozen=True)
class GatewayOptions:
    """Limits are each worker's own, and times are in seconds."""

    store: str | None = field(default=None, repr=False)
    """A SQLite file, a Redis URL or "none". By default a file in the repository."""
    device: str = CPU
    session_seconds: float = 86_400
    read_keys: tuple[str, ...] = field(default=(), repr=False)
    write_keys: tuple[str, ...] = field(default=(), repr=False)
    queue_seconds: float = 0.5
    """A request that would wait longer for the models is refused."""
    deadline_seconds: float = 5.0
    """A request that has waited this long is refused, not run."""
    triton_seconds: float = TRITON_SECONDS
    """For one call to Triton."""
    client_seconds: float = 10.0
    """For a client to send a request, or to take its reply."""
    idle_seconds: float = 75.0
    """A connection with no request is closed after this long."""
    max_connections: int = 4096
    user_cache_bytes: int = 32 << 20
    """For each release."""
    log: str = "problems"
    """Which requests are logged: "none", "problems" or "all"."""
    slow_seconds: float = 1.0
    impression_log: str | None = None
    """A file that gets a line for each list, or a folder that gets such a file each day."""
    cors_origins: tuple[str, ...] = ()
    path_prefix: str = ""


@dataclass(frozen=True)
class WorkerSetup:
    """What the supervisor hands to a worker."""

    repository: Path
    metrics_folder: Path
    options: GatewayOptions = GatewayOptions()
    triton_url: str | None = None
    """None for the local engine."""
    model_format: str = "onnx"
    """Of the first release."""
    place: int = 0
    """In the pool. No two workers have the same at one time."""


def keys_in(variable: str) -> tuple[str, ...]:
    """Keys come from the environment, since `ps` shows a command's arguments to everyone."""
    text = os.environ.get(variable, "")
    keys = tuple(text.replace(",", " ").split())
    if (text.strip() and not keys) or not all(key.isascii() and key.isprintable() for key in keys):
        raise ConfigError(f"{variable} takes keys of printable ASCII, with commas between them.")
    return keys


def checked_origin(given: str) -> str:
    """As a browser sends it, since no other spelling would ever match."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", given.lower().rstrip("/"))
    if not _ORIGIN.fullmatch(origin):
        raise ConfigError(
            f"--cors-origin {given!r} is not an origin. Write one like https://shop.example or "
            "http://localhost:3000, with no path, or * for any. Repeat the option for more."
        )
    return origin


def checked_prefix(given: str) -> str:
    prefix = f"/{given.removeprefix('/')}".removesuffix("/")
    if not _PREFIX.fullmatch(prefix):
        raise ConfigError(
            f"--path-prefix {given!r} is not a plain path. Write one like /tools/rankline, of "
            "letters, digits and - _ ~ . alone."
        )
    if (first := prefix[1:].partition("/")[0]) in _OWN_PATHS:
        raise ConfigError(f"--path-prefix cannot start with /{first}, which the gateway uses.")
    return prefix
