"""The gateway's settings, and what is set up once for all of its workers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankline_contract.errors import ConfigError
from rankline_contract.manifest.live import read_live
from rankline_contract.manifest.release import CLICK, ENTRY_MODELS
from rankline_contract.recommender.history import read_erased

from ..experiments.impression_log import prepare_shown_log
from ..store import NO_STORE, prepare_store
from ..telemetry.ledger import gauges_file
from .ports import is_loopback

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
    idle_seconds: float = 75.0
    """A connection with no request is closed after this long."""
    max_connections: int = 4096
    log: str = "problems"
    """Which requests are logged: "none", "problems" or "all"."""
    slow_seconds: float = 1.0
    shown_log: str | None = None
    """A file that gets a line for each list, or a folder that gets such a file each day."""
    repository: Path | None = None
    """Set by `gateway_resources`, as is the next."""
    metrics_folder: Path | None = None


def keys_in(variable: str) -> tuple[str, ...]:
    """Keys come from the environment, since `ps` shows a command's arguments to everyone."""
    text = os.environ.get(variable, "")
    keys = tuple(text.replace(",", " ").split())
    if (text.strip() and not keys) or not all(key.isascii() and key.isprintable() for key in keys):
        raise ConfigError(f"{variable} takes keys of printable ASCII, with commas between them.")
    return keys


@contextmanager
def gateway_resources(
    options: GatewayOptions, repository: Path, host: str, say: Callable[[str], None]
) -> Iterator[GatewayOptions]:
    """Check the store, the log and the keys once, and give the options to hand to every worker."""
    _warn_if_exposed(options, host, say)
    read_erased(repository)
    live = read_live(repository)
    keeps_nothing = live is not None and live.entry_model.endswith(ENTRY_MODELS[CLICK])
    store = prepare_store(NO_STORE if keeps_nothing else options.store, repository, say)
    if options.shown_log is not None:
        options = replace(options, shown_log=str(prepare_shown_log(options.shown_log)))
    try:
        scratch = tempfile.TemporaryDirectory(prefix="rankline-", ignore_cleanup_errors=True)
    except OSError as error:
        raise ConfigError(
            f"The workers need a folder for their metrics: {error}. Set TMPDIR to one that can "
            "be written."
        ) from error
    with scratch as folder:
        yield replace(options, store=store, repository=repository, metrics_folder=Path(folder))


def worker_died(options: GatewayOptions, pid: int) -> None:
    """Forget a worker's gauges. Its counts stay, so that no total falls."""
    if options.metrics_folder is not None:
        gauges_file(options.metrics_folder, pid).unlink(missing_ok=True)


def _warn_if_exposed(options: GatewayOptions, host: str, say: Callable[[str], None]) -> None:
    if options.read_keys or is_loopback(host):
        return
    allowed, variables = "read recommendations", READ_KEYS_VARIABLE
    if not options.write_keys:
        allowed += ", post events, change items and erase users"
        variables += f" and {WRITE_KEYS_VARIABLE}"
    say(f"Warning: anyone who can reach {host} may {allowed}, with no API key. Set {variables}.")
