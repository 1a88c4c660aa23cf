"""The bodies of requests."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

import orjson
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
)
from pydantic_core import PydanticCustomError
from typing_extensions import NotRequired, TypedDict

from rankline_contract.catalogue.conditions import MAX_ATTRIBUTES, as_list
from rankline_contract.clicks.rows import MAX_ROWS
from rankline_contract.recommender.cursors import MAX_CURSOR_LENGTH, MOST_SHOWN
from rankline_contract.recommender.query import DEFAULT_K, MAX_K, MAX_LIST

_STRICT = ConfigDict(extra="forbid", strict=True)
_IN_ORDER = Field(union_mode="left_to_right")
_MOST_BOOSTS, _MOST_FACTOR, _MOST_PINS, _MOST_CAPS = 16, 1_000, 100, 8
_MOST_VALUE = 10**12
_MOST_COLUMNS, _CONTEXT_BYTES = 256, 16 << 10

Entry = TypeVar("Entry")
# It stops at the first bad entry, where a plain list would gather the errors of all.
Listed = Annotated[list[Entry], Field(fail_fast=True)]
Id = Annotated[str | int, _IN_ORDER]
Count = Annotated[int, Field(ge=1, le=MAX_K)]
Time = Annotated[
    int | float | str,
    Field(union_mode="left_to_right", description="Epoch seconds, or ISO 8601 (UTC by default)."),
]
VariantName = Annotated[
    str | None, Field(description="Answer from this variant, not the one that the ids give.")
]


def _small_and_flat(context: dict[str, Any] | None) -> dict[str, Any] | None:
    """The impression log takes it as it is."""
    for name, value in (context or {}).items():
        if not name or any(isinstance(member, dict | list) for member in as_list(value)):
            raise PydanticCustomError(
                "context", "A column needs a name, and a value or a list of them"
            )
    try:
        size = len(orjson.dumps(context))
    except orjson.JSONEncodeError as error:
        raise PydanticCustomError("context", "{cause}", {"cause": str(error)}) from None
    if size > _CONTEXT_BYTES:
        raise PydanticCustomError("context", f"It may hold at most {_CONTEXT_BYTES:,} bytes")
    return context


Context = Annotated[
    dict[str, Any] | None,
    Field(max_length=_MOST_COLUMNS, description="Values by column, for a click model."),
    AfterValidator(_small_and_flat),
]
Objective = Annotated[
    dict[str, Any] | None,
    Field(
        max_length=_MOST_COLUMNS,
        description='For each label: a weight, or {"weight": 1, "times": "price"}.',
    ),
]


def _example(body: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class Event(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    item_id: Id
    time: NotRequired[Time | None]
    type: NotRequired[str | None]


class Boost(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    filter: dict[str, Any]
    factor: Annotated[float, Field(ge=1 / _MOST_FACTOR, le=_MOST_FACTOR)]


class Pin(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    id: Id
    position: Annotated[int, Field(ge=1, le=MOST_SHOWN)]


class ListFields(BaseModel):
    """What every list takes, and a placement may hold."""

    model_config = _STRICT

    exclude: Listed[Id] | None = Field(None, max_length=MAX_LIST, description="Ids to leave out.")
    exclude_seen: bool | None = Field(
        None, description="By default the release's for recommend and retrieve, and else false."
    )
    filter: dict[str, Any] | None = Field(
        None,
        description='For each attribute: a list of allowed values, {"not": [...]}, or '
        '{"min": ..., "max": ...}.',
    )
    attributes: bool | Annotated[Listed[str], Field(max_length=MAX_ATTRIBUTES)] = Field(
        False, description="Item attributes to put in the reply: true for all, or their names."
    )
    titles: bool = Field(False, description="Give each item a title, personalised if there is one.")
    explain: bool = Field(False, description="Give each item its reason.")
    boost: Listed[Boost] | None = Field(
        None, max_length=_MOST_BOOSTS, description="A matching item's place is divided by `factor`."
    )
    pin: Listed[Pin] | None = Field(
        None, max_length=_MOST_PINS, description="Positions count from 1, across pages."
    )
    max_per: dict[str, Count] | None = Field(
        None, max_length=_MOST_CAPS, description="The most items with one value of each attribute."
    )
    max_seen: int | None = Field(
        None, ge=0, le=MAX_K, description="The most items from the user's history."
    )
    diversity: float | None = Field(
        None, ge=0, le=1, description="How much unlikeness counts against relevance."
    )


RULE_FIELDS = frozenset(("boost", "pin", "max_per", "max_seen", "diversity", "cursor"))


class Placement(ListFields):
    model_config = _example({"k": 12, "max_seen": 4, "diversity": 0.3})

    k: Count = DEFAULT_K
    objective: Objective = None


class Who(BaseModel):
    model_config = _STRICT

    user_id: Id | None = Field(None, description="Decides the variant, and whose events are used.")
    session_id: Id | None = Field(
        None,
        description="The same for a visitor. With user_id, and from a caller that may write, the "
        "visitor's events become the user's.",
    )
    variant: VariantName = None


class _AnyList(ListFields, Who):
    placement: str | None = Field(None, description="Stored fields, which the request's override.")
    basket: Listed[Id] | None = Field(
        None, max_length=MAX_K, description="The cart, or what is being viewed. Never returned."
    )
    context: Context = None


class _Paged(BaseModel):
    k: Count = DEFAULT_K
    cursor: str | None = Field(
        None,
        max_length=MAX_CURSOR_LENGTH,
        description="Empty for the first page, and then the reply's next_cursor.",
    )


class _Personal(_AnyList):
    history: Listed[Annotated[str | Event | int, _IN_ORDER]] | None = Field(
        None, max_length=MAX_LIST, description="Oldest first. It replaces the stored history."
    )
    time: Time | None = None
    objective: Objective = None


class ListRequest(_Personal, _Paged):
    model_config = _STRICT | _example({"user_id": "12347", "k": 5})


class RankRequest(_Personal):
    model_config = _example({"user_id": "12347", "candidates": ["22423", "85123A"]})

    candidates: Listed[Id] = Field(max_length=MAX_LIST)


class ItemRequest(_AnyList, _Paged):
    """For the lists whose order owes nothing to a history."""

    model_config = _STRICT


class TrendingRequest(ItemRequest):
    time: Time | None = None


class ScoreRequest(Who):
    model_config = _example({"rows": [{"I1": 3, "C1": "68fd1e64"}]})

    rows: Listed[dict[str, Any]] | None = Field(
        None, max_length=MAX_ROWS, description="Raw values by column. Null or absent is missing."
    )
    columns: dict[str, Annotated[list[Any], Field(max_length=MAX_ROWS)]] | None = Field(
        None, description="In place of `rows`: each column's values."
    )
    context: Context = None


class PostedEvent(TypedDict):
    """It needs `user_id` or `session_id`. With both, the session's events become the user's."""

    __pydantic_config__ = _STRICT  # type: ignore[misc]

    user_id: NotRequired[Id | None]
    session_id: NotRequired[Id | None]
    item_id: Id
    time: NotRequired[Time | None]
    type: NotRequired[str | None]
    event_id: NotRequired[Id | None]
    request_id: NotRequired[str | None]
    value: NotRequired[Annotated[float, Field(ge=-_MOST_VALUE, le=_MOST_VALUE)] | None]


class EventsRequest(BaseModel):
    model_config = _STRICT | _example({"events": [{"user_id": "12347", "item_id": "22423"}]})

    events: Listed[PostedEvent] = Field(max_length=MAX_LIST)


class ChangedItem(BaseModel):
    model_config = _STRICT

    item_id: Id = Field(validation_alias=AliasChoices("item_id", "id"), description="Or `id`.")
    attributes: dict[str, Any] | None = Field(
        None, description="Those not named stay as they are, and null removes one."
    )
    available: bool | None = Field(None, description="An unavailable item is in no list.")


class ItemsRequest(BaseModel):
    model_config = _STRICT | _example(
        {"items": [{"item_id": "22423", "available": True, "attributes": {"price": 9.95}}]}
    )

    items: Listed[ChangedItem] = Field(max_length=MAX_LIST)
