"""Unary gRPC calls on one HTTP/2 connection (RFC 9113), run directly on the event loop.

gRPC libraries take several times the CPU for each call: see `benchmarks/grpc_clients.py`.
Here a call is one write, and its answer one read.
"""

from __future__ import annotations

import asyncio
import struct
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from typing import cast
from urllib.parse import unquote

import hpack

_DATA, _HEADERS, _RST_STREAM, _SETTINGS = 0, 1, 3, 4
_PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 6, 7, 8, 9
_END_STREAM = _ACK = 0x1
_END_HEADERS, _PADDED, _PRIORITY = 0x4, 0x8, 0x20
_TABLE_SIZE, _ENABLE_PUSH, _MAX_STREAMS, _INITIAL_WINDOW, _MAX_FRAME = 1, 2, 3, 4, 5
_REFUSED_STREAM, _CANCEL = 7, 8

_LARGEST = 2**31 - 1
"""The limit of both stream ids and flow-control windows."""
_DEFAULT_WINDOW = 65_535
_DEFAULT_FRAME = 16_384
_OUR_FRAME = 1 << 20
_TOP_UP_AFTER = 1 << 24
_MOST_ABANDONED = 256
_PING_SECONDS = 5.0
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# With no header table, equal header blocks mean the same, so their decoding can be cached.
_OUR_SETTINGS = {_TABLE_SIZE: 0, _ENABLE_PUSH: 0, _INITIAL_WINDOW: _LARGEST, _MAX_FRAME: _OUR_FRAME}

_FRAME_HEAD = struct.Struct(">IBI")  # length << 8 | type, flags, stream
_MESSAGE_HEAD = struct.Struct(">BI")  # compressed, length
_SETTING = struct.Struct(">HI")
_WORD = struct.Struct(">I")

LOST, NOT_GRPC = "connection closed before the reply", "not a gRPC reply"
TIMED_OUT, NEVER_SENT, UNREACHABLE = "timeout", "never sent", "cannot connect"
_NO_STATUS = NOT_GRPC, "the answer has no gRPC status"


class CallError(Exception):
    """`reason` is one of the above, or a status such as "gRPC INTERNAL" or "HTTP 429".

    `detail` is the server's own message, where it gave one.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason, self.detail = reason, detail


class NotProcessedError(Exception):
    """The server never began the call, so it is safe to repeat."""


def request_headers(scheme: str, authority: str, method: str, extra: Mapping[str, str]) -> bytes:
    """The header block for all calls of one gRPC method."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    fields = {
        ":method": "POST",
        ":scheme": scheme,
        ":path": method,
        ":authority": authority,
        "te": "trailers",
        "content-type": "application/grpc",
        **extra,
    }
    literals = [hpack.NeverIndexedHeaderTuple(*field) for field in fields.items()]
    return encoder.encode(literals, huffman=False)


class _Stream:
    __slots__ = ("answer", "headers", "received", "stream", "unsent", "window")

    def __init__(self, headers: bytes, body: bytes, answer: asyncio.Future[bytes]) -> None:
        self.headers = headers
        self.unsent: bytes | memoryview = body
        self.answer = answer
        self.received: list[bytes] = []
        self.stream = self.window = 0


