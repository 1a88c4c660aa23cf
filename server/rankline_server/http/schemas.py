"""The bodies of requests."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
)
from typing_extensions import NotRequired, TypedDict

from rankline_contract.catalogue.conditions import MAX_ATTRIBUTES
from rankline_contract.clicks.scoring import MAX_ROWS
from rankline_contract.recommender.query import DEFAULT_K, MAX_K, MAX_LIST

_STRICT = ConfigDict(extra="forbid", strict=True)
_IN_ORDER = Field(union_mode="left_to_right")

Entry = TypeVar("Entry")
# It stops at the first bad entry, where a plain list would gather the errors of all.
Listed = Annotated[list[Entry], Field(fail_fast=True)]
Id = Annotated[str | int, _IN_ORDER]
Time = Annotated[
    int | float | str,
    Field(union_mode="left_to_right", description="Epoch seconds, or ISO 8601 (UTC by default)."),
]
VariantName = Annotated[
    str | None, Field(description="Answer from this variant, not the one that the ids give.")
]


def _example(body: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class Event(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    item_id: Id
    time: NotRequired[Time | None]
    type: NotRequired[str | None]


class Rules(BaseModel):
    model_config = _STRICT

    exclude: Listed[Id] | None = Field(None, max_length=MAX_LIST, description="Ids to leave out.")
    filter: dict[str, Any] | None = Field(
        None,
        description='For each attribute: a list of allowed values, {"not": [...]}, or '
        '{"min": ..., "max": ...}.',
    )
    attributes: bool | Annotated[Listed[str], Field(max_length=MAX_ATTRIBUTES)] = Field(
        False, description="Item attributes to put in the reply: true for all, or their names."
    )


class Context(Rules):
    user_id: Id | None = Field(None, description="Uses this user's logged and posted events.")
    session_id: Id | None = Field(
        None,
        description="Uses this visitor's posted events. With user_id, and from a caller that may "
        "write, they become the user's.",
    )
    history: Listed[Annotated[str | Event | int, _IN_ORDER]] | None = Field(
        None, max_length=MAX_LIST, description="Oldest first. It replaces the stored history."
    )
    time: Time | None = None
    variant: VariantName = None


class ListRequest(Context):
    model_config = _example({"user_id": "12347", "k": 5})

    k: int = Field(DEFAULT_K, ge=1, le=MAX_K)
    exclude_seen: bool | None = Field(None, description="The default is the release's.")


class RankRequest(Context):
    model_config = _example({"user_id": "12347", "candidates": ["22423", "85123A"]})

    candidates: Listed[Id] = Field(max_length=MAX_LIST)
    exclude_seen: bool | None = Field(None, description="By default seen candidates stay.")


class Who(BaseModel):
    """For the routes that use no history. Similar items leave out what this visitor disliked."""

    model_config = _STRICT

    user_id: Id | None = Field(None, description="Decides the variant.")
    session_id: Id | None = Field(None, description="Decides the variant if there is no user_id.")
    variant: VariantName = None


class SimilarRequest(Rules, Who):
    k: int = Field(DEFAULT_K, ge=1, le=MAX_K)


class TrendingRequest(SimilarRequest):
    time: Time | None = None


class ScoreRequest(Who):
    model_config = _example({"rows": [{"I1": 3, "C1": "68fd1e64"}]})

    rows: Listed[dict[str, Any]] = Field(
        max_length=MAX_ROWS, description="Raw values by column. Null or absent is missing."
    )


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
