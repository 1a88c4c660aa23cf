"""What goes to the gateway and what comes back, apart from how it travels."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral, Real
from typing import Any

from rankline_contract.errors import RanklineError, RequestError

Id = str | int
Time = float | str | datetime


@dataclass(frozen=True)
class Event:
    """One entry of a history. `time` is epoch seconds, an ISO 8601 string or a datetime."""

    item_id: Id
    time: Time | None = None
    type: str | None = None


@dataclass(frozen=True)
class ScoredItem:
    """Scores compare only within one reply. A candidate unknown to the model has none."""

    id: str
    score: float | None


@dataclass(frozen=True)
class Recommendations:
    """Items, best first. `source` is "model", or names the fallback that answered instead."""

    items: tuple[ScoredItem, ...]
    release: str
    source: str
    unknown_items: tuple[str, ...]
    request_id: str

    @property
    def ids(self) -> list[str]:
        return [item.id for item in self.items]


class ApiError(RanklineError):
    """The gateway answered with an error. The fields are those of RFC 9457."""

    def __init__(self, status: int, title: str, detail: str) -> None:
        # Exceptions are rebuilt from `args` when they cross a process boundary.
        super().__init__(status, title, detail)
        self.status = status
        self.title = title
        self.detail = detail

    def __str__(self) -> str:
        summary = f"{self.status} {self.title}"
        return f"{summary}: {self.detail}" if self.detail else summary


def list_body(
    user_id: Id | None,
    history: Iterable[Id | Event] | None,
    k: int,
    exclude: Iterable[Id],
    exclude_seen: bool | None,
    time: Time | None,
) -> dict[str, Any]:
    if isinstance(k, bool) or not isinstance(k, Integral):
        raise RequestError(f"k must be a whole number, not {k!r}.")
    body = {**_context(user_id, history, time), "k": int(k)}
    if excluded := [_id(item) for item in _many(exclude, "exclude")]:
        body["exclude"] = excluded
    if exclude_seen is not None:
        body["exclude_seen"] = exclude_seen
    return body


def rank_body(
    candidates: Iterable[Id],
    user_id: Id | None,
    history: Iterable[Id | Event] | None,
    time: Time | None,
) -> dict[str, Any]:
    ids = [_id(item) for item in _many(candidates, "candidates")]
    return {**_context(user_id, history, time), "candidates": ids}


def parse_recommendations(reply: Any) -> Recommendations:
    """Fields added by a newer gateway are ignored."""
    return Recommendations(
        items=tuple(ScoredItem(item["id"], item["score"]) for item in reply["items"]),
        release=reply["release"],
        source=reply["source"],
        unknown_items=tuple(reply["unknown_items"]),
        request_id=reply["request_id"],
    )


def _context(
    user_id: Id | None, history: Iterable[Id | Event] | None, time: Time | None
) -> dict[str, Any]:
    body: dict[str, Any] = {}
    if user_id is not None:
        body["user_id"] = _id(user_id)
    if history is not None:
        body["history"] = [_entry(entry) for entry in _many(history, "history")]
    if time is not None:
        body["time"] = _time(time)
    return body


def _many(values: Iterable[Any], name: str) -> Iterable[Any]:
    # A string is iterable too, and would go out as one id for each character.
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise RequestError(f"{name} must be a list. For one item, write {name}=[{values!r}].")
    return values


def _entry(entry: Id | Event) -> str | dict[str, Any]:
    if not isinstance(entry, Event):
        return _id(entry)
    details: dict[str, Any] = {} if entry.time is None else {"time": _time(entry.time)}
    if entry.type is not None:
        details["type"] = entry.type
    return {"item_id": _id(entry.item_id), **details} if details else _id(entry.item_id)


def _id(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise RequestError(f"An id must be a string or an integer, not {value!r}.")
    return str(value)


def _time(value: object) -> float | str:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, str):
        return value
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        return int(value) if isinstance(value, Integral) else float(value)
    raise RequestError(
        f"A time must be epoch seconds, an ISO 8601 string or a datetime, not {value!r}."
    )
