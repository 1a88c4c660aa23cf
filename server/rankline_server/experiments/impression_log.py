"""The impression log: its lines, and a thread that appends them for one worker."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from rankline_contract.base.files import private_opener
from rankline_contract.errors import ConfigError
from rankline_contract.manifest.live import Ranges, Variant
from rankline_contract.recommender.history import Erased, digest_hash, user_digest
from rankline_releases.erasure.impressions import SUFFIX, without_erased

from ..common.worker_protocol import Routing
from ..store.base import NewEvent, fingerprint
from ..telemetry.logs import log_event
from .assignment import Visitor, text_of

FORMAT_VERSION = 1
LIST, EVENT = "list", "event"
BY_HASH, NAMED, NO_ID, NOT_LOADED = "hash", "named", "no_id", "not_loaded"

_MOST_BYTES_WAITING = 32 << 20
_PAUSE_SECONDS, _STOP_SECONDS = 0.2, 5.0
_DAY = 86_400
_AS_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z


class TrafficSplit(NamedTuple):
    """One way of dividing the traffic. Lists compare fairly only within one."""

    name: str | None
    """None while `live` has all of it."""
    salt: str | None
    shares: dict[str, float]

    @classmethod
    def of(cls, salt: str, slots: Mapping[str, Ranges]) -> TrafficSplit:
        owned = {name: sorted(ranges) for name, ranges in sorted(slots.items()) if ranges}
        if not owned:
            return cls(None, None, {})
        shares = {name: Variant(slots=slots[name]).share for name in owned}
        return cls(hashlib.sha256(orjson.dumps([salt, owned])).hexdigest()[:8], salt, shares)


def list_line(
    seconds: float,
    request_id: str,
    route: str,
    release: str,
    visitor: Visitor,
    variant: str,
    wanted: str,
    split: TrafficSplit,
    content: Mapping[str, Any],
) -> bytes:
    user, session = text_of(visitor.user_id), text_of(visitor.session_id)
    chosen = NAMED if visitor.variant is not None else BY_HASH if user or session else NO_ID
    record = {
        "format_version": FORMAT_VERSION,
        "kind": LIST,
        "time": datetime.fromtimestamp(seconds, timezone.utc),
        "request_id": request_id,
        "route": route,
        "variant": variant,
        "release": release,
        "chosen": chosen,
        "split": split.name,
        "salt": split.salt,
        "shares": split.shares,
        "user": digest_hash(user_digest(user)) if user else None,
        "session": fingerprint(session).hex() if session else None,
        **content,
    }
    if wanted != variant:
        record |= {"chosen": NOT_LOADED if chosen == BY_HASH else chosen, "wanted": wanted}
    return orjson.dumps(record, option=_AS_LINE)


def event_line(event: NewEvent) -> bytes:
    record = {
        "format_version": FORMAT_VERSION,
        "kind": EVENT,
        "time": datetime.fromtimestamp(max(event.time, 0), timezone.utc),
        "request_id": event.request_id,
        "item_id": event.item_id,
        "type": event.type,
    }
    if event.value is not None:
        record |= {"value": event.value, "event_id": digest_hash(event.id)}
    return orjson.dumps(record, option=_AS_LINE)


def prepare_impression_log(given: str) -> Path:
    """Check that the log can be written. A folder, or a path that ends in /, gets a file a day."""
    path = Path(given).expanduser().absolute()
    try:
        if not given:
            raise OSError("the path is empty")
        if given.endswith(os.sep):
            path.mkdir(parents=True, exist_ok=True)
        file = path / _file_name(int(time.time() // _DAY)) if path.is_dir() else path
        if file.exists() and not file.is_file():
            raise OSError("it is not an ordinary file")
        with open(file, "a+b", opener=private_opener) as opened:
            opened.seek(0)
            if not b'{"format_version":'.startswith(opened.read(18)):
                raise OSError("it holds something else")
    except OSError as error:
        raise ConfigError(
            f"Cannot use {path} as the impression log: {error.strerror or error}. Give "
            "--shown-log a new file in a folder that can be written, or FOLDER/ for a file a day."
        ) from error
    return path


class ImpressionLog:
    """Lines wait in memory, up to a limit, so that no disk holds up or fails a request."""

    def __init__(self, path: Path, erased: Erased, on_drop: Callable[[], None]) -> None:
        """`erased` is asked as each line is written, since it may have grown meanwhile."""
        self.path, self._daily, self._erased, self._on_drop = path, path.is_dir(), erased, on_drop
        self._waiting: deque[tuple[int, bytes]] = deque()
        # Each of these has one thread that changes it.
        self._bytes_added = self._bytes_taken = 0
        self._failing = False
        self._routing: Routing | None = None
        self._split = TrafficSplit.of("", {})
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._write_all, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(_STOP_SECONDS)
        if self._thread.is_alive():
            detail = "The disk did not take the last lines before the worker stopped."
            log_event(logging.ERROR, "shown_log_failed", detail=detail)

    def split_of(self, routing: Routing | None) -> TrafficSplit:
        if routing is not self._routing:
            used = routing or Routing()
            self._routing, self._split = routing, TrafficSplit.of(used.salt, used.slots)
        return self._split

    def add(self, seconds: float, line: bytes) -> None:
        if self._bytes_added - self._bytes_taken + len(line) > _MOST_BYTES_WAITING:
            self._on_drop()
        else:
            self._bytes_added += len(line)
            self._waiting.append((int(seconds // _DAY), line))

    def add_events(self, events: Sequence[NewEvent]) -> None:
        """The store forgets a session's events when it expires, long before a test has ended."""
        for event in events:
            if event.request_id and not event.user_id:
                self.add(event.received / 1e6, event_line(event))

    def _write_all(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(_PAUSE_SECONDS)
            taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
            for day, entries in groupby(taken, itemgetter(0)):
                lines = list(map(itemgetter(1), entries))
                self._append(self.path / _file_name(day) if self._daily else self.path, lines)
                self._bytes_taken += sum(map(len, lines))

    def _append(self, path: Path, lines: list[bytes]) -> None:
        """The file is opened each time, so it or its daily folder can be moved at any moment."""
        chunk = b"".join(lines)
        try:
            if self._daily:
                self.path.mkdir(exist_ok=True)
            with open(path, "a+b", buffering=0, opener=private_opener) as file:
                # A file system without locks still appends each write whole.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                chunk = b"".join(without_erased(line, self._erased) for line in lines)
                size = os.fstat(file.fileno()).st_size
                # A crash or a full disk may have cut the last line, which must not spoil the next.
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    file.write(b"\n")
                while chunk:
                    chunk = chunk[file.write(chunk) :]
            self._failing = False
        except OSError as error:
            for _ in range(chunk.count(b"\n")):
                self._on_drop()
            if not self._failing:
                log_event(logging.ERROR, "shown_log_failed", detail=str(error))
            self._failing = True


def _file_name(day: int) -> str:
    return f"{datetime.fromtimestamp(day * _DAY, timezone.utc):%Y-%m-%d}{SUFFIX}"
