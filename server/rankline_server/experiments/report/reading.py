"""Reads impression logs a line at a time, while gateways may still be appending to them."""

from __future__ import annotations

import gzip
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import orjson

from rankline_contract.base.times import iso_seconds
from rankline_contract.errors import DataError, RequestError, StorageError
from rankline_releases.erasure.impressions import SUFFIX
from rankline_server.common.times import seconds

from ..impression_log import EVENT, FORMAT_VERSION, LIST


class Impression(NamedTuple):
    time: float
    request_id: str
    route: str
    variant: str
    release: str
    chosen: str
    split: str | None
    salt: str | None
    shares: dict[str, float]
    user: str | None
    session: str | None
    items: list[str] | None
    """None for scores."""
    placement: str | None = None
    record: Mapping[str, Any] = MappingProxyType({})
    """The whole line."""


class Echo(NamedTuple):
    """An event that names the request that led to it."""

    request_id: str
    time: int
    item_id: str | None
    type: str | None
    value: float | None = None
    event_id: str | None = None
    """Of an event with a value, which must not be added twice, nor taken for a like one."""


_NAMES = Impression._fields[1:-3]
_OPTIONAL = (str, type(None))
_TYPES: tuple[Any, ...] = (
    *[str] * 5,
    *[_OPTIONAL] * 2,
    dict,
    *[_OPTIONAL] * 2,
    list | None,
    _OPTIONAL,
)


class LogFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        """A folder stands for its `*.jsonl*` files."""
        found = (file for path in paths for file in _files_at(path.expanduser()))
        self.files = list({file.resolve(): file for file in found}.values())
        self.skipped = 0
        """Lines that were cut short or damaged. It is set by `lists`."""
        self.first_time = math.inf
        """Of any list. It is set by `echoes`."""

    def echoes(self) -> Iterator[Echo]:
        for path in self.files:
            for line in _lines(path):
                if isinstance(entry := parse(line, path), Echo):
                    yield entry
                elif entry is not None:
                    self.first_time = min(self.first_time, entry.time)

    def lists(self) -> Iterator[Impression]:
        self.skipped, starts = 0, dict[str, Path]()
        for path in self.files:
            is_log, is_first, damaged = False, True, 0
            for line in _lines(path):
                entry = parse(line, path)
                if entry is None:
                    self.skipped += not line.isspace()
                    damaged += line.endswith("\n") and not line.isspace()
                    continue
                is_log = True
                if isinstance(entry, Impression):
                    if is_first and (twin := starts.setdefault(entry.request_id, path)) != path:
                        raise DataError(f"{path} repeats the lines of {twin}. Leave one out.")
                    is_first = False
                    yield entry
            if damaged and not is_log:
                raise DataError(
                    f"{path} is not an impression log. Give what `rankline serve --shown-log` "
                    "wrote, as it is or gzipped."
                )


def parse(line: str | bytes, path: Path) -> Impression | Echo | None:
    """None for a damaged line."""
    try:
        record = orjson.loads(line)
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise StorageError(
                f"{path} has format version {version}, and this Rankline reads up to "
                f"{FORMAT_VERSION}. Upgrade Rankline."
            )
        return {LIST: _impression, EVENT: _echo}[record["kind"]](record)
    except (AttributeError, KeyError, RequestError, TypeError, ValueError):
        return None


def _impression(record: dict[str, Any]) -> Impression | None:
    fields, items = [record[name] for name in _NAMES], record.get("items")
    fields += items, record.get("placement")
    is_sound = all(map(isinstance, fields, _TYPES))
    if not (is_sound and all(0 <= s <= 1 for s in record["shares"].values())):
        return None
    return Impression._make((iso_seconds(record["time"]), *fields, record))


def _echo(record: dict[str, Any]) -> Echo | None:
    request_id, time, kind = record["request_id"], seconds(record["time"]), record.get("type")
    if time is None or not isinstance(request_id, str) or not isinstance(kind, str | None):
        return None
    item_id, value = record.get("item_id"), record.get("value")
    echo = Echo(request_id, time, None if item_id is None else str(item_id), kind)
    if value is None:
        return echo
    event_id = record.get("event_id")
    return echo._replace(value=float(value), event_id=None if event_id is None else str(event_id))


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        if not path.is_file():
            cause = "is not a file that can be read twice" if path.exists() else "is missing"
            raise DataError(f"{path} {cause}. Give the path of `rankline serve --shown-log`.")
        return [path]
    if files := sorted(file for file in path.glob(f"*{SUFFIX}*") if file.is_file()):
        return files
    raise DataError(
        f"{path} has no *{SUFFIX} files. Give the path of `rankline serve --shown-log`."
    )


def _lines(path: Path) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error
