"""uvicorn's HTTP protocol, with bounds on what a client can hold: time, memory and connections."""

from __future__ import annotations

import resource
from collections.abc import Callable, Sequence
from http import HTTPStatus
from operator import attrgetter
from time import monotonic
from types import SimpleNamespace
from typing import Any

import httptools
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..common.options import GatewayOptions
from ..engines.shedding import LoadShedder
from .problems import RETRY_SOON, problem_reply

MAX_HEAD_BYTES = 64 << 10
_MOST_PIPELINED = 1_024
_OTHER_FILES = 256
# When the server stops, a request may be on its way over a connection that looks idle.
_LAST_CALL_SECONDS = 0.2
_FRAMING = (b"content-length", b"transfer-encoding")
_MALFORMED = HTTPException(
    400, "This is not valid HTTP/1.1. An id in a path must be percent-encoded."
)
_LONG_URL = HTTPException(414, f"A URL must be shorter than {MAX_HEAD_BYTES:,} bytes.")
_LARGE_HEAD = HTTPException(
    431, f"The URL, headers and trailers must together be under {MAX_HEAD_BYTES:,} bytes."
)


class _HeadTooLarge(Exception):
    """Stops the parser from within a callback."""


class Connections:
    """Those of one worker."""

    def __init__(
        self, options: GatewayOptions, shedder: LoadShedder, on_drop: Callable[[str], None]
    ) -> None:
        self.options, self.on_drop, self._shedder = options, on_drop, shedder
        self._most = _within_file_limit(options.max_connections)
        self.open: set[LimitedProtocol] = set()
        self.stopping = False
        self.protocol = type(LimitedProtocol.__name__, (LimitedProtocol,), {"group": self})
        """For uvicorn's `http` setting."""

    def add(self, connection: LimitedProtocol) -> None:
        """At the limit the longest idle or slow make room, so that they lock nobody out."""
        self._shedder.connections_arriving = True
        if len(self.open) >= self._most:
            full = HTTPException(503, "The gateway has too many connections.", RETRY_SOON)
            spare = [other for other in self.open if other.receiving or not other.unanswered]
            for other in sorted(spare, key=attrgetter("since"))[: self._most // 64 + 1]:
                other.drop("limit", full if other.receiving else None)
            if not spare:
                return connection.drop("limit", full)
        self.open.add(connection)

    def sweep(self) -> None:
        """Called a few times a second, which costs less than a timer for each request."""
        now = monotonic()
        for connection in list(self.open):
            connection.check(now)


class LimitedProtocol(HttpToolsProtocol):
    group: Connections
    receiving = False
    unanswered = 0
    since = 0.0
    """When the request that is being received began, or the connection fell idle."""
    _in_head = _refused = False
    _read_bytes = 0
    """Of the latest read."""
    _most_bytes = 0
    """Of the reads that hold a part of this request."""
    _bodiless_bytes = 0
    """Of the latest reads in a row that brought this request no body, and did not begin it."""
    _unsent_since = 0.0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.since = monotonic()
        self.group.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.group.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._read_bytes = len(data)
        if self.receiving:
            self._most_bytes += len(data)
            self._bodiless_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _HeadTooLarge):
                return self._refuse_head()
            self.transport.write(_raw_reply(_MALFORMED))
            return self.transport.close()
        # The parser keeps a header or a trailer to itself until it ends, which may be never.
        if self.receiving and max(self._bodiless_bytes, len(self.url)) > MAX_HEAD_BYTES:
            self._refuse_head()
        elif self.unanswered > _MOST_PIPELINED:
            self.drop("pipelining")

    def _check_head(self, trailers: Sequence[tuple[bytes, bytes]] = ()) -> None:
        fields = (*self.scope["headers"], *trailers)
        size = len(self.url) + sum(len(name) + len(value) + len(": \r\n") for name, value in fields)
        if size >= MAX_HEAD_BYTES:
            raise _HeadTooLarge

    def _refuse_head(self) -> None:
        """What follows is read and thrown away, since a reset would take the reply with it."""
        if not self._may_reply():
            return self.drop("headers")
        self.group.on_drop("headers")
        self.transport.write(
            _raw_reply(_LONG_URL if len(self.url) >= MAX_HEAD_BYTES else _LARGE_HEAD)
        )
        self.transport.write_eof()
        if self.unanswered:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._refused, self.receiving, self.unanswered, self.since = True, False, 0, monotonic()
        self.flow.resume_reading()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser then skips their body."""
        usual = self.parser

        def on_message_complete() -> None:
            self.parser = usual
            self.on_message_complete()

        body = SimpleNamespace(
            on_header=self.on_header, on_body=self.on_body, on_message_complete=on_message_complete
        )
        framing = [b"%b: %b\r\n" % field for field in self.scope["headers"] if field[0] in _FRAMING]
        self.parser = httptools.HttpRequestParser(body)
        self.receiving = self.cycle.more_body = True
        # With `close`, whatever is pipelined behind is an error, and not more of this body.
        head = b"POST / HTTP/1.1\r\nconnection: close\r\n"
        self.data_received(b"".join([head, *framing, b"\r\n", rest]))

    def on_message_begin(self) -> None:
        self.receiving = self._in_head = True
        self.since, self._most_bytes, self._bodiless_bytes = monotonic(), self._read_bytes, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._most_bytes >= MAX_HEAD_BYTES:
            self._check_head()
        self._in_head, self._bodiless_bytes = False, 0
        super().on_headers_complete()
        # The parser reports trailers as headers, and none may pass for one.
        self.headers = []
        self.unanswered += 1
        if self.group.stopping:
            super().shutdown()

    def on_body(self, body: bytes) -> None:
        self._bodiless_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.headers:
            self._check_head(self.headers)
        self.receiving = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.unanswered -= 1
        if not self.receiving:
            self.since = monotonic()
        if self.unanswered:
            super().on_response_complete()
        elif not self.transport.is_closing():
            # uvicorn would also set a timer for idleness, which the sweep makes needless.
            self.flow.resume_reading()

    def shutdown(self) -> None:
        self.group.stopping = True
        if self.unanswered:
            super().shutdown()
        elif not self.receiving:
            self.since = monotonic()

    def check(self, now: float) -> None:
        options, waited = self.group.options, now - self.since
        unsent = self.transport.get_write_buffer_size()
        self._unsent_since = (self._unsent_since or now) if unsent else 0.0
        if unsent and now - self._unsent_since > options.client_seconds:
            self.drop("slow")
        elif self.receiving and waited > options.client_seconds:
            detail = f"A request must arrive within {options.client_seconds:g} s."
            self.drop("slow", HTTPException(408, detail))
        elif not (self.receiving or self.unanswered or unsent):
            patience = options.client_seconds if self._refused else options.idle_seconds
            if waited > (_LAST_CALL_SECONDS if self.group.stopping else patience):
                self.transport.close()

    def drop(self, reason: str, refusal: HTTPException | None = None) -> None:
        """Close at once, with the `refusal` as a reply unless it could be taken for another's."""
        self.group.open.discard(self)
        self.group.on_drop(reason)
        if refusal is not None and self._may_reply():
            self.transport.write(_raw_reply(refusal))
        self.transport.abort()

    def _may_reply(self) -> bool:
        in_body = self.receiving and not self._in_head
        return self.unanswered == in_body and not self.transport.is_closing()


def _raw_reply(refusal: HTTPException) -> bytes:
    reply, status = problem_reply(refusal), HTTPStatus(refusal.status_code)
    lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
    return b"\r\n".join([*lines, *map(b": ".join, reply.raw_headers), b"", reply.body])


def _within_file_limit(most: int) -> int:
    """A process that runs out of descriptors can neither accept nor load a release."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = most + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return most
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - _OTHER_FILES, allowed // 2) if allowed < wanted else most
