"""Drives an HTTP route: requests encoded once, sent over raw kept-alive connections."""

from __future__ import annotations

import asyncio
import base64
import ssl
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, cast
from urllib.parse import SplitResult, quote, unquote

import httptools
import orjson

from rankline_contract.errors import ConfigError, DataError
from rankline_contract.recommender.order import FROM_MODEL

from ..protocol.urls import split_grpc_url, split_http_url
from ..rpc.connection import LOST, TIMED_OUT, UNREACHABLE
from .method import check_range
from .target import (
    PAUSE_AFTER_REFUSAL,
    SOURCES,
    Done,
    Outputs,
    Reading,
    RequestFailure,
    Sender,
    TritonAccess,
    check_headers,
)

# Well under uvicorn's five seconds, so that no request crosses the server's hanging up.
_LONGEST_IDLE = 2.0
# One periodic check costs less than a timer for each request.
_TIMEOUT_CHECKS_APART = 0.05


class HttpTarget:
    """POSTs `bodies` as JSON to `url`, in turn.

    `triton_url` is the gRPC address of the Triton behind it, to report its queue and compute times.
    Throughput counts each request as `batch_size` answers. A reply whose source is not among
    `sources` is a fallback.
    """

    def __init__(
        self,
        url: str,
        bodies: Iterable[Mapping[str, Any]],
        *,
        headers: Mapping[str, str] | None = None,
        triton_url: str | None = None,
        batch_size: int = 1,
        sources: Collection[str] = SOURCES,
    ) -> None:
        check_range("The batch size", batch_size, 1)
        self._url, self._batch_size, self._sources = split_http_url(url), batch_size, sources
        host = self._url.netloc.rpartition("@")[2]
        head = _head(self._url, host, check_headers(headers))
        try:
            encoded = [orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY) for body in bodies]
        except TypeError as error:
            raise DataError(f"A request body cannot be written as JSON: {error}.") from None
        if not encoded:
            raise DataError("There are no request bodies to send.")
        self._requests = [b"%bcontent-length: %d\r\n\r\n%b" % (head, len(e), e) for e in encoded]
        self.name = self._url._replace(netloc=host).geturl()
        self.size = len(encoded)
        self.varied = len(set(encoded)) > 1
        self._triton: TritonAccess | None = (split_grpc_url(triton_url), {}) if triton_url else None

    @asynccontextmanager
    async def _connect(self, timeout: float) -> AsyncIterator[Sender]:
        pool = _HttpSender(self._url, self._requests, self._batch_size, self._sources, timeout)
        try:
            yield pool
        finally:
            await pool.close()


def _head(url: SplitResult, host: str, extra: dict[str, str]) -> bytes:
    if framing := extra.keys() & {"content-length", "transfer-encoding"}:
        raise ConfigError(f"The load tester frames each body itself. Leave out {min(framing)}.")
    if not host.isascii():
        raise ConfigError(f"Write the host {host!r} in its ASCII (punycode) form.")
    headers = {"host": host, "content-type": "application/json"}
    if url.username is not None:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
    lines = [f"POST {quote(url.path or '/', safe='/%:@')} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in (headers | extra).items()]
    return "".join(f"{line}\r\n" for line in lines).encode()


class _HttpSender:
    """One request on a connection at a time. A connection is opened when none is idle."""

    def __init__(
        self,
        url: SplitResult,
        requests: list[bytes],
        batch_size: int,
        sources: Collection[str],
        timeout: float,
    ) -> None:
        self.batch_size, self._sources = batch_size, sources
        self.samples: Sequence[Sequence[int]] = [(number,) for number in range(len(requests))]
        self.connections: set[_HttpConnection] = set()
        # Taken in turn, which spreads a light load over all of a server's workers.
        self.idle: deque[_HttpConnection] = deque()
        self._requests = requests
        self._timeout = timeout
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._address = (url.hostname or "", url.port or (443 if self._tls else 80))
        self._loop = asyncio.get_running_loop()
        self._tasks = {self._loop.create_task(self._expire())}

    def send(self, request: int, done: Done) -> None:
        now = monotonic()
        while self.idle:
            connection = self.idle.popleft()
            if now - connection.used < _LONGEST_IDLE and not connection.transport.is_closing():
                connection.send(self._requests[request], done, now)
                return
            connection.transport.close()
        task = self._loop.create_task(self._open_and_send(request, done, now))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def read(self, reply: bytes, decode: bool) -> Reading:
        try:
            answer = orjson.loads(reply)
            fallback = (
                isinstance(answer, dict) and answer.get("source", FROM_MODEL) not in self._sources
            )
            return fallback, [_outputs(answer)] if decode else ()
        except (orjson.JSONDecodeError, KeyError, TypeError):
            return RequestFailure("unreadable reply", reply[:300].decode(errors="replace"))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in list(self.connections):
            connection.done = None
            connection.transport.abort()
        await asyncio.sleep(0)

    async def _open_and_send(self, request: int, done: Done, asked: float) -> None:
        opening = self._loop.create_connection(
            lambda: _HttpConnection(self), *self._address, ssl=self._tls
        )
        try:
            _, connection = await asyncio.wait_for(opening, self._timeout)
        except (OSError, asyncio.TimeoutError) as error:
            await asyncio.sleep(PAUSE_AFTER_REFUSAL)
            done(RequestFailure(UNREACHABLE, str(error) or "timed out"))
            return
        if connection.transport.is_closing():
            done(RequestFailure(LOST))
        else:
            connection.send(self._requests[request], done, asked)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_TIMEOUT_CHECKS_APART)
            oldest = monotonic() - self._timeout
            for connection in [c for c in self.connections if c.done and c.used < oldest]:
                connection.fail(RequestFailure(TIMED_OUT))


class _HttpConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: _HttpSender) -> None:
        self.done: Done | None = None
        self.used = 0.0
        self._pool = pool
        self._parser = httptools.HttpResponseParser(cast(Any, self))
        self._chunks: list[bytes] = []
        self._status = 0
        self._reusable = False

    def send(self, request: bytes, done: Done, now: float) -> None:
        self.done, self.used = done, now
        self.transport.write(request)

    def fail(self, failure: RequestFailure) -> None:
        self.transport.abort()
        done, self.done = self.done, None
        if done:
            done(failure)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.connections.discard(self)
        self.fail(RequestFailure(LOST))

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(RequestFailure("not an HTTP reply", "for Triton's gRPC port, write grpc://"))
            return
        if self._status:
            self._finish()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self._status, self._reusable = status, self._parser.should_keep_alive()

    def _finish(self) -> None:
        status, body, done = self._status, b"".join(self._chunks), self.done
        self._status, self._chunks, self.done = 0, [], None
        if done and self._reusable:
            self._pool.idle.append(self)
        else:
            self.transport.close()
        if done:
            done(body if status < 300 else _refusal(status, body))


def _refusal(status: int, body: bytes) -> RequestFailure:
    try:
        detail = str(orjson.loads(body)["detail"])
    except (orjson.JSONDecodeError, KeyError, TypeError):
        detail = body[:300].decode(errors="replace")
    return RequestFailure(f"HTTP {status}", detail)


def _outputs(answer: Any) -> Outputs:
    """Name a reply's parts as the Triton models name them."""
    if "items" in answer:
        items = answer["items"]
        return {"item_ids": [i["id"] for i in items], "scores": [i["score"] for i in items]}
    return {"scores": list(answer["scores"])}
