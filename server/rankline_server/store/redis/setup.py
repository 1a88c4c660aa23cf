"""Checks and upgrades a Redis before it is used as the store."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import orjson
import redis

from rankline_contract.errors import ConfigError

from ..base import FORMAT_VERSION, check_version, id_from, missing
from . import layout
from .addresses import client_of

_START_SECONDS = 5.0


def prepare_redis(url: str, say: Callable[[str], None]) -> None:
    """Refuse a Redis that cannot serve as the store, and warn of one that can lose events."""
    with _connected(url) as (client, shown):
        version = int(client.get(layout.FORMAT) or 0)
        check_version(version, shown)
        client.eval("return 1", 1, layout.FORMAT)
        if version < FORMAT_VERSION:
            _upgrade(client, version)
        risks = _risks(client)
    for risk in risks:
        say(f"Warning: {shown} {risk}")


def require_redis(url: str) -> None:
    """Check that a store is there, and change nothing."""
    with _connected(url) as (client, shown):
        version = client.get(layout.FORMAT)
        check_version(int(version or 0), shown)
        # A Redis that was emptied under a running gateway has its later events, but no version.
        if version is None and not any(client.scan_iter("rankline:*", layout.KEYS_A_SCAN)):
            raise missing(shown)


def _upgrade(client: Any, version: int) -> None:
    """Events stay as they are. Version 1 had a key for each receipt, and purged no files."""
    cursor = None
    while version and cursor != 0:
        cursor, keys = client.scan(cursor or 0, f"{layout.RECEIPT_1}*", layout.KEYS_A_SCAN)
        hashes = (bytes.fromhex(key.decode().removeprefix(layout.RECEIPT_1)) for key in keys)
        argument = orjson.dumps((int(time.time()), [str(id_from(each)) for each in hashes]))
        client.eval(layout.MOVE_RECEIPTS, len(keys) + 1, *keys, layout.RECEIPTS, argument)
    client.eval(layout.SET_FORMAT, 2, layout.FORMAT, layout.UNPURGED, version)


@contextmanager
def _connected(url: str) -> Iterator[tuple[Any, str]]:
    try:
        parts = urlsplit(url)
        # Messages end up in logs, so leave out any password.
        shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        timeouts = {"socket_timeout": _START_SECONDS, "socket_connect_timeout": _START_SECONDS}
        client = client_of(url, is_async=False, **timeouts)
    except ValueError:
        raise ConfigError(
            "--store is not a Redis URL. Write it like redis://HOST:6379/0, or like "
            "redis+sentinel://HOST:26379,HOST:26379/NAME/0."
        ) from None
    try:
        with client:
            yield client, shown
    except (redis.RedisError, OSError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot use {shown} as the store: {str(error).rstrip('.')}. Check that Redis runs "
            "there, or change --store."
        ) from error


def _risks(client: Any) -> list[str]:
    try:
        state = client.info()
    except redis.ResponseError:
        return ["does not show its settings. Check that it has `appendonly yes`."]
    risks = []
    if not state.get("aof_enabled"):
        risks.append(
            "loses acknowledged events when it stops. Start it with `--appendonly yes "
            "--appendfsync always`."
        )
    else:
        # Hosted services often turn CONFIG off.
        with suppress(redis.ResponseError):
            if client.config_get("appendfsync").get("appendfsync", "always") != "always":
                risks.append(
                    "can lose its latest events if its machine fails. Set `appendfsync always`."
                )
    if state.get("maxmemory") and state.get("maxmemory_policy") != "noeviction":
        risks.append("drops events when its memory is full. Set `maxmemory-policy noeviction`.")
    return risks
