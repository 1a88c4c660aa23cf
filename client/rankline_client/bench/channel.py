"""Unary gRPC calls, framed as HTTP/2 (RFC 9113) on the generator's own event loop.

grpcio passes each call between threads. That costs several times the CPU that this does, and a
generator on the server's machine takes that CPU from the server.
"""

from __future__ import annotations

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import cast
from urllib.parse import unquote, urlsplit

import hpack

from .link import CLOSED, PAUSE_AFTER_REFUSAL, TIMED_OUT, TIMEOUT_CHECKS_APART, Done, Failure

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_CONTINUATION = 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_ENABLE_PUSH, _MAX_STREAMS, _STREAM_WINDOW = 2, 3, 4
_REFUSED_STREAM, _CANCEL = 7, 8
_LARGEST, _FIRST_WINDOW, _FRAME_SIZE = 2**31 - 1, 65_535, 16_384
_REFILL_AFTER = 1 << 20
_MOST_OVERDUE = 256
_RETRY_PAUSE = 0.001
_LEAST_DRAIN_SECONDS = 5.0
# The length's three bytes and the type's one are read as a single word.
_FRAME_HEAD, _SETTING = struct.Struct(">IBI"), struct.Struct(">HI")
_MESSAGE_HEAD = struct.Struct(">BI")
_NOT_GRPC = Failure("not a gRPC reply")


def frame_message(message: bytes) -> bytes:
    return _MESSAGE_HEAD.pack(0, len(message)) + message


