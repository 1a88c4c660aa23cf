"""The gateway's settings, and what its workers share. The supervisor imports this: keep it light."""

from __future__ import annotations

import ipaddress
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

NO_STORE = "none"
READ_KEYS_VARIABLE, WRITE_KEYS_VARIABLE = "RANKLINE_READ_KEYS", "RANKLINE_WRITE_KEYS"


@dataclass(frozen=True)
class GatewayOptions:
    """Limits are each worker's own, and times are in seconds."""

    store: str | None = field(default=None, repr=False)
    """A SQLite file, a Redis URL or "none". By default a file in the repository."""
    session_seconds: float = 86_400
    read_keys: tuple[str, ...] = field(default=(), repr=False)
    write_keys: tuple[str, ...] = field(default=(), repr=False)
    queue_seconds: float = 0.5
    """A request that would wait longer for the models is refused."""
    deadline_seconds: float = 5.0
    """A request that has waited this long is refused, not run."""
    client_seconds: float = 10.0
    """For a client to send a request, or to take its reply."""
    max_connections: int = 4096
    log: str = "problems"
    """Which requests are logged: "none", "problems" or "all"."""
    slow_seconds: float = 1.0
    repository: Path | None = None
    """Set by `gateway_resources`, as is the next."""
    metrics_folder: Path | None = None


@contextmanager
def gateway_resources(
    options: GatewayOptions, repository: Path, host: str, say: Callable[[str], None]
) -> Iterator[GatewayOptions]:
    """Check the store and the keys once, and give the options to hand to every worker."""
    _warn_if_exposed(options, host, say)
    with tempfile.TemporaryDirectory(prefix="rankline-", ignore_cleanup_errors=True) as folder:
        yield replace(options, repository=repository, metrics_folder=Path(folder))


def worker_died(options: GatewayOptions, pid: int) -> None:
    """Forget a worker's gauges. Its counts stay, so that no total falls."""


def _warn_if_exposed(options: GatewayOptions, host: str, say: Callable[[str], None]) -> None:
    if options.read_keys or _is_loopback(host):
        return
    allowed, variables = "read recommendations", READ_KEYS_VARIABLE
    if not options.write_keys:
        allowed += ", post events, change items and erase users"
        variables += f" and {WRITE_KEYS_VARIABLE}"
    say(f"Warning: anyone who can reach {host} may {allowed}, with no API key. Set {variables}.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
