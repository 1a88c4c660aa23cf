"""An event log as arrays: each user's events together, oldest first."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from rankline_contract.errors import DataError
from rankline_contract.recommender.event_types import UNTYPED, EventTypes
from rankline_contract.recommender.history import History, Snapshot
from rankline_training.reading import AttributeTable

from ..config import Events
from .attributes import Attributes, encode_attributes
from .event_types import chosen_types


@dataclass(frozen=True)
class Dataset:
    user_ids: list[str]
    item_ids: list[str]
    offsets: np.ndarray
    """User u has the events from offsets[u] to offsets[u + 1]."""
    items: np.ndarray
    times: np.ndarray | None
    clock: np.ndarray
    """Orders events across users: their times, or the best guess for a log without any."""
    types: np.ndarray | None
    event_types: EventTypes | None
    ids: np.ndarray
    origins: np.ndarray
    """As in a History."""
    anonymous: np.ndarray
    item_attributes: Attributes
    user_attributes: Attributes
    item_table: AttributeTable | None
    """The item file as it was read, in its own order."""
    fresh: np.ndarray | None = None
    """In a warm start, whether each event is one that the earlier run has not learned."""
    posted_type: str | None = None
    """In a log without types, the one name that the posted events had."""

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def users(self) -> np.ndarray:
        """The user of each event."""
        return np.repeat(np.arange(len(self.user_ids), dtype=np.int32), self.lengths)

    @cached_property
    def is_target(self) -> np.ndarray:
        """Whether each event is of a type that the models predict."""
        if self.event_types is None or self.types is None:
            return np.ones(len(self.items), np.bool_)
        return np.array(self.event_types.targets)[self.types]

    @cached_property
    def is_repeat(self) -> np.ndarray:
        """Whether each event is a target that repeats one from an earlier basket of its user."""
        targets = self.is_target.nonzero()[0]
        pairs = self.users[targets].astype(np.int64) * len(self.item_ids) + self.items[targets]
        _, first, places = np.unique(pairs, return_index=True, return_inverse=True)
        starts = self.steps(baskets=True)[0][targets]
        repeats = np.zeros(len(self.items), np.bool_)
        repeats[targets] = starts > starts[first][places]
        return repeats

    def steps(self, baskets: bool) -> tuple[np.ndarray, np.ndarray]:
        """Where the step that holds each event starts and ends: its basket, or itself alone."""
        opens = np.ones(len(self.items), np.bool_)
        if baskets and self.times is not None:
            opens[1:] = (np.diff(self.times) != 0) | (np.diff(self.users) != 0)
        bounds = np.append(opens.nonzero()[0], len(opens))
        step = opens.cumsum() - 1
        return bounds[step], bounds[step + 1]

    def until(self, ends: np.ndarray) -> Dataset:
        """The same users and items, with only the events before each user's entry in `ends`."""
        return self._only(np.arange(len(self.items)) < ends[self.users])

    def learned(self) -> Dataset:
        """In a warm start, the events that the models know already."""
        return self if self.fresh is None else self._only(~self.fresh)

    def positive(self) -> Dataset:
        """What the models learn from, and later read: no removals and no dislikes."""
        negative = self.event_types.negative if self.event_types else None
        return self if negative is None else self._only(~negative[self.types])

    def _only(self, kept: np.ndarray) -> Dataset:
        return replace(
            self,
            offsets=np.append(0, kept.cumsum())[self.offsets],
            items=self.items[kept],
            times=_part(self.times, kept),
            clock=self.clock[kept],
            types=_part(self.types, kept),
            ids=self.ids[kept],
            origins=self.origins[kept],
            fresh=_part(self.fresh, kept),
        )

    def history(self, user: int, end: int) -> History:
        events = slice(self.offsets[user], end)
        return History(
            self.items[events],
            _part(self.times, events),
            _part(self.types, events),
            self.user_attributes.codes[user],
        ).positive(self.event_types)

    def snapshot(self) -> Snapshot:
        """The histories that serving looks up. Anonymous sessions never come back."""
        users = (~self.anonymous).nonzero()[0]
        events = ~self.anonymous[self.users]
        return Snapshot.build(
            [self.user_ids[user] for user in users],
            np.append(0, self.lengths[users].cumsum()),
            self.items[events],
            _part(self.times, events),
            _part(self.types, events),
            self.user_attributes.codes[users],
            self.ids[events],
            self.origins[events],
        )

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.user_ids, self.item_ids, self.event_types)).encode())
        attributes = self.item_attributes.codes, self.user_attributes.codes
        for array in (self.offsets, self.items, self.clock, self.types, *attributes, self.fresh):
            digest.update(b"" if array is None else array.tobytes())
        if (table := self.item_table) is not None:
            digest.update(repr((table.ids, table.text, table.multi, table.categorical)).encode())
        return digest.hexdigest()


