"""The bodies of replies, for /docs. The routes write them straight to JSON, which is quicker."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, Field

RequestId = Annotated[str, Field(description="Identifies this request in the gateway's log.")]


class Reason(BaseModel):
    kind: str = Field(
        description="One of `pinned`, `boosted`, `bought_before`, `seen_before`, `goes_with`, "
        "`follows`, `similar`, `trending`, `predicted` and `unknown`."
    )
    item_id: str = Field(
        "", description="The related item, for `follows`, `goes_with` and `similar`."
    )


class Item(BaseModel):
    id: str = Field(description="The id of the item.")
    score: float | None = Field(
        description="The item's score. It is null for a candidate that the release does not know."
    )
    attributes: dict[str, Any] = Field(
        {}, description="The item's attributes, if the request asked for them."
    )
    title: str | None = Field(
        None,
        description="The item's title, if the request had `titles`. It is null for an item that "
        "has none.",
    )
    reason: Reason | None = Field(
        None, description="Why the item is here, if the request had `explain`."
    )


class _Answer(BaseModel):
    release: str = Field(description="The release that answered.")
    variant: str = Field(description="The variant that answered: `live` if there are no others.")
    request_id: str = Field(
        description="Identifies this reply. Send it with the events that the reply led to."
    )
    degraded: list[str] = Field(
        [],
        description="Present only after a fault. It names what the answer had to do without: "
        "`model`, `events`, `item_changes`, `variant` or `objective`.",
    )


class Reply(_Answer):
    items: list[Item] = Field(
        description="The items, best first. Scores compare only within one reply."
    )
    source: str = Field(description="`model`, or the baseline that answered, such as `popular`.")
    unknown_items: list[str] = Field(
        description="Item ids in the request that the release does not know."
    )
    next_cursor: str | None = Field(
        None,
        description="The next page's `cursor`, if the request had one. It is null after the last "
        "page.",
    )


class Scores(_Answer):
    scores: list[float] = Field(
        description="The first label's prediction for each row, in the rows' order."
    )
    labels: dict[str, list[float]] = Field(
        description="The predictions for every label, by its name."
    )


class EventsStored(BaseModel):
    accepted: int = Field(description="How many events were new. They are now stored durably.")
    duplicates: int = Field(
        description="How many events had an `event_id` that was counted before."
    )
    unknown_items: list[str] = Field(
        description="Item ids that are not in the catalogue yet. Their events are stored."
    )
    unknown_types: list[str] = Field(
        description="Event types that the release has not learned. Their events are stored for a "
        "later one."
    )
    request_id: RequestId


class ItemsChanged(BaseModel):
    updated: int = Field(description="How many items the request changed.")
    unknown_items: list[str] = Field(
        description="Items that could not join the catalogue. Their changes are stored."
    )
    pending: list[str] = Field(
        description="With status 202, why the repository lacks the changes, which gRPC "
        "callers get from there. The gateway keeps trying."
    )
    request_id: RequestId


class UserErased(BaseModel):
    erased: bool = Field(description="Always true: no request uses the user's past any more.")
    pending: list[str] = Field(
        description="With status 202, why some bytes are still on disk. The gateway keeps trying."
    )
    request_id: RequestId


class StoredPlacement(BaseModel):
    name: str = Field(description="The name of the placement.")
    fields: dict[str, Any] | None = Field(
        description="The placement's fields, or null once it is deleted."
    )
    request_id: RequestId


class PlacementList(BaseModel):
    placements: dict[str, dict[str, Any]] = Field(
        description="The fields of each placement, by its name."
    )
    request_id: RequestId


class ListedRelease(BaseModel):
    release: str = Field(description="The number of the release.")
    created: str = Field(description="When it was exported.")
    kind: str = Field(description="`recommender` or `click`.")
    format: str = Field(description="`onnx` or `torchscript`.")
    live: bool = Field(description="Whether it is the live release.")


class ListedVariant(BaseModel):
    variant: str = Field(description="The name of the variant.")
    release: str = Field(
        description="The release that the repository assigns to it, which may still be loading."
    )
    follows_live: bool = Field(description="Whether it serves whichever release is live.")
    share: float = Field(description="Its share of the users, from 0 to 1.")
    serving: str | None = Field(description="The release that answers for it now, if any.")


class FollowedRemote(BaseModel):
    stale_seconds: float = Field(
        description="Seconds since the replica's copy last matched the remote repository."
    )
    error: str | None = Field(description="Why the copy cannot be brought up to date.")


class ReleaseList(BaseModel):
    serving: str = Field(description="The release that answers now.")
    live: str | None = Field(
        description="The repository's live release, which may still be loading."
    )
    releases: list[ListedRelease] = Field(description="The repository's releases, oldest first.")
    held: bool = Field(
        description="Whether a rollback has pinned the live release, so that exports are not "
        "served."
    )
    variants: list[ListedVariant] = Field(description="The A/B variants, with `live` first.")
    refused: dict[str, str] = Field(description="Why a release could not be served, by its name.")
    remote: FollowedRemote | None = Field(
        None, description="The state of the remote repository, with `serve --follow`."
    )


class Problem(BaseModel):
    """An error, as RFC 9457 gives it."""

    type: str = Field(description="Always `about:blank`.")
    title: str = Field(description="The name of the HTTP status.")
    status: int = Field(description="The HTTP status.")
    detail: str = Field(description="What went wrong.")
    request_id: RequestId = ""
