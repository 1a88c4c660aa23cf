"""Calls to Redis that end in time, fail with StoreError, and follow a failover."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import orjson
import redis

from ..base import StoreError
from .addresses import client_of, has_sentinels
from .layout import KEYS_A_SCAN

READ_SECONDS, WRITE_SECONDS, SLOW_SECONDS = 1.0, 3.0, 30.0
# Within the 10 s that the clients wait by default.
_FAILOVER_SECONDS, _AGAIN_SECONDS = 8.0, 0.1

_Call = Callable[[Any], Awaitable[Any]]


class RefusedError(StoreError):
    """Redis answered, with an error."""


class RedisLink:
    def __init__(self, url: str) -> None:
        self._url = url
        self._client = self._new_client()
        self._scripts: dict[str, Any] = {}

    async def run(self, source: str, keys: Sequence[str], *arguments: Any, seconds: float) -> Any:
        if source not in self._scripts:
            self._scripts[source] = self._client.register_script(source)
        script, values = self._scripts[source], list(map(orjson.dumps, arguments))
        return orjson.loads(await self._call(lambda client: script(keys, values, client), seconds))

    async def write(self, source: str, keys: Sequence[str], argument: Any) -> Any:
        """Under Sentinel it outlasts a failover. A repeated script gets a second argument."""
        deadline = monotonic() + _FAILOVER_SECONDS * has_sentinels(self._url)
        again: tuple[bool, ...] = ()
        while True:
            try:
                return await self.run(source, keys, argument, *again, seconds=WRITE_SECONDS)
            except StoreError as error:
                if isinstance(error, RefusedError) or monotonic() >= deadline:
                    raise
            again = (True,)
            await asyncio.sleep(_AGAIN_SECONDS)

    async def command(self, *words: Any, seconds: float = WRITE_SECONDS) -> Any:
        return await self._call(lambda client: client.execute_command(*words), seconds)

    async def scan(self, cursor: int, prefix: str) -> tuple[int, list[bytes]]:
        words = "SCAN", cursor, "MATCH", f"{prefix}*", "COUNT", KEYS_A_SCAN
        return await self.command(*words, seconds=SLOW_SECONDS)

    async def close(self) -> None:
        await _disconnect(self._client, in_use=True)

    def _new_client(self) -> Any:
        return client_of(self._url, is_async=True, socket_timeout=None)

    async def _call(self, call: _Call, seconds: float) -> Any:
        try:
            return await asyncio.wait_for(self._on_primary(call), seconds)
        except asyncio.TimeoutError:
            raise StoreError(f"The store did not answer in {seconds:g} s.") from None
        except (redis.ConnectionError, OSError) as error:
            raise StoreError("The store cannot be reached.") from error
        except redis.RedisError as error:
            raise RefusedError(f"The store refused: {error}") from error

    async def _on_primary(self, call: _Call, tries: int = 2) -> Any:
        """A demoted primary keeps its connections, and only new ones reach its successor."""
        client = self._client
        try:
            return await call(client)
        except redis.ResponseError as error:
            if not any(words in str(error) for words in ("read only replica", "MASTER is down")):
                raise
            if client is self._client:
                self._client = self._new_client()
            if tries == 1:
                raise
        finally:
            if client is not self._client:
                await _disconnect(client, in_use=False)
        # A replica has written nothing, so this cannot count twice.
        return await self._on_primary(call, tries - 1)


async def _disconnect(client: Any, in_use: bool) -> None:
    with suppress(redis.RedisError, OSError):
        await client.connection_pool.disconnect(inuse_connections=in_use)