class Http2Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.greeted: asyncio.Future[str | None] = self._loop.create_future()
        """Done at the server's first settings, or with the reason why none came."""
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.accepting = False
        """Whether new calls may start. Running ones can outlast this."""
        self._active: dict[int, _Stream] = {}
        self._waiting: deque[_Stream] = deque()  # for a stream
        self._sending: deque[_Stream] = deque()  # for room in a window
        self._abandoned: set[_Stream] = set()  # active, with nobody waiting for the answer
        self._next_stream = 1
        self._max_streams = _LARGEST
        self._max_frame = _DEFAULT_FRAME
        self._window = self._stream_window = _DEFAULT_WINDOW
        self._uncredited = 0
        self._unread = b""
        self._header_block = b""
        self._block_ends_stream = False
        self._pinged: float | None = None  # when, if no call has ended since
        self._ping_timer: asyncio.TimerHandle | None = None

    @property
    def running(self) -> int:
        return len(self._active)

    @property
    def awaited(self) -> bool:
        """Whether anyone still waits for an answer here."""
        return self.running > len(self._abandoned)

    async def call(self, headers: bytes, message: bytes, deadline: float | None) -> bytes:
        """Send a message and return the answer. `deadline` is on the event loop's clock.

        A call that times out or is cancelled runs on in the server, and its answer is dropped:
        Triton 2.51 can crash when a cancellation meets the end of a call.
        """
        if not self.accepting:
            raise NotProcessedError("the connection is closing")
        if len(self._abandoned) >= _MOST_ABANDONED:
            raise CallError(
                NEVER_SENT, f"it is overloaded, with {len(self._abandoned)} calls overdue"
            )
        body = _MESSAGE_HEAD.pack(0, len(message)) + message
        call = _Stream(headers, body, self._loop.create_future())
        self._start(call)
        timer = None if deadline is None else self._loop.call_at(deadline, _expire, call)
        try:
            return await call.answer
        except asyncio.TimeoutError:
            self._doubt()
            raise
        finally:
            if timer is not None:
                timer.cancel()
            if call.stream in self._active:
                self._abandoned.add(call)

    def wind_down(self) -> None:
        """Take no more calls, and close once the running ones end."""
        self.accepting = False
        while self._waiting:
            _fail(self._waiting.popleft(), NotProcessedError("the connection is closing"))
        if not self._active:
            self._transport.abort()

    def abort(self, detail: str, reason: str = LOST) -> None:
        """Fail every call and drop the connection."""
        if not self.greeted.done():
            self.greeted.set_result(detail)
        for call in (*self._active.values(), *self._waiting):
            _fail(call, CallError(reason, detail))
        self._active.clear()
        self._sending.clear()
        self.wind_down()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        settings = b"".join(_SETTING.pack(*setting) for setting in _OUR_SETTINGS.items())
        self._write(
            _PREFACE
            + _frame(_SETTINGS, 0, 0, settings)
            + _frame(_WINDOW_UPDATE, 0, 0, _WORD.pack(_LARGEST - _DEFAULT_WINDOW))
        )

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort("the connection was lost" if self.greeted.done() else "it does not speak gRPC")
        self.closed.set_result(None)
        if self._ping_timer is not None:
            self._ping_timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._unread:
            data = self._unread + data
        start, size = 0, len(data)
        try:
            while size - start >= _FRAME_HEAD.size:
                length_and_type, flags, stream = _FRAME_HEAD.unpack_from(data, start)
                length = length_and_type >> 8
                if length > _OUR_FRAME:
                    raise ValueError("an oversized frame")
                end = start + _FRAME_HEAD.size + length
                if end > size:
                    break
                payload = data[end - length : end]
                self._receive(length_and_type & 0xFF, flags, stream & _LARGEST, payload)
                start = end
        except (ValueError, IndexError, struct.error, hpack.HPACKError):
            self.abort("it does not speak gRPC", NOT_GRPC)
        self._unread = data[start:]

    def _doubt(self) -> None:
        """A call is overdue. TCP goes on acknowledging for a frozen server, but a PING does not.

        gRPC hangs up on a client that keeps pinging, so there is one PING between two answers.
        """
        if self._pinged is None:
            self._pinged = self._loop.time()
            if self._ping_timer is None and not self.closed.done():
                self._write(_frame(_PING, 0, 0, bytes(8)))
                self._ping_timer = self._loop.call_later(_PING_SECONDS, self._give_up)
        elif self._loop.time() - self._pinged > _PING_SECONDS:
            self.wind_down()

    def _give_up(self) -> None:
        """The socket stays open, since closing it would cancel the calls if the server woke up."""
        self.wind_down()
        for call in self._active.values():
            _fail(call, CallError(TIMED_OUT, f"no answer to a PING within {_PING_SECONDS:g} s"))

    def _receive(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._credit(len(payload))
            if call := self._active.get(stream):
                call.received.append(_unpadded(payload) if flags & _PADDED else payload)
                if flags & _END_STREAM:
                    self._finish(call, _NO_STATUS)
        elif kind in (_HEADERS, _CONTINUATION):
            self._receive_headers(kind, flags, stream, payload)
        elif kind == _WINDOW_UPDATE:
            increment = _WORD.unpack(payload)[0] & _LARGEST
            if not stream:
                self._window += increment
            elif call := self._active.get(stream):
                call.window += increment
            if self._sending:
                self._send()
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, payload))
        elif kind == _PING and self._ping_timer is not None:
            self._ping_timer.cancel()
            self._ping_timer = None
        elif kind == _SETTINGS and not flags & _ACK:
            self._apply(dict(_SETTING.iter_unpack(payload)))
        elif kind == _RST_STREAM and (call := self._active.get(stream)):
            (code,) = _WORD.unpack(payload)
            reset = CallError("stream reset", f"the server reset the call (HTTP/2 error {code})")
            _fail(call, NotProcessedError(reset) if code == _REFUSED_STREAM else reset)
            self._release(call)
        elif kind == _GOAWAY:
            self._retire(_WORD.unpack_from(payload)[0] & _LARGEST)

    def _receive_headers(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _HEADERS:
            if flags & _PADDED:
                payload = _unpadded(payload)
            self._header_block = payload[5:] if flags & _PRIORITY else payload
            self._block_ends_stream = bool(flags & _END_STREAM)
        else:
            self._header_block += payload
        if flags & _END_HEADERS and (call := self._active.get(stream)):
            problem = _problem(self._header_block, self._block_ends_stream)
            if self._block_ends_stream:
                self._finish(call, problem)
            elif problem:
                _fail(call, CallError(*problem))

    def _finish(self, call: _Stream, problem: tuple[str, str] | None) -> None:
        self._pinged = None
        body = b"".join(call.received)
        head, message = body[: _MESSAGE_HEAD.size], body[_MESSAGE_HEAD.size :]
        if problem or head != _MESSAGE_HEAD.pack(0, len(message)):
            problem = problem or (NOT_GRPC, "the answer is not one uncompressed message")
            _fail(call, CallError(*problem))
        elif not call.answer.done():
            call.answer.set_result(message)
        if call.unsent:
            self._write(_frame(_RST_STREAM, 0, call.stream, _WORD.pack(_CANCEL)))
        self._release(call)

    def _release(self, call: _Stream) -> None:
        del self._active[call.stream]
        self._abandoned.discard(call)
        call.unsent = b""
        if self._waiting:
            self._send()
        if not (self.accepting or self._active):
            self._transport.abort()

    def _start(self, call: _Stream) -> None:
        size = len(call.unsent)
        if (
            self._waiting
            or len(self._active) >= self._max_streams
            or size > min(self._window, self._stream_window, self._max_frame)
        ):
            self._waiting.append(call)
            self._send()
            return
        # The usual case: nothing holds the call back.
        self._write(self._open(call) + _frame(_DATA, _END_STREAM, call.stream, call.unsent))
        self._window -= size
        call.unsent = b""

    def _open(self, call: _Stream) -> bytes:
        """Give a call its stream, and return the frame that announces it."""
        call.stream, call.window = self._next_stream, self._stream_window
        self._active[call.stream] = call
        self._next_stream += 2
        if self._next_stream > _LARGEST:
            self.wind_down()
        return _frame(_HEADERS, _END_HEADERS, call.stream, call.headers)

    def _send(self) -> None:
        """Open streams and send data, as far as the server's limits allow."""
        frames = []
        while self._waiting and len(self._active) < self._max_streams:
            call = self._waiting.popleft()
            if not call.answer.done():
                frames.append(self._open(call))
                self._sending.append(call)
        for _ in range(len(self._sending)):
            call = self._sending.popleft()
            while (size := min(len(call.unsent), call.window, self._window, self._max_frame)) > 0:
                unsent = memoryview(call.unsent)
                call.unsent = unsent[size:]
                flags = 0 if call.unsent else _END_STREAM
                frames.append(_frame(_DATA, flags, call.stream, unsent[:size]))
                call.window -= size
                self._window -= size
            if call.unsent:
                self._sending.append(call)
        if frames:
            self._write(b"".join(frames))

    def _write(self, frames: bytes) -> None:
        # uvloop raises on a broken transport, in the moment before it calls `connection_lost`.
        if not self._transport.is_closing():
            self._transport.write(frames)

    def _credit(self, received: int) -> None:
        self._uncredited += received
        if self._uncredited >= _TOP_UP_AFTER:
            self._write(_frame(_WINDOW_UPDATE, 0, 0, _WORD.pack(self._uncredited)))
            self._uncredited = 0

    def _apply(self, settings: dict[int, int]) -> None:
        self._max_streams = settings.get(_MAX_STREAMS, self._max_streams)
        self._max_frame = settings.get(_MAX_FRAME, self._max_frame)
        window = settings.get(_INITIAL_WINDOW, self._stream_window)
        for call in self._active.values():
            call.window += window - self._stream_window
        self._stream_window = window
        self._write(_frame(_SETTINGS, _ACK, 0, b""))
        if not self.greeted.done():
            self.accepting = True
            self.greeted.set_result(None)
        self._send()

    def _retire(self, last_stream: int) -> None:
        """The server will finish the calls up to `last_stream`, and no others."""
        self.wind_down()
        for call in [call for call in self._active.values() if call.stream > last_stream]:
            _fail(call, NotProcessedError("the server is closing the connection"))
            self._release(call)


def _frame(kind: int, flags: int, stream: int, payload: bytes | memoryview) -> bytes:
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def _unpadded(payload: bytes) -> bytes:
    return payload[1 : len(payload) - payload[0]]


def _fail(call: _Stream, error: Exception) -> None:
    if not call.answer.done():
        call.answer.set_exception(error)


def _expire(call: _Stream) -> None:
    _fail(call, asyncio.TimeoutError())


@lru_cache(maxsize=32)
def _problem(header_block: bytes, is_last: bool) -> tuple[str, str] | None:
    """The reason and the detail of what an answer's headers or trailers say went wrong."""
    pairs = hpack.Decoder().decode(header_block, raw=True)
    fields = {bytes(name): bytes(value).decode(errors="replace") for name, value in pairs}
    status = fields.get(b"grpc-status")
    if status not in (None, "0"):
        from grpc import StatusCode

        names = {str(code.value[0]): code.name for code in StatusCode}
        return f"gRPC {names.get(status, 'UNKNOWN')}", unquote(fields.get(b"grpc-message", ""))
    if (http_status := fields.get(b":status", "200")) != "200":
        return f"HTTP {http_status}", ""
    return _NO_STATUS if is_last and status is None else None