class Channel:
    """Sends all calls over one connection, and opens another if that one ends.

    A call that the server never began is sent again. One that times out runs on in the server:
    Triton 2.51 can crash when a cancellation meets the end of a call.
    """

    def __init__(self, address: str, headers: Mapping[str, str], timeout: float) -> None:
        self._address, self._headers, self._timeout = address, headers, timeout
        self._loop = asyncio.get_running_loop()
        self._connections: list[_Connection] = []
        self._closed = False
        self._tasks = {self._loop.create_task(self._expire())}

    def head(self, path: str) -> bytes:
        """A method's encoded headers. They use no compression state, so they never change."""
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": self._address}
        fields |= {"content-type": "application/grpc", "te": "trailers", **self._headers}
        return hpack.Encoder().encode([(*pair, True) for pair in fields.items()], huffman=False)

    def call(self, head: bytes, framed_message: bytes, done: Done) -> None:
        self._start(_Call(head, framed_message, done, monotonic()))

    async def ask(self, path: str, message: bytes) -> bytes | Failure:
        replies: asyncio.Queue[bytes | Failure] = asyncio.Queue()
        self.call(self.head(path), frame_message(message), replies.put_nowait)
        return await replies.get()

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for connection in self._connections:
            connection.forget()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._drain()
        finally:
            for connection in self._connections:
                connection.abandon()
        await asyncio.sleep(0)

    async def _drain(self) -> None:
        """Hanging up cancels the running calls, so wait for as long as they keep ending."""
        before, deadline = 0, 0.0
        while running := sum(connection.running for connection in self._connections):
            if running != before:
                before, deadline = running, monotonic() + max(self._timeout, _LEAST_DRAIN_SECONDS)
            elif monotonic() > deadline:
                return
            await asyncio.sleep(TIMEOUT_CHECKS_APART)

    def _start(self, call: _Call) -> None:
        if not (self._connections and self._connections[-1].usable):
            self._connections.append(_Connection(self._retry))
            task = self._loop.create_task(self._open(self._connections[-1]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._connections[-1].add(call)

    def _retry(self, call: _Call) -> None:
        def again() -> None:
            if self._closed:
                return
            if call.asked < monotonic() - self._timeout:
                call.done(TIMED_OUT)
            else:
                self._start(_Call(call.head, call.message, call.done, call.asked))

        self._loop.call_later(_RETRY_PAUSE, again)

    async def _open(self, connection: _Connection) -> None:
        parts = urlsplit(f"//{self._address}")
        opening = self._loop.create_connection(
            lambda: connection, parts.hostname or "", parts.port or 0
        )
        try:
            await asyncio.wait_for(opening, self._timeout)
        except (OSError, asyncio.TimeoutError) as error:
            await asyncio.sleep(PAUSE_AFTER_REFUSAL)
            connection.fail(Failure("cannot connect", str(error) or "timed out"))

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(TIMEOUT_CHECKS_APART)
            for connection in list(self._connections):
                connection.expire(monotonic() - self._timeout)
                if not connection.usable and connection.idle:
                    connection.abandon()
                    self._connections.remove(connection)


@dataclass(slots=True, eq=False)
class _Call:
    head: bytes
    message: bytes
    done: Done
    asked: float
    stream: int = 0
    sent: int = 0
    credit: int = 0
    """What the server has added to this stream's window."""
    reply: list[bytes] = field(default_factory=list)


class _Connection(asyncio.Protocol):
    def __init__(self, retry: Callable[[_Call], None]) -> None:
        self.usable = True
        self._retry = retry
        self._transport: asyncio.Transport | None = None
        self._waiting: deque[_Call] = deque()
        self._streams: dict[int, _Call] = {}
        self._overdue: set[int] = set()  # streams whose callers have been told
        self._unsent: list[_Call] = []
        self._next_stream = 1
        # No call starts until the server's settings have said how many it takes.
        self._max_streams: int | None = None
        self._window = self._stream_window = _FIRST_WINDOW
        self._received = 0
        self._buffer = bytearray()
        self._block, self._block_ends_stream = b"", False
        self._decoder = hpack.Decoder()
        self._known_blocks: dict[bytes, dict[bytes, bytes]] = {}

    @property
    def idle(self) -> bool:
        return not (self._streams or self._waiting)

    @property
    def running(self) -> int:
        return len(self._streams)

    def add(self, call: _Call) -> None:
        self._waiting.append(call)
        self._flush()

    def expire(self, oldest: float) -> None:
        late = [call for call in self._awaited() if call.asked < oldest]
        self._overdue.update(call.stream for call in late if call.stream)
        self._waiting = deque(call for call in self._waiting if call.asked >= oldest)
        for call in late:
            call.done(TIMED_OUT)

    def forget(self) -> None:
        """Start no more calls, and report no more outcomes."""
        self._waiting.clear()
        self._overdue.update(self._streams)

    def fail(self, failure: Failure) -> None:
        calls = self._awaited()
        self.abandon()
        for call in calls:
            call.done(failure)

    def abandon(self) -> None:
        self.usable = False
        self._streams, self._waiting, self._unsent = {}, deque(), []
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        settings = _SETTING.pack(_ENABLE_PUSH, 0) + _SETTING.pack(_STREAM_WINDOW, _LARGEST)
        self._write(_SETTINGS, 0, 0, settings)
        self._write(_WINDOW_UPDATE, 0, 0, _word(_LARGEST - _FIRST_WINDOW))

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(CLOSED)

    def data_received(self, data: bytes) -> None:
        buffer, start = self._buffer, 0
        buffer += data
        try:
            while len(buffer) - start >= _FRAME_HEAD.size:
                word, flags, stream = _FRAME_HEAD.unpack_from(buffer, start)
                length, kind = divmod(word, 256)
                if length > _FRAME_SIZE:
                    self.fail(_NOT_GRPC)
                    return
                end = start + _FRAME_HEAD.size + length
                if end > len(buffer):
                    break
                self._on_frame(kind, flags, stream & _LARGEST, bytes(buffer[end - length : end]))
                start = end
        except (hpack.HPACKError, struct.error):
            self.fail(_NOT_GRPC)
        del buffer[:start]
        self._flush()

    def _awaited(self) -> list[_Call]:
        running = (call for call in self._streams.values() if call.stream not in self._overdue)
        return [*running, *self._waiting]

    def _write(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            head = _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream)
            self._transport.write(head + payload)

    def _flush(self) -> None:
        """Start the calls, and send the bytes, that the server has room for."""
        most = (self._max_streams or 0) if len(self._overdue) < _MOST_OVERDUE else 0
        while self._waiting and len(self._streams) < most:
            call = self._waiting.popleft()
            call.stream = self._next_stream
            self._next_stream += 2
            # Leave room for the calls that wait, before stream numbers run out.
            self.usable &= self._next_stream < _LARGEST // 2
            self._streams[call.stream] = call
            self._unsent.append(call)
            self._write(_HEADERS, _END_HEADERS, call.stream, call.head)
        if self._unsent:
            self._unsent = [call for call in self._unsent if not self._send_message(call)]

    def _send_message(self, call: _Call) -> bool:
        while left := len(call.message) - call.sent:
            room = min(self._window, self._stream_window + call.credit - call.sent)
            if (size := min(left, room, _FRAME_SIZE)) <= 0:
                return False
            piece = call.message[call.sent : call.sent + size]
            self._write(_DATA, _END_STREAM if size == left else 0, call.stream, piece)
            call.sent += size
            self._window -= size
        return True

    def _on_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._on_data(flags, stream, payload)
        elif kind in (_HEADERS, _CONTINUATION):
            if kind == _HEADERS:
                payload = _unpadded(flags, payload)[5 if flags & _PRIORITY else 0 :]
                self._block, self._block_ends_stream = b"", bool(flags & _END_STREAM)
            self._block += payload
            if flags & _END_HEADERS:
                self._on_headers(stream)
        elif kind == _WINDOW_UPDATE:
            more = int.from_bytes(payload, "big") & _LARGEST
            if not stream:
                self._window += more
            elif call := self._streams.get(stream):
                call.credit += more
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(_SETTING.iter_unpack(payload))
            streams = _LARGEST if self._max_streams is None else self._max_streams
            self._max_streams = settings.get(_MAX_STREAMS, streams)
            self._stream_window = settings.get(_STREAM_WINDOW, self._stream_window)
            self._write(_SETTINGS, _ACK, 0, b"")
        elif kind == _PING and not flags & _ACK:
            self._write(_PING, _ACK, 0, payload)
        elif kind == _RESET:
            code = int.from_bytes(payload, "big")
            reset = Failure("stream reset", f"HTTP/2 error {code}")
            self._finish(stream, None if code == _REFUSED_STREAM else reset)
        elif kind == _GOAWAY:
            self.usable = False
            last_served = int.from_bytes(payload[:4], "big") & _LARGEST
            while self._waiting:
                self._retry(self._waiting.popleft())
            for number in [number for number in self._streams if number > last_served]:
                self._finish(number, None)

    def _on_data(self, flags: int, stream: int, payload: bytes) -> None:
        self._received += len(payload)
        if self._received >= _REFILL_AFTER:
            self._write(_WINDOW_UPDATE, 0, 0, _word(self._received))
            self._received = 0
        if flags & _END_STREAM:
            self._finish(stream, _NOT_GRPC)
        elif call := self._streams.get(stream):
            call.reply.append(_unpadded(flags, payload))

    def _on_headers(self, stream: int) -> None:
        block = self._block
        fields = self._known_blocks.get(block)
        if fields is None:
            fields = cast(dict[bytes, bytes], dict(self._decoder.decode(block, raw=True)))
            # A block of table references alone means the same until another changes the table.
            if all(0x80 < byte < 0xFF for byte in block):
                self._known_blocks[block] = fields
            else:
                self._known_blocks.clear()
        refused = fields.get(b":status", b"200") != b"200"
        if (self._block_ends_stream or refused) and (call := self._streams.get(stream)):
            self._finish(stream, _outcome(fields, call), cancel=call.sent < len(call.message))

    def _finish(self, stream: int, outcome: bytes | Failure | None, cancel: bool = False) -> None:
        """With no `outcome`, the server never began the call."""
        if call := self._streams.pop(stream, None):
            if cancel:
                self._write(_RESET, 0, stream, _word(_CANCEL))
            if call.sent < len(call.message):
                self._unsent.remove(call)
            if stream in self._overdue:
                self._overdue.remove(stream)
            elif outcome is None:
                self._retry(call)
            else:
                call.done(outcome)


def _outcome(trailers: Mapping[bytes, bytes], call: _Call) -> bytes | Failure:
    status = trailers.get(b"grpc-status")
    if status == b"0":
        reply = b"".join(call.reply)
        size = max(len(reply) - _MESSAGE_HEAD.size, 0)
        whole = reply.startswith(_MESSAGE_HEAD.pack(0, size))
        return reply[_MESSAGE_HEAD.size :] if whole else _NOT_GRPC
    if status is None and (http_status := trailers.get(b":status", b"200")) != b"200":
        return Failure(f"HTTP {http_status.decode(errors='replace')}")
    from grpc import StatusCode

    names = [code.name for code in StatusCode if b"%d" % code.value[0] == status]
    detail = unquote(trailers.get(b"grpc-message", b""))
    return Failure(f"gRPC {names[0]}", detail) if names else _NOT_GRPC


def _unpadded(flags: int, payload: bytes) -> bytes:
    return payload[1 : len(payload) - payload[0]] if flags & _PADDED and payload else payload


def _word(value: int) -> bytes:
    return value.to_bytes(4, "big")
