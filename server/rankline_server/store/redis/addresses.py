"""From a store's URL to a client, directly or by way of Sentinel."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

_SENTINEL_PORT = 26379
# One that is down must leave time to ask the next.
_SENTINEL_SECONDS = 0.5


def has_sentinels(url: str) -> bool:
    return urlsplit(url).scheme.endswith("+sentinel")


def client_of(url: str, *, is_async: bool, **settings: Any) -> Any:
    """It repeats no call by itself. Raises ValueError."""
    library: Any = redis.asyncio if is_async else redis
    never = {"retry": library.retry.Retry(NoBackoff(), 0)}
    if not has_sentinels(url):
        return library.Redis.from_url(url, **never, **settings)
    parts, options = urlsplit(url), dict(parse_qsl(urlsplit(url).query))
    name, _, database = parts.path.strip("/").partition("/")
    hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
    if not name or not all(host.hostname for host in hosts):
        raise ValueError("It lacks a sentinel, or the primary's name.")
    keys = {"username": parts.username, "password": parts.password}
    keys = {key: unquote(value) for key, value in keys.items() if value}
    own = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    shared = never | options | ({"ssl": True} if parts.scheme.startswith("rediss") else {})
    sentinels = library.Sentinel(
        [(host.hostname, host.port or _SENTINEL_PORT) for host in hosts],
        sentinel_kwargs=shared | own | {"socket_timeout": _SENTINEL_SECONDS},
    )
    return sentinels.master_for(unquote(name), db=int(database or 0), **keys, **shared, **settings)
