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
Time = Annotated[int | float | str, _IN_ORDER]
RequestTime = Annotated[
    Time | None,
    Field(
        description="The moment of the request, as epoch seconds or ISO 8601 (UTC by default). The "
        "default is now."
    ),
]
ListLength = Annotated[
    Count,
    Field(
        description="How many items to return. The list is full whenever enough items are eligible."
    ),
]
VariantName = Annotated[
    str | None,
    Field(
        description="Answer from this A/B variant, instead of the one that the ids are assigned to."
    ),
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
    Field(
        max_length=_MOST_COLUMNS,
        description="Values that apply to the whole request, by column, for a click model. Each is "
        "a plain value or a list of them, and together they may take 16 KiB.",
    ),
    AfterValidator(_small_and_flat),
]
Objective = Annotated[
    dict[str, Any] | None,
    Field(
        max_length=_MOST_COLUMNS,
        description="How a click model's predictions order the list, on recommend and rank. It "
        'gives each label a weight, or an object such as `{"weight": 1, "times": "price"}`.',
    ),
]


def _example(body: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class Event(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    item_id: Annotated[Id, Field(description="The item.")]
    time: NotRequired[
        Annotated[
            Time | None,
            Field(description="When it happened, as epoch seconds or ISO 8601 (UTC by default)."),
        ]
    ]
    type: NotRequired[
        Annotated[
            str | None,
            Field(
                description="An event type that the release knows. By default it is the one that "
                "the release predicts."
            ),
        ]
    ]


class Boost(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    filter: Annotated[
        dict[str, Any],
        Field(description="Which items to boost, written like the filter of a request."),
    ]
    factor: Annotated[
        float,
        Field(
            ge=1 / _MOST_FACTOR,
            le=_MOST_FACTOR,
            description="A matching item's position is divided by this. Above 1 promotes it, and "
            "below 1 buries it.",
        ),
    ]


class Pin(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    id: Annotated[Id, Field(description="The item.")]
    position: Annotated[
        int, Field(ge=1, le=MOST_SHOWN, description="Its position, counted from 1 across pages.")
    ]


class ListFields(BaseModel):
    """What every list takes, and a placement may hold."""

    model_config = _STRICT

    exclude: Listed[Id] | None = Field(
        None, max_length=MAX_LIST, description="Item ids to leave out."
    )
    exclude_seen: bool | None = Field(
        None,
        description="Leave out all items of the user's history. The default is the release's "
        "setting on recommend and retrieve, and otherwise false.",
    )
    filter: dict[str, Any] | None = Field(
        None,
        description="Conditions that items must meet. For each attribute, give a list of allowed "
        'values, `{"not": [...]}`, or `{"min": ..., "max": ...}`. It may have 64 '
        "attributes, and 10,000 values in all.",
    )
    attributes: bool | Annotated[Listed[str], Field(max_length=MAX_ATTRIBUTES)] = Field(
        False, description="Item attributes to put in the reply: true for all, or their names."
    )
    titles: bool = Field(
        False, description="Give each item its title, personalised if the release has one."
    )
    explain: bool = Field(False, description="Give each item the reason why it is in the list.")
    boost: Listed[Boost] | None = Field(
        None, max_length=_MOST_BOOSTS, description="Promote or bury the items that match a filter."
    )
    pin: Listed[Pin] | None = Field(
        None, max_length=_MOST_PINS, description="Put items at fixed positions."
    )
    max_per: dict[str, Count] | None = Field(
        None,
        max_length=_MOST_CAPS,
        description="For each attribute, the most items that may share one of its values. An item "
        "that lacks the attribute is not capped, and one with several values counts for "
        "each.",
    )
    max_seen: int | None = Field(
        None,
        ge=0,
        le=MAX_K,
        description="The most items from the user's history. 0 is the same as `exclude_seen`.",
    )
    diversity: float | None = Field(
        None,
        ge=0,
        le=1,
        description="How strongly to spread out similar items, at the cost of relevance. On rank, "
        "it allows at most 1,000 candidates.",
    )


RULE_FIELDS = frozenset(("boost", "pin", "max_per", "max_seen", "diversity", "cursor"))


class Placement(ListFields):
    model_config = _example({"k": 12, "max_seen": 4, "diversity": 0.3})

    k: ListLength = DEFAULT_K
    objective: Objective = None


class Who(BaseModel):
    model_config = _STRICT

    user_id: Id | None = Field(
        None,
        description="The user. It decides the A/B variant, and whose history and attributes are "
        "used. No list has an item that this user has disliked.",
    )
    session_id: Id | None = Field(
        None,
        description="The session of an anonymous visitor, which works like `user_id`. If a caller "
        "that may write gives both, the session's events become the user's.",
    )
    variant: VariantName = None


class _AnyList(ListFields, Who):
    placement: str | None = Field(
        None,
        description="The name of a stored placement. Its fields fill in those that the request "
        "leaves out.",
    )
    basket: Listed[Id] | None = Field(
        None,
        max_length=MAX_K,
        description="The ids of the items in the cart or on the page. They guide the list, and are "
        "never in it.",
    )
    context: Context = None


class _Paged(BaseModel):
    k: ListLength = DEFAULT_K
    cursor: str | None = Field(
        None,
        max_length=MAX_CURSOR_LENGTH,
        description="For paging: an empty string for the first page, and then the last reply's "
        "`next_cursor`.",
    )


class _Personal(_AnyList):
    history: Listed[Annotated[str | Event | int, _IN_ORDER]] | None = Field(
        None,
        max_length=MAX_LIST,
        description="Item ids or events, oldest first, to use instead of the stored history. Times "
        "settle the order, and an event with no time takes that of the one before.",
    )
    time: RequestTime = None
    objective: Objective = None


class ListRequest(_Personal, _Paged):
    model_config = _STRICT | _example({"user_id": "12347", "k": 5})


class RankRequest(_Personal):
    model_config = _example({"user_id": "12347", "candidates": ["22423", "85123A"]})

    candidates: Listed[Id] = Field(
        max_length=MAX_LIST,
        description="The item ids to order. Each distinct, eligible one comes back, with unknown "
        "ones last.",
    )


class ItemRequest(_AnyList, _Paged):
    """For the lists whose order owes nothing to a history."""

    model_config = _STRICT


class TrendingRequest(ItemRequest):
    time: RequestTime = None


class ScoreRequest(Who):
    model_config = _example({"rows": [{"I1": 3, "C1": "68fd1e64"}]})

    rows: Listed[dict[str, Any]] | None = Field(
        None,
        max_length=MAX_ROWS,
        description="The rows to score, each with its raw values by column. A null or absent value "
        "is missing.",
    )
    columns: dict[str, Annotated[list[Any], Field(max_length=MAX_ROWS)]] | None = Field(
        None, description="Instead of `rows`, a list of values for each column."
    )
    context: Context = None


class PostedEvent(TypedDict):
    """It needs `user_id` or `session_id`. With both, the session's events become the user's."""

    __pydantic_config__ = _STRICT  # type: ignore[misc]

    user_id: NotRequired[Annotated[Id | None, Field(description="The user.")]]
    session_id: NotRequired[
        Annotated[Id | None, Field(description="The session of an anonymous visitor.")]
    ]
    item_id: Annotated[
        Id, Field(description="The item. Every id and type has 1 to 1,024 characters.")
    ]
    time: NotRequired[
        Annotated[
            Time | None,
            Field(
                description="When it happened, as epoch seconds or ISO 8601 (UTC by default). The "
                "default is now. A time over 5 minutes ahead is refused, and so is an unset date "
                "such as 1970."
            ),
        ]
    ]
    type: NotRequired[
        Annotated[
            str | None,
            Field(
                description="The type of event, such as `view`. By default it is the one that the "
                "release predicts."
            ),
        ]
    ]
    event_id: NotRequired[
        Annotated[
            Id | None,
            Field(
                description="An id that is unique across all users. An event that is sent again "
                "with it counts once."
            ),
        ]
    ]
    request_id: NotRequired[
        Annotated[
            str | None,
            Field(description="The `request_id` of the list that showed the item, for reports."),
        ]
    ]
    value: NotRequired[
        Annotated[
            Annotated[float, Field(ge=-_MOST_VALUE, le=_MOST_VALUE)] | None,
            Field(
                description="Revenue or any other amount, for reports. Dumps and models leave it "
                "out."
            ),
        ]
    ]


class EventsRequest(BaseModel):
    model_config = _STRICT | _example({"events": [{"user_id": "12347", "item_id": "22423"}]})

    events: Listed[PostedEvent] = Field(
        max_length=MAX_LIST,
        description="The events to store. Each needs `user_id` or `session_id`. With both, the "
        "session's events become the user's.",
    )


class ChangedItem(BaseModel):
    model_config = _STRICT

    item_id: Id = Field(
        validation_alias=AliasChoices("item_id", "id"),
        description="The item. The field may also be named `id`.",
    )
    attributes: dict[str, Any] | None = Field(
        None,
        description="New values by attribute. Others stay as they are, and null removes one. It "
        "may have 64 attributes, with names of 256 characters, values of 4,096, and lists of 256 "
        "values.",
    )
    available: bool | None = Field(
        None,
        description="With false, the item is left out of every list until it is set to true again.",
    )


class ItemsRequest(BaseModel):
    model_config = _STRICT | _example(
        {"items": [{"item_id": "22423", "available": True, "attributes": {"price": 9.95}}]}
    )

    items: Listed[ChangedItem] = Field(
        max_length=MAX_LIST,
        description="The items to add or change, with at most 100,000 fields in all.",
    )
