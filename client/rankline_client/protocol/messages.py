"""What goes to the gateway and what comes back, apart from how it travels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
from typing import Any

from rankline_contract.errors import RanklineError, RequestError

from .event_ids import IdSource

Id = str | int
Time = float | str | datetime
Filter = Mapping[str, Any]
"""For each attribute: its allowed values, `{"not": [...]}`, or `{"min": ..., "max": ...}`."""
Attributes = bool | Iterable[str]
"""True for all of an item's attributes, or their names."""

_POSTED_IDS = ("user_id", "session_id", "event_id", "request_id")
_LIVE = "live"


@dataclass(frozen=True)
class Event:
    """`time` is epoch seconds, an ISO 8601 string or a datetime.

    The fields after `type` are for `add_events`, and a history ignores them. One object is one
    event, which counts once however many calls send it.
    """

    item_id: Id
    time: Time | None = None
    type: str | None = None
    user_id: Id | None = field(default=None, kw_only=True)
    session_id: Id | None = field(default=None, kw_only=True)
    event_id: Id | None = field(default=None, kw_only=True)
    """An event that is sent again with the same id counts once. By default the client makes one."""
    request_id: str | None = field(default=None, kw_only=True)
    """Of the list that showed the item."""
    value: float | None = field(default=None, kw_only=True)
    """Revenue, or any amount."""

    def __post_init__(self) -> None:
        # No field, so that pickling keeps it, and `replace` or `asdict` makes another event.
        vars(self)["_ids"] = IdSource()


@dataclass(frozen=True)
class ItemChange:
    """Attributes that are not named stay as they are, and None removes one."""

    item_id: Id
    attributes: Mapping[str, Any] | None = None
    available: bool | None = None


@dataclass(frozen=True)
class ScoredItem:
    """Scores compare only within one reply. A candidate unknown to the model has none."""

    id: str
    score: float | None
    attributes: Mapping[str, Any] | None = field(default=None, hash=False)
    title: str | None = None
    reason: Mapping[str, str] | None = field(default=None, hash=False)
    """Its `kind`, and any `item_id`. Like the two before, None unless it was asked for."""


@dataclass(frozen=True)
class Recommendations:
    """Items, best first. `source` is "model", or names the baseline that answered."""

    items: tuple[ScoredItem, ...]
    release: str
    source: str
    unknown_items: tuple[str, ...]
    request_id: str
    degraded: tuple[str, ...] = ()
    """What the answer had to do without, after a fault in the gateway."""
    variant: str = _LIVE
    next_cursor: str | None = None
    """For a request with a `cursor`, unless this is the last page."""

    @property
    def ids(self) -> list[str]:
        return [item.id for item in self.items]

    def event(
        self,
        item_id: Id,
        type: str | None = None,
        *,
        user_id: Id | None = None,
        session_id: Id | None = None,
        event_id: Id | None = None,
        time: Time | None = None,
        value: float | None = None,
    ) -> Event:
        """An event for `add_events` that echoes `request_id`, and so is credited to this list."""
        ids = {"user_id": user_id, "session_id": session_id, "event_id": event_id}
        return Event(item_id, time, type, request_id=self.request_id, value=value, **ids)


@dataclass(frozen=True)
class Scores:
    """A probability for each row, in their order."""

    scores: tuple[float, ...]
    release: str
    request_id: str
    degraded: tuple[str, ...] = ()
    variant: str = _LIVE
    labels: Mapping[str, list[float]] = field(default_factory=dict, hash=False)
    """The predictions for each label. `scores` are the first one's."""


@dataclass(frozen=True)
class EventsStored:
    """Unknown items and types are stored too, for a later release that knows them."""

    accepted: int
    duplicates: int
    unknown_items: tuple[str, ...]
    unknown_types: tuple[str, ...]


@dataclass(frozen=True)
class ItemsChanged:
    updated: int
    unknown_items: tuple[str, ...]
    pending: tuple[str, ...] = ()
    """Why the change has not reached the repository's files. The gateway applies it either way."""


@dataclass(frozen=True)
class UserErased:
    pending: tuple[str, ...]
    """Why some of the user's bytes are still on disk. The erasure is in force either way."""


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


