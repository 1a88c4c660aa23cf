"""Removes erased users from the impression log, while workers may be appending to it.

A list keeps its line, which loses the ids and the items, so that a report still counts it as
erased. The line also keeps its length, so that it can be overwritten where it lies.
"""

from __future__ import annotations

import fcntl
import glob
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import orjson

from rankline_contract.base.files import tighten
from rankline_contract.base.times import iso_seconds
from rankline_contract.recommender.history import Erased, digest_of, session_digest

from ..copies.registry import COMPRESSED
from .rewriting import keep_age, opened, rewriting

SUFFIX = ".jsonl"
ERASED = "erased"
_OF_THE_USER = ("context", "attributes", "history")

# These are found in a line that was cut short, too. A quote within a text has a backslash.
_USER = re.compile(rb'"user": ?"([0-9a-f]{16})')
_SESSION = re.compile(rb'"session": ?"([0-9a-f]{32})')
_REQUEST = re.compile(rb'"request_id": ?"([^"]+)')
_TIME = re.compile(rb'"time": ?"([^"]+)"')
_START = re.compile(rb'\s*\{\s*"format_version"')


def log_files(path: Path) -> list[Path]:
    """A folder's daily files, or a file and those that it was rotated to."""
    name = glob.escape(path.name)
    patterns = [f"*{SUFFIX}*"] if path.is_dir() else [name, f"{name}[.-]*"]
    home = path if path.is_dir() else path.parent
    return sorted(file for each in patterns for file in home.glob(each) if file.is_file())


def is_log(file: Path) -> bool:
    with opened(file) as lines:
        return bool(_START.match(next((line for line in lines if line.strip()), b"")))


def erase_from_log(path: Path, erased: Erased) -> None:
    """Events go first and users last, so that an interrupted pass leaves what ties them."""
    home = path if path.is_dir() else path.parent
    name = f"*{SUFFIX}" if path.is_dir() else glob.escape(path.name)
    for scratch in home.glob(f".{'[0-9a-f]' * 8}.{name}*"):
        scratch.unlink()
    files = list(filter(is_log, log_files(path)))
    tighten(*files)
    sessions: dict[bytes, float] = {}
    found = False
    for line in _all_lines(files):
        if (until := _erased_until(line, erased, {})) is not None:
            found = True
            if session := _SESSION.search(line):
                sessions[session[1]] = until
    if not found:
        return

    def is_erased(line: bytes) -> bool:
        return _erased_until(line, erased, sessions) is not None

    requests = {_request_of(line) for line in _all_lines(files) if is_erased(line)} - {None}
    steps: list[Callable[[bytes], bool]] = [
        lambda line: _request_of(line) in requests and b'"chosen"' not in line,
        lambda line: not _USER.search(line) and is_erased(line),
        is_erased,
    ]
    for step in steps:
        for file in files:
            _overwrite(file, step)


def without_erased(line: bytes, erased: Erased) -> bytes:
    """For a line that is about to be written."""
    return _emptied(line) if erased and _erased_until(line, erased, {}) is not None else line


def _erased_until(line: bytes, erased: Erased, sessions: dict[bytes, float]) -> float | None:
    until: float | None = None
    if user := _USER.search(line):
        until = erased.get(digest_of(user[1].decode()))
    elif session := _SESSION.search(line):
        until = erased.get(session_digest(session[1].decode()), sessions.get(session[1]))
    return until if until is not None and _time_of(line) <= until else None


def _time_of(line: bytes) -> float:
    with suppress(ValueError):
        if found := _TIME.search(line):
            return iso_seconds(found[1].decode())
    return -math.inf


def _request_of(line: bytes) -> bytes | None:
    return found[1] if (found := _REQUEST.search(line)) else None


def _emptied(line: bytes) -> bytes:
    """An event, or a line that is damaged, becomes blank."""
    content, rest = line.rstrip(b"\r\n"), b""
    with suppress(orjson.JSONDecodeError):
        if "chosen" in (record := orjson.loads(content)):
            record = {key: value for key, value in record.items() if key not in _OF_THE_USER}
            record |= {"user": None, "session": None, "chosen": ERASED}
            rest = orjson.dumps(record | ({"items": []} if "items" in record else {}))
    return rest.ljust(len(content)) + line[len(content) :]


def _all_lines(files: Sequence[Path]) -> Iterator[bytes]:
    for path in files:
        with opened(path) as file:
            yield from file if path.suffix in COMPRESSED else _whole_lines(file)


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Workers append under a lock, so all that lies before the end is whole."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)
    left = os.fstat(file.fileno()).st_size
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)
    while line := file.readline(left):
        left -= len(line)
        yield line


def _overwrite(path: Path, is_erased: Callable[[bytes], bool]) -> None:
    if path.suffix in COMPRESSED:
        if any(map(is_erased, _all_lines([path]))):
            with rewriting(path) as scratch, opened(scratch, "wb") as file:
                file.writelines(_emptied(x) if is_erased(x) else x for x in _all_lines([path]))
        return
    # One descriptor serves both, as the name may pass to another file at any moment.
    with path.open("r+b") as file:
        place, before = 0, os.fstat(file.fileno())
        for line in _whole_lines(file):
            if is_erased(line):
                os.pwrite(file.fileno(), _emptied(line), place)
            place += len(line)
        os.fsync(file.fileno())
        keep_age(file.fileno(), before)
