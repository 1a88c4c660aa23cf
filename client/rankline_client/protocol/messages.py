"""What goes to the gateway and what comes back, apart from how it travels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import date, datetime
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
    """None unless they were asked for."""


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
    ) -> Event:
        """An event for `add_events` that echoes `request_id`, and so is credited to this list."""
        ids = {"user_id": user_id, "session_id": session_id, "event_id": event_id}
        return Event(item_id, time, type, request_id=self.request_id, **ids)


@dataclass(frozen=True)
class Scores:
    """A probability for each row, in their order."""

    scores: tuple[float, ...]
    release: str
    request_id: str
    degraded: tuple[str, ...] = ()
    variant: str = _LIVE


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


def list_body(
    user_id: Id | None,
    history: Iterable[Id | Event] | None,
    k: int,
    exclude: Iterable[Id],
    exclude_seen: bool | None,
    time: Time | None,
    filter: Filter | None = None,
    attributes: Attributes = False,
    session_id: Id | None = None,
    variant: str | None = None,
) -> dict[str, Any]:
    context = who(user_id, session_id, variant) | _context(history, time, exclude_seen)
    return context | similar_body(k, exclude, filter, attributes)


def rank_body(
    candidates: Iterable[Id],
    user_id: Id | None,
    history: Iterable[Id | Event] | None,
    time: Time | None,
    exclude: Iterable[Id] = (),
    exclude_seen: bool | None = None,
    filter: Filter | None = None,
    attributes: Attributes = False,
    session_id: Id | None = None,
    variant: str | None = None,
) -> dict[str, Any]:
    ids = [as_id(item) for item in _many(candidates, "candidates")]
    context = who(user_id, session_id, variant) | _context(history, time, exclude_seen)
    return context | {"candidates": ids} | _rules(exclude, filter, attributes)


def similar_body(
    k: int, exclude: Iterable[Id], filter: Filter | None, attributes: Attributes
) -> dict[str, Any]:
    if isinstance(k, bool) or not isinstance(k, Integral):
        raise RequestError(f"k must be a whole number, not {k!r}.")
    return {"k": int(k)} | _rules(exclude, filter, attributes)


def who(user_id: Id | None, session_id: Id | None, variant: str | None) -> dict[str, Any]:
    if not isinstance(variant, str | None):
        raise RequestError(f"variant must be a variant's name, not {variant!r}.")
    ids = _without_nones({"user_id": user_id, "session_id": session_id, "variant": variant})
    return {name: as_id(id_) for name, id_ in ids.items()}


def score_body(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {"rows": [_plain(row) for row in _each(rows, Mapping, "rows")]}


def posted_events(events: Iterable[Event]) -> list[tuple[IdSource, dict[str, Any]]]:
    def posted(event: Event) -> dict[str, Any]:
        ids = {name: getattr(event, name) for name in _POSTED_IDS}
        return _described(event) | {
            name: as_id(id_) for name, id_ in ids.items() if id_ is not None
        }

    return [(vars(event)["_ids"], posted(event)) for event in _each(events, Event, "events")]


def items_body(changes: Iterable[ItemChange]) -> dict[str, Any]:
    def changed(change: ItemChange) -> dict[str, Any]:
        given = {"attributes": change.attributes, "available": change.available}
        return {"item_id": as_id(change.item_id)} | _plain(_without_nones(given))

    return {"items": [changed(change) for change in _each(changes, ItemChange, "changes")]}


def parse_reply(kind: Any, reply: Any) -> Any:
    """Unknown fields are ignored. The gateway leaves out some empty ones, such as `degraded`."""
    if kind is dict:  # The list of releases.
        return {"serving": reply["serving"], **reply}
    if kind is Recommendations:
        items = [ScoredItem(i["id"], i["score"], i.get("attributes")) for i in reply["items"]]
        reply = reply | {"items": items}
    given = {each.name: reply[each.name] for each in fields(kind) if each.name in reply}
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items()})


def as_id(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise RequestError(f"An id must be a string or an integer, not {value!r}.")
    return str(value)


def _context(
    history: Iterable[Id | Event] | None, time: Time | None, exclude_seen: bool | None
) -> dict[str, Any]:
    return _without_nones(
        {
            "history": None if history is None else list(map(_entry, _many(history, "history"))),
            "time": None if time is None else _time(time),
            "exclude_seen": exclude_seen,
        }
    )


def _rules(exclude: Iterable[Id], filter: Filter | None, attributes: Attributes) -> dict[str, Any]:
    names = attributes if isinstance(attributes, bool) else list(_many(attributes, "attributes"))
    excluded = [as_id(item) for item in _many(exclude, "exclude")]
    rules = {"exclude": excluded, "filter": _plain(filter), "attributes": names}
    return {name: rule for name, rule in rules.items() if rule}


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
