"""uvicorn's HTTP protocol, with bounds on what a client can hold: time, memory and connections."""

from __future__ import annotations

import asyncio
import resource
from collections.abc import Callable
from http import HTTPStatus
from operator import attrgetter
from time import monotonic
from types import SimpleNamespace
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .problems import MEDIA_TYPE, RETRY_SOON, Failure

MAX_HEAD_BYTES = 64 << 10
_MOST_PIPELINED = 1_024
_OTHER_FILES = 256
# When the server stops, a request may be on its way over a connection that looks idle.
_LAST_CALL_SECONDS = 0.2
_TAKE_IN_TURNS = 100
_FRAMING = (b"content-length", b"transfer-encoding")
_MALFORMED = Failure(400, "This is not valid HTTP/1.1. An id in a path must be percent-encoded.")


class Connections:
    """Those of one worker."""

    def __init__(
        self, most: int, client_seconds: float, idle_seconds: float, on_drop: Callable[[str], None]
    ) -> None:
        self._most = _within_file_limit(most)
        self.client_seconds, self.idle_seconds, self.on_drop = client_seconds, idle_seconds, on_drop
        self.open: set[Connection] = set()
        self.arriving = self.stopping = False
        self.protocol = type(Connection.__name__, (Connection,), {"group": self})
        """For uvicorn's `http` setting."""

    def add(self, connection: Connection) -> None:
        """At the limit the longest idle or slow make room, so that they lock nobody out."""
        self.arriving = True
        if len(self.open) >= self._most:
            full = Failure(503, "The gateway has too many connections.", RETRY_SOON)
            spare = [other for other in self.open if other.receiving or not other.unanswered]
            for other in sorted(spare, key=attrgetter("since"))[: self._most // 64 + 1]:
                other.drop("limit", full if other.receiving else None)
            if not spare:
                return connection.drop("limit", full)
        self.open.add(connection)

    async def take_in(self) -> None:
        """Let the loop accept all that wait.

        libuv accepts one connection a turn. With a batch in every turn, an overload would pile up
        in the kernel, where it can be neither seen nor refused.
        """
        for _ in range(_TAKE_IN_TURNS):
            if not self.arriving:
                return
            self.arriving = False
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    def sweep(self) -> None:
        """Called a few times a second, which costs less than a timer for each request."""
        now = monotonic()
        for connection in list(self.open):
            connection.check(now)


class Connection(HttpToolsProtocol):
    group: Connections
    receiving = False
    unanswered = 0
    since = 0.0
    """When the request that is being received began, or the connection fell idle."""
    _head_bytes: int | None = None
    _unsent_since = 0.0

    def connection_made(self, transport: Any) -> None:
        self._wire = _OneWrite(transport)
        super().connection_made(self._wire)  # type: ignore[arg-type]
        self.since = monotonic()
        self.group.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.group.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        within_head = self._head_bytes is not None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._wire.write(_raw_reply(_MALFORMED))
            return self._wire.close()
        if self._head_bytes is not None and within_head:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                detail = f"The URL and the headers may hold {MAX_HEAD_BYTES:,} bytes."
                self.drop("headers", Failure(431, detail))
        if self.unanswered > _MOST_PIPELINED:
            self.drop("pipelining")

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser then skips their body."""
        usual = self.parser

        def on_message_complete() -> None:
            self.parser = usual
            self.on_message_complete()

        body = SimpleNamespace(on_body=self.on_body, on_message_complete=on_message_complete)
        framing = [b"%b: %b\r\n" % header for header in self.headers if header[0] in _FRAMING]
        self.parser = httptools.HttpRequestParser(body)
        self.receiving = self.cycle.more_body = True
        # With `close`, whatever is pipelined behind is an error, and not more of this body.
        head = b"POST / HTTP/1.1\r\nconnection: close\r\n"
        self.data_received(b"".join([head, *framing, b"\r\n", rest]))

    def on_message_begin(self) -> None:
        self.receiving, self.since, self._head_bytes = True, monotonic(), 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        self.unanswered += 1
        if self.group.stopping:
            super().shutdown()

    def on_message_complete(self) -> None:
        self.receiving = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._wire.flush()
        self.unanswered -= 1
        if not self.receiving:
            self.since = monotonic()
        if self.unanswered:
            super().on_response_complete()
        elif not self._wire.is_closing():
            # uvicorn would also set a timer for idleness, which the sweep makes needless.
            self.flow.resume_reading()

    def shutdown(self) -> None:
        self.group.stopping = True
        if self.unanswered:
            super().shutdown()
        elif not self.receiving:
            self.since = monotonic()

    def check(self, now: float) -> None:
        group, waited = self.group, now - self.since
        unsent = self._wire.get_write_buffer_size()
        self._unsent_since = (self._unsent_since or now) if unsent else 0.0
        if unsent and now - self._unsent_since > group.client_seconds:
            self.drop("slow")
        elif self.receiving and waited > group.client_seconds:
            detail = f"A request must arrive within {group.client_seconds:g} s."
            self.drop("slow", Failure(408, detail))
        elif not (self.receiving or self.unanswered or unsent) and waited > (
            _LAST_CALL_SECONDS if group.stopping else group.idle_seconds
        ):
            self._wire.close()

    def drop(self, reason: str, failure: Failure | None = None) -> None:
        """Close at once, with the `failure` as a reply unless it could be taken for another's."""
        self.group.open.discard(self)
        self.group.on_drop(reason)
        in_body = self.receiving and self._head_bytes is None
        if failure is not None and self.unanswered == in_body and not self._wire.is_closing():
            self._wire.write(_raw_reply(failure))
        self._wire.abort()


class _OneWrite:
    """A transport that sends a reply's head with its body: one system call and one packet."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(b"HTTP/1.1 200"):
            self._head = data
            return
        data, self._head = self._head + data, b""
        if not self.is_closing():
            self._transport.write(data)

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


def _raw_reply(failure: Failure) -> bytes:
    content = failure.content()
    headers = {"content-type": MEDIA_TYPE, "content-length": len(content), "connection": "close"}
    lines = [f"HTTP/1.1 {failure.status} {HTTPStatus(failure.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in {**headers, **(failure.headers or {})}.items()]
    return "\r\n".join([*lines, "", ""]).encode() + content


def _within_file_limit(most: int) -> int:
    """A process that runs out of descriptors can neither accept nor load a release."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = most + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return most
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - _OTHER_FILES, allowed // 2) if allowed < wanted else most
