"""Where events, item changes and erasures are kept: SQLite, or Redis for several replicas."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from rankline_contract.errors import ConfigError
from rankline_contract.recommender.history import read_erased

from .base import Store
from .scanning import Scan

NO_STORE = "none"
DEFAULT_FILE = "store.sqlite"
_REDIS = ("redis://", "rediss://", "unix://", "redis+sentinel://", "rediss+sentinel://")


def prepare_store(address: str | None, repository: Path, say: Callable[[str], None]) -> str:
    """Create or check the store, and return the address for `open_store`."""
    if address == NO_STORE:
        return address
    if address and address.startswith(_REDIS):
        from .redis.setup import prepare_redis

        prepare_redis(address, say)
        return address
    from .sqlite.file import prepare_file

    path = _file(address) if address else repository / DEFAULT_FILE
    if not address and not path.exists() and not os.access(repository, os.W_OK):
        say(
            f"Warning: {repository} is read-only, so there is no store, and events, item changes "
            "and erasures are refused. To take them, give --store a file or a Redis URL."
        )
        return NO_STORE
    prepare_file(path)
    return str(path.resolve())


def open_store(address: str | None, session_seconds: float) -> Store | None:
    if address is None or address == NO_STORE:
        return None
    if address.startswith(_REDIS):
        from .redis.store import RedisStore

        return RedisStore(address, session_seconds)
    from .sqlite.store import SqliteStore

    return SqliteStore(Path(address), session_seconds)


def open_existing(option: str | None, repository: Path) -> Store | None:
    """The store that `serve` would use with this --store, to read it as it is."""
    if option and option.startswith(_REDIS):
        from .redis.setup import require_redis

        require_redis(option)
    elif option != NO_STORE:
        from .sqlite.file import require_file

        require_file(path := _file(option) if option else repository / DEFAULT_FILE)
        option = str(path)
    return open_store(option, session_seconds=0)


def open_scan(option: str | None, repository: Path) -> Scan:
    if (store := open_existing(option, repository)) is None:
        raise ConfigError(f"--store {NO_STORE} keeps no events. Name the gateway's store.")
    return Scan(store, lambda: read_erased(repository))


def _file(address: str) -> Path:
    scheme, is_url, rest = address.partition("://")
    if is_url and scheme != "sqlite":
        raise ConfigError(
            f"--store takes a file, a URL that starts with redis://, or {NO_STORE}, not {scheme}://."
        )
    if re.fullmatch(r"[\w.-]+:\d+(/\d+)?", address):
        raise ConfigError(f"--store {address} would be a file. For Redis, write redis://{address}.")
    return Path(rest if is_url else address).expanduser()
