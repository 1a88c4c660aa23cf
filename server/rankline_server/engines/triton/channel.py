"""Keeps a connection to a gRPC server, and replaces it when it ends."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from urllib.parse import urlsplit

from rankline_contract.errors import ServingError
from rankline_server.common.ports import bracketed

from .connection import CallError, Connection, NotProcessedError, request_headers

_SCHEMES = {"grpc": "http", "http": "http", "grpcs": "https", "https": "https"}
_DEFAULT_PORTS = {"http": 8001, "https": 443}
_CONNECT_SECONDS = 5.0
_CLOSE_SECONDS = 2.0
# A gRPC server at its limit of streams refuses new ones until its handlers have returned.
_RETRY_PAUSES = (0.0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
# Given-up connections stay open for their overdue calls, but a hung server would collect them.
_MOST_GIVEN_UP = 8
_CLOSED = "the client is closed"
# Notice within half a minute that the server's machine is gone. Some systems lack some of these.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 30_000}


class Channel:
    """It connects at the first call, and from then on belongs to that event loop."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"grpc://{url}")
            self._scheme = _SCHEMES[parts.scheme]
            self._port = _DEFAULT_PORTS[self._scheme] if parts.port is None else parts.port
            self._host = (parts.hostname or "").encode("idna").decode()
            if not self._host or parts.username or parts.path.strip("/") or parts.query:
                raise ValueError(url)
        except (KeyError, ValueError):
            raise ServingError(
                f"{url!r} is not a gRPC address. Write HOST:PORT, or grpcs://HOST:PORT for TLS."
            ) from None
        self.address = f"{bracketed(self._host)}:{self._port}"
        self._tls = None
        if self._scheme == "https":
            self._tls = ssl.create_default_context()
            self._tls.set_alpn_protocols(["h2"])
        self._connections: list[Connection] = []
        """The newest last. Older ones are finishing their calls."""
        self._connecting: asyncio.Task[Connection | str] | None = None
        self._closed = False

    def method(self, path: str, headers: dict[str, str] | None = None) -> bytes:
        """What `call` takes to name a method."""
        return request_headers(self._scheme, self.address, path, headers or {})

    async def call(self, method: bytes, message: bytes, timeout: float | None) -> bytes:
        """Make a unary call, or raise CallError. `timeout` is in seconds and covers connecting."""
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        retries = 0
        while True:
            try:
                if self._connections and self._connections[-1].accepting:
                    connection = self._connections[-1]
                else:
                    connection = await self._connect(deadline)
                return await connection.call(method, message, deadline)
            except asyncio.TimeoutError:
                raise CallError(f"no answer within {timeout:g} seconds") from None
            except NotProcessedError:
                if retries == len(_RETRY_PAUSES):
                    raise
                pause = _RETRY_PAUSES[retries]
                if deadline is not None and asyncio.get_running_loop().time() + pause > deadline:
                    raise
                await asyncio.sleep(pause)
                retries += 1

    def reconnect(self) -> None:
        """Make later calls on a new connection, as the address may lead to another server now."""
        for connection in self._connections:
            if connection.accepting:
                connection.wind_down("the connection is being replaced")

    async def close(self, patient: bool = True) -> None:
        self._closed = True
        if self._connecting is not None:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        for connection in self._connections:
            connection.wind_down(_CLOSED)
        if closing := [connection.closed for connection in self._connections]:
            await asyncio.wait(closing, timeout=_CLOSE_SECONDS * patient)
        for connection in self._connections:
            connection.abort(_CLOSED)
            await asyncio.shield(connection.closed)

    async def _connect(self, deadline: float | None) -> Connection:
        """Wait for the one attempt that all callers share."""
        if self._closed:
            raise CallError(_CLOSED)
        loop = asyncio.get_running_loop()
        if self._connecting is None or self._connecting.done():
            self._connecting = loop.create_task(self._attempt())
        attempt = self._connecting
        await asyncio.wait([attempt], timeout=None if deadline is None else deadline - loop.time())
        if not attempt.done():
            raise asyncio.TimeoutError
        outcome = _CLOSED if attempt.cancelled() else attempt.result()
        if isinstance(outcome, str):
            raise CallError(f"cannot connect: {outcome}")
        return outcome

    async def _attempt(self) -> Connection | str:
        """A connection or why there is none. It never raises, as every caller may have left."""
        try:
            return await asyncio.wait_for(self._open(), _CONNECT_SECONDS)
        except asyncio.TimeoutError:
            return f"no answer within {_CONNECT_SECONDS:g} seconds"
        except ConnectionError as error:
            return os.strerror(error.errno) if error.errno else "the server hung up"
        except OSError as error:
            return str(error)

    async def _open(self) -> Connection | str:
        transport, connection = await asyncio.get_running_loop().create_connection(
            Connection, self._host, self._port, ssl=self._tls
        )
        self._connections = [old for old in self._connections if not old.closed.done()]
        for old in [old for old in self._connections if not old.awaited][:-_MOST_GIVEN_UP]:
            old.abort("the server has stopped answering")
        self._connections.append(connection)
        if not transport.is_closing():
            _keep_alive(transport.get_extra_info("socket"))
        try:
            return await asyncio.shield(connection.greeted) or connection
        except asyncio.CancelledError:
            connection.abort("the attempt to connect was given up")
            raise


def _keep_alive(connected: socket.socket) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