def _part(values: np.ndarray | None, index: np.ndarray | slice) -> np.ndarray | None:
    return None if values is None else values[index]


def build_dataset(
    frame: pl.DataFrame,
    item_table: AttributeTable | None = None,
    user_table: AttributeTable | None = None,
    events: Events = Events(),  # noqa: B008  (frozen)
    by_content: bool = False,
) -> Dataset:
    """A model that knows items `by_content` also gets their words, and items with no events."""
    data = arranged(frame, (), chosen_types(frame, events))
    require_shared_ids("item", item_table, data.item_ids)
    require_shared_ids("user", user_table, data.user_ids)
    item_ids = data.item_ids
    if by_content and item_table is not None:
        item_ids = list(dict.fromkeys(item_ids + item_table.ids))
    return replace(
        data,
        item_ids=item_ids,
        item_attributes=encode_attributes(item_table, item_ids, words=by_content),
        user_attributes=encode_attributes(user_table, data.user_ids),
        item_table=item_table,
    )


def arranged(
    frame: pl.DataFrame, first_items: Sequence[str], event_types: EventTypes | None
) -> Dataset:
    """The events alone, with no attributes."""
    user_ids, users = _numbered(frame["user"])
    item_ids, items = _numbered(frame["item"], first_items)
    types = posted_type = None
    if event_types is not None:
        types = _numbered(frame["event"], event_types.names)[1].astype(np.uint8)
    elif "event" in frame:
        posted_type = min(set(frame["event"].unique()) - {UNTYPED}, default=None)
    times, fresh = (frame[name].to_numpy() if name in frame else None for name in ("time", "fresh"))
    order = users.argsort(kind="stable") if times is None else np.lexsort((times, users))
    offsets = np.append(0, np.bincount(users).cumsum())
    anonymous = np.zeros(len(user_ids), np.bool_)
    if "anonymous" in frame:
        anonymous[users[frame["anonymous"].to_numpy()]] = True
    return Dataset(
        user_ids,
        item_ids,
        offsets,
        items[order],
        _part(times, order),
        _untimed_clock(users, order, offsets) if times is None else times[order],
        _part(types, order),
        event_types,
        _or_zeros(frame, "id", np.int64)[order],
        _or_zeros(frame, "origin", np.uint8)[order],
        anonymous,
        Attributes.none(len(item_ids)),
        Attributes.none(len(user_ids)),
        None,
        _part(fresh, order),
        posted_type,
    )


def _or_zeros(frame: pl.DataFrame, name: str, kind: type) -> np.ndarray:
    return frame[name].to_numpy() if name in frame else np.zeros(frame.height, kind)


def require_shared_ids(role: str, table: AttributeTable | None, logged: list[str]) -> None:
    if table is not None and set(table.ids).isdisjoint(logged):
        raise DataError(
            f"No id in the {role} file occurs in the log: it has ids such as {table.ids[:3]}, "
            f"and the log has {logged[:3]}. Check that it is the right file."
        )


def _numbered(column: pl.Series, first: Sequence[str] = ()) -> tuple[list[str], np.ndarray]:
    ids = pl.concat((pl.Series(first, dtype=pl.String), column)).unique(maintain_order=True)
    return ids.to_list(), column.cast(pl.Enum(ids)).to_physical().to_numpy().astype(np.int32)


def _untimed_clock(users: np.ndarray, order: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    grouped_by_user = (np.diff(users) >= 0).all()
    if not grouped_by_user:
        return order
    # Late rows are then merely other users, so recency is the place within a user's own history.
    users = users[order]
    return (order + 1 - offsets[users]) * 1000 // np.diff(offsets)[users]
