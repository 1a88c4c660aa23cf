"""The bodies of replies, for /docs. The routes write them straight to JSON, which is quicker."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field


class Reason(BaseModel):
    kind: str = Field(description="Such as `bought_before`, `goes_with`, `trending` or `pinned`.")
    item_id: str = Field("", description="For `follows`, `goes_with` and `similar`.")


class Item(BaseModel):
    id: str
    score: float | None = Field(description="Null for a candidate that the release does not know.")
    attributes: dict[str, Any] = Field({}, description="Present if the request asked for them.")
    title: str | None = Field(None, description="With `titles`. Null for an item that has none.")
    reason: Reason | None = Field(None, description="With `explain`.")


class _Answer(BaseModel):
    release: str
    variant: str = Field(description="The variant that answered: `live` if there are no others.")
    request_id: str = Field(description="Events echo it, to say what led to them.")
    degraded: list[str] = Field(
        [],
        description="Present only after a fault: what the answer had to do without, such as "
        "`model`, `events`, `item_changes` or `variant`.",
    )


class Reply(_Answer):
    items: list[Item] = Field(description="Best first. Scores compare only within one reply.")
    source: str = Field(description="`model`, or the baseline that answered, such as `popular`.")
    unknown_items: list[str]
    next_cursor: str | None = Field(None, description="With `cursor`. Null after the last page.")


class Scores(_Answer):
    scores: list[float] = Field(description="The probability for each row, in their order.")
    labels: dict[str, list[float]] = Field(description="The same for each label, the first's too.")


class EventsStored(BaseModel):
    accepted: int = Field(description="New events, which are now durable.")
    duplicates: int = Field(description="Events whose `event_id` had been counted before.")
    unknown_items: list[str] = Field(description="Stored, but not in the catalogue yet.")
    unknown_types: list[str] = Field(description="Stored, for a later release to learn.")
    request_id: str


class ItemsChanged(BaseModel):
    updated: int
    unknown_items: list[str] = Field(description="Stored, but they could not join the catalogue.")
    pending: list[str] = Field(
        description="With status 202, why the repository lacks the new availability, which "
        "`predict`, `rankline.load` and gRPC read there. The gateway keeps trying."
    )
    request_id: str


class UserErased(BaseModel):
    erased: bool = Field(description="Always true: no request uses the user's past any more.")
    pending: list[str] = Field(
        description="With status 202, why some bytes are still on disk. The gateway keeps trying."
    )
    request_id: str


class StoredPlacement(BaseModel):
    name: str
    fields: dict[str, Any] | None = Field(description="Null once it is deleted.")
    request_id: str


class PlacementList(BaseModel):
    placements: dict[str, dict[str, Any]] = Field(description="The fields of each, by its name.")
    request_id: str


class ListedRelease(BaseModel):
    release: str
    created: str
    kind: str = Field(description="`recommender` or `click`.")
    format: str
    live: bool


class ListedVariant(BaseModel):
    variant: str
    release: str = Field(description="The repository's choice, which may still be loading.")
    follows_live: bool
    share: float
    serving: str | None = Field(description="The release that answers for it now, if any.")


class FollowedRemote(BaseModel):
    stale_seconds: float = Field(description="Since the replica's copy last matched it.")
    error: str | None = Field(description="Why the copy cannot be brought up to date.")


class ReleaseList(BaseModel):
    serving: str = Field(description="The release that answers now.")
    live: str | None = Field(description="The repository's choice, which may still be loading.")
    releases: list[ListedRelease] = Field(description="Oldest first.")
    held: bool = Field(description="Whether a rollback keeps exports from being served.")
    variants: list[ListedVariant] = Field(description="`live` first.")
    refused: dict[str, str] = Field(description="Why a release could not be served, by its name.")
    remote: FollowedRemote | None = Field(None, description="With `serve --follow`.")


class Problem(BaseModel):
    """An error, as RFC 9457 gives it."""

    type: str
    title: str
    status: int
    detail: str
    request_id: str = ""
