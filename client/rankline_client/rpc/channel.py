"""Keeps a connection to a gRPC server, and replaces it when it ends."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping
from urllib.parse import urlsplit

from .connection import (
    TIMED_OUT,
    UNREACHABLE,
    CallError,
    Http2Connection,
    NotProcessedError,
    request_headers,
)

MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
CONNECT_SECONDS = 5.0
# Before a call that the server never began goes again: seconds, and a share of its wait so far.
_RETRY_PAUSE, _RETRY_SHARE = 0.001, 0.1
# Given-up connections stay open for their overdue calls, but a hung server would collect them.
_MOST_GIVEN_UP = 8
_CLOSED = "the client is closed"
# Notice within half a minute that the server's machine is gone. Some systems lack some of these.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 30_000}


class GrpcChannel:
    """For one method at `host:port`. It belongs to the event loop of its first call."""

    def __init__(
        self, address: str, path: str, headers: Mapping[str, str] | None = None, tls: bool = False
    ) -> None:
        self._address = urlsplit(f"//{address}")
        self._headers = request_headers("https" if tls else "http", address, path, headers or {})
        self._tls = ssl.create_default_context() if tls else None
        if self._tls:
            self._tls.set_alpn_protocols(["h2"])
        self._connections: list[Http2Connection] = []
        """The newest last. Older ones are finishing their calls."""
        self._connecting: asyncio.Task[Http2Connection | str] | None = None
        self._closed = False

    async def call(self, message: bytes, timeout: float | None) -> bytes:
        """Make a unary call, or raise CallError. `timeout` is in seconds and covers connecting."""
        clock = asyncio.get_running_loop().time
        started = clock()
        deadline = None if timeout is None else started + timeout
        while True:
            try:
                if self._connections and self._connections[-1].accepting:
                    connection = self._connections[-1]
                else:
                    connection = await self._connect(deadline)
                return await connection.call(self._headers, message, deadline)
            except asyncio.TimeoutError:
                raise CallError(TIMED_OUT, f"no answer within {timeout:g} seconds") from None
            except NotProcessedError as error:
                pause = _RETRY_PAUSE + _RETRY_SHARE * (clock() - started)
                if deadline is not None and clock() + pause > deadline:
                    raise CallError(TIMED_OUT, str(error)) from None
                await asyncio.sleep(pause)

    def reconnect(self) -> None:
        """Make later calls on a new connection, as the address may lead to another server now."""
        for connection in self._connections:
            if connection.accepting:
                connection.wind_down()

    async def drain(self, seconds: float) -> int:
        """Refuse new calls, and wait for the running ones. Returns how many are left."""
        self._closed = True
        if self._connecting is not None:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        self.reconnect()
        if closing := [connection.closed for connection in self._connections]:
            await asyncio.wait(closing, timeout=seconds)
        return sum(connection.running for connection in self._connections)

    async def close(self) -> None:
        """Hang up, which cancels whatever `drain` has left running."""
        await self.drain(0)
        for connection in self._connections:
            connection.abort(_CLOSED)
            await asyncio.shield(connection.closed)

    async def _connect(self, deadline: float | None) -> Http2Connection:
        """Wait for the one attempt that all callers share."""
        if self._closed:
            raise CallError(UNREACHABLE, _CLOSED)
        loop = asyncio.get_running_loop()
        if self._connecting is None or self._connecting.done():
            self._connecting = loop.create_task(self._attempt())
        attempt = self._connecting
        await asyncio.wait([attempt], timeout=None if deadline is None else deadline - loop.time())
        if not attempt.done():
            raise asyncio.TimeoutError
        outcome = _CLOSED if attempt.cancelled() else attempt.result()
        if isinstance(outcome, str):
            raise CallError(UNREACHABLE, f"{UNREACHABLE}: {outcome}")
        return outcome

    async def _attempt(self) -> Http2Connection | str:
        """A connection or why there is none. It never raises, as every caller may have left."""
        try:
            return await asyncio.wait_for(self._open(), CONNECT_SECONDS)
        except asyncio.TimeoutError:
            return f"no answer within {CONNECT_SECONDS:g} seconds"
        except ConnectionError as error:
            return os.strerror(error.errno) if error.errno else "the server hung up"
        except OSError as error:
            return str(error)

    async def _open(self) -> Http2Connection | str:
        transport, connection = await asyncio.get_running_loop().create_connection(
            Http2Connection, self._address.hostname or "", self._address.port or 0, ssl=self._tls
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
