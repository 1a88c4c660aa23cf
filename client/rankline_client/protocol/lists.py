"""The methods that ask for a list, for the HTTP clients and for a release in this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from typing_extensions import Unpack

from .messages import Attributes, Event, Filter, Id, Recommendations, Time, as_id, body_of


class Options(TypedDict, total=False):
    """The fields of a request. A route refuses one that it has no use for."""

    session_id: Id | None
    history: Iterable[Id | Event] | None
    """Oldest first. It replaces the user's stored history."""
    k: int | None
    exclude: Iterable[Id] | None
    exclude_seen: bool | None
    filter: Filter | None
    attributes: Attributes | None
    titles: bool | None
    explain: bool | None
    basket: Iterable[Id] | None
    boost: Sequence[Mapping[str, Any]] | None
    """Each has a `filter` and a `factor`."""
    pin: Sequence[Mapping[str, Any]] | None
    """Each has an `id` and a `position`."""
    max_per: Mapping[str, int] | None
    max_seen: int | None
    diversity: float | None
    objective: Mapping[str, Any] | None
    """For each label of a click model, a weight, or a `weight` and an attribute as `times`."""
    context: Mapping[str, Any] | None
    cursor: str | None
    placement: str | None
    time: Time | None
    variant: str | None


class Lists:
    def recommend(self, user_id: Id | None = None, **options: Unpack[Options]) -> Recommendations:
        """Retrieve, then rank."""
        return self._list("recommend", body_of(user_id=user_id, **options))

    def retrieve(self, user_id: Id | None = None, **options: Unpack[Options]) -> Recommendations:
        """Like `recommend`, with the first stage only."""
        return self._list("retrieve", body_of(user_id=user_id, **options))

    def rank(
        self, candidates: Iterable[Id], *, user_id: Id | None = None, **options: Unpack[Options]
    ) -> Recommendations:
        """Order the eligible `candidates`. Unknown ones come last, with no score."""
        return self._list("rank", body_of(user_id=user_id, candidates=candidates, **options))

    def similar(
        self, item_id: Id, *, user_id: Id | None = None, **options: Unpack[Options]
    ) -> Recommendations:
        """The items most like this one. An unknown item is an error."""
        return self._list("similar", body_of(user_id=user_id, **options), as_id(item_id))

    def together(
        self, item_id: Id, *, user_id: Id | None = None, **options: Unpack[Options]
    ) -> Recommendations:
        """What is bought with this one. An unknown item is an error."""
        return self._list("together", body_of(user_id=user_id, **options), as_id(item_id))

    def trending(self, *, user_id: Id | None = None, **options: Unpack[Options]) -> Recommendations:
        """The items with the most visitors lately."""
        return self._list("trending", body_of(user_id=user_id, **options))

    def _list(self, name: str, body: dict[str, Any], item_id: str | None = None) -> Recommendations:
        raise NotImplementedError
