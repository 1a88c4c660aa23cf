"""JSON lines on standard error. They pass through a queue, so a full pipe never stops a request."""

from __future__ import annotations

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import orjson

_STANDARD_ERROR = 2
_MOST_WAITING = 20_000
_PROBLEMS_A_SECOND = 20
_AS_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z

_events = logging.getLogger("rankline.gateway")
_events.setLevel(logging.INFO)


def log_event(level: int, event: str, **fields: Any) -> None:
    _events.log(level, event, extra={"fields": {"event": event} | fields})


def trace_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


class JsonLog(QueueHandler):
    """Also takes the warnings of uvicorn and asyncio, whose own handlers would block."""

    queue: SimpleQueue[Any]

    def __init__(self, on_drop: Callable[[], None]) -> None:
        super().__init__(SimpleQueue())
        self._on_drop = on_drop
        self._second = self._problems = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        loggers = [logging.getLogger(name) for name in ("rankline", "uvicorn.error", "asyncio")]
        # A real handler's lock would hold up the exit for as long as the pipe is full.
        writer: Any = SimpleNamespace(handle=self._write)
        listener = QueueListener(self.queue, writer)
        listener.start()
        for logger in loggers:
            logger.addHandler(self)
            logger.propagate = False
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeHandler(self)
                logger.propagate = True
            (stopping := threading.Thread(target=listener.stop, daemon=True)).start()
            stopping.join(1.0)

    def has_room(self) -> bool:
        """For one more problem. An overload must not become a flood of lines too."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._problems = second, 0
        self._problems += 1
        if self._problems > _PROBLEMS_A_SECOND:
            self._on_drop()
        return self._problems <= _PROBLEMS_A_SECOND

    def emit(self, record: logging.LogRecord) -> None:
        if self.queue.qsize() >= _MOST_WAITING:
            self._on_drop()
        elif hasattr(record, "fields") or self.has_room():
            super().emit(record)

    def prepare(self, record: logging.LogRecord) -> bytes:
        fields = vars(record).get("fields") or {"event": "server", "detail": record.getMessage()}
        if record.exc_info and record.exc_info[1]:
            fields["trace"] = trace_of(record.exc_info[1])
        # These may hold a lone surrogate, from the name of a file for instance.
        for name in fields.keys() & {"detail", "trace"}:
            fields[name] = fields[name].strip().encode(errors="backslashreplace").decode()
        moment = datetime.fromtimestamp(record.created, timezone.utc)
        line = {"time": moment, "level": record.levelname.lower(), **fields}
        return orjson.dumps(line | {"worker": record.process}, option=_AS_LINE)

    def _write(self, line: bytes) -> None:
        try:
            while line:
                line = line[os.write(_STANDARD_ERROR, line) :]
        except OSError:
            self._on_drop()