def body_of(**given: Any) -> dict[str, Any]:
    """The JSON of a request's fields. None leaves one to the gateway, which checks the names."""
    return {
        name: _CONVERTERS.get(name, _plain)(value)
        for name, value in given.items()
        if value is not None
    }


def is_data_frame(rows: object) -> bool:
    """Of pandas or Polars, neither of which this package needs."""
    return hasattr(rows, "to_dicts") or (hasattr(rows, "iloc") and hasattr(rows, "columns"))


def score_body(rows: Any) -> dict[str, Any]:
    if hasattr(rows, "to_dicts"):
        rows = rows.to_dicts()
    elif is_data_frame(rows):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    return {"rows": [_plain(row) for row in _each(rows, Mapping, "rows")]}


def posted_events(events: Iterable[Event]) -> list[tuple[IdSource, dict[str, Any]]]:
    def posted(event: Event) -> dict[str, Any]:
        ids = {name: getattr(event, name) for name in _POSTED_IDS}
        named = {name: as_id(id_) for name, id_ in ids.items() if id_ is not None}
        return _described(event) | named | _without_nones({"value": _plain(event.value)})

    return [(vars(event)["_ids"], posted(event)) for event in _each(events, Event, "events")]


def items_body(changes: Iterable[ItemChange]) -> dict[str, Any]:
    def changed(change: ItemChange) -> dict[str, Any]:
        given = {"attributes": change.attributes, "available": change.available}
        return {"item_id": as_id(change.item_id)} | _plain(_without_nones(given))

    return {"items": [changed(change) for change in _each(changes, ItemChange, "changes")]}


def parse_reply(kind: Any, reply: Any) -> Any:
    """Unknown fields are ignored. The gateway leaves out some empty ones, such as `degraded`."""
    if kind is Recommendations:
        reply = reply | {"items": [parse_reply(ScoredItem, item) for item in reply["items"]]}
    given = {each.name: reply[each.name] for each in fields(kind) if each.name in reply}
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items()})


def as_id(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise RequestError(f"An id must be a string or an integer, not {value!r}.")
    return str(value)


def _whole_number(k: object) -> int:
    if isinstance(k, bool) or not isinstance(k, Integral):
        raise RequestError(f"k must be a whole number, not {k!r}.")
    return int(k)


def _variant(name: object) -> str:
    if not isinstance(name, str):
        raise RequestError(f"variant must be a variant's name, not {name!r}.")
    return name


def _ids(name: str, values: Iterable[Id]) -> list[str]:
    return list(map(as_id, _many(values, name)))


def _without_nones(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _many(values: Iterable[Any], name: str) -> Iterable[Any]:
    # A string is iterable too, and would go out as one id for each character.
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise RequestError(f"{name} must be a list. For one item, write {name}=[{values!r}].")
    return values


def _each(values: Iterable[Any], kind: type, name: str) -> list[Any]:
    listed = list(_many(values, name))
    for value in listed:
        if not isinstance(value, kind):
            wanted = "dict" if kind is Mapping else kind.__name__
            raise RequestError(f"{name} must be a list of {wanted}, not of {type(value).__name__}.")
    return listed


def _entry(entry: Id | Event) -> str | dict[str, Any]:
    if not isinstance(entry, Event):
        return as_id(entry)
    described = _described(entry)
    return described if len(described) > 1 else described["item_id"]


def _described(event: Event) -> dict[str, Any]:
    time = None if event.time is None else _time(event.time)
    return _without_nones({"item_id": as_id(event.item_id), "time": time, "type": event.type})


def _plain(value: Any) -> Any:
    """The JSON of what comes out of a data frame: NumPy's values, dates, and NaN for missing."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if math.isinf(value):
            raise RequestError(f"{value} cannot be sent as JSON. Send None for a missing value.")
        return None if math.isnan(value) else float(value)
    if isinstance(value, Decimal):
        return _plain(float(value))
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if isinstance(value, date):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise RequestError(f"{value!r} cannot be sent as JSON. Use text, a number or a list of them.")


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


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("user_id", "session_id"), as_id),
    **{name: partial(_ids, name) for name in ("exclude", "candidates", "basket", "user_ids")},
    "history": lambda entries: list(map(_entry, _many(entries, "history"))),
    "attributes": lambda a: a if isinstance(a, bool) else list(_many(a, "attributes")),
    "k": _whole_number,
    "time": _time,
    "variant": _variant,
}
