"""JSON lines on standard error. A thread writes them, so a full pipe never stops a request."""

from __future__ import annotations

import logging
import os
import threading
import time
import traceback
from collections import deque
from datetime import datetime, timezone
from typing import Any

import orjson

_STANDARD_ERROR = 2
_MOST_WAITING = 20_000
_PROBLEMS_A_SECOND = 20
_PAUSE_SECONDS = 0.2
# A write of this size to a pipe is never mixed with another worker's.
_ATOMIC_BYTES = 4_096
# These may hold a lone surrogate, from the name of a file for instance.
_FREE_TEXT = ("detail", "trace")


class Log(logging.Handler):
    """Also takes the records of uvicorn and asyncio, whose own handlers would block."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.dropped = 0
        self._waiting: deque[tuple[float, str, str, dict[str, Any]]] = deque()
        self._second, self._problems = 0, 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._write_all, name="log", daemon=True)
        self._loggers = [logging.getLogger(name) for name in ("uvicorn.error", "asyncio")]

    def start(self) -> None:
        self._thread.start()
        for logger in self._loggers:
            logger.addHandler(self)
            logger.propagate = False

    def stop(self) -> None:
        for logger in self._loggers:
            logger.removeHandler(self)
            logger.propagate = True
        self._stop.set()
        self._thread.join(1.0)

    def write(self, level: str, event: str, fields: dict[str, Any]) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append((time.time(), level, event, fields))
        else:
            self.dropped += 1

    def has_room(self) -> bool:
        """For one more problem. An overload must not become a flood of lines too."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._problems = second, 0
        self._problems += 1
        self.dropped += self._problems > _PROBLEMS_A_SECOND
        return self._problems <= _PROBLEMS_A_SECOND

    def emit(self, record: logging.LogRecord) -> None:
        if self.has_room():
            fields = {"detail": record.getMessage().strip()}
            if record.exc_info and record.exc_info[1]:
                fields["trace"] = trace_of(record.exc_info[1])
            self.write(record.levelname.lower(), "server", fields)

    def _write_all(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(_PAUSE_SECONDS)
            chunk, worker = b"", os.getpid()
            while self._waiting:
                seconds, level, event, fields = self._waiting.popleft()
                moment = datetime.fromtimestamp(seconds, timezone.utc)
                line = _line({"time": moment, "level": level, "event": event} | fields, worker)
                if len(chunk) + len(line) > _ATOMIC_BYTES:
                    self._send(chunk)
                    chunk = b""
                chunk += line
            self._send(chunk)

    def _send(self, chunk: bytes) -> None:
        try:
            while chunk:
                chunk = chunk[os.write(_STANDARD_ERROR, chunk) :]
        except OSError:
            self.dropped += chunk.count(b"\n")


def trace_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _line(record: dict[str, Any], worker: int) -> bytes:
    record["worker"] = worker
    option = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
    try:
        return orjson.dumps(record, option=option)
    except orjson.JSONEncodeError:
        spelled = {name: ascii(value) for name, value in record.items() if name in _FREE_TEXT}
        return orjson.dumps(record | spelled, option=option)
