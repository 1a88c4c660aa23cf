"""A release in this process, with the methods and the answers of the HTTP client."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rankline_client.messages import (
    Event,
    Id,
    Recommendations,
    ScoredItem,
    Time,
    list_body,
    rank_body,
)
from rankline_contract.errors import RequestError
from rankline_contract.query import DEFAULT_K, Query
from rankline_contract.release import Release
from rankline_server.engines import LocalEngine
from rankline_server.queries import QueryMaker
from rankline_server.schemas import ListRequest, RankRequest, explain

Body = TypeVar("Body", bound=BaseModel)


class Recommender:
    """Made by `rankline.load`."""

    def __init__(self, repository: str | Path) -> None:
        release = Release.live(Path(repository))
        self.release = release.name
        self._pipeline = release.pipeline
        self._queries = QueryMaker(release)
        # A fixed count would also bind any later training in this process.
        self._engine = LocalEngine(release, threads=0)

    def recommend(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = DEFAULT_K,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Retrieve, then rank. `history` is oldest first and replaces the user's stored one."""
        request = _checked(ListRequest, list_body(user_id, history, k, exclude, exclude_seen, time))
        return self._answer(self._pipeline.recommend, self._queries.for_list(request))

    def retrieve(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = DEFAULT_K,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Like `recommend`, with the first stage only."""
        request = _checked(ListRequest, list_body(user_id, history, k, exclude, exclude_seen, time))
        return self._answer(self._pipeline.retrieve, self._queries.for_list(request))

    def rank(
        self,
        candidates: Iterable[Id],
        *,
        user_id: Id | None = None,
        history: Iterable[Id | Event] | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Order `candidates`, with unknown ones last."""
        request = _checked(RankRequest, rank_body(candidates, user_id, history, time))
        return self._answer(self._pipeline.rank, self._queries.for_ranking(request))

    def _answer(self, operation: Any, query: Query) -> Recommendations:
        (answer,) = self._engine.run_now(operation([query]))
        items = tuple(map(ScoredItem, answer.item_ids, answer.scores))
        unknown = tuple(answer.unknown_items)
        return Recommendations(items, self.release, answer.source, unknown, uuid.uuid4().hex)


def _checked(schema: type[Body], body: dict[str, Any]) -> Body:
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        raise RequestError(explain(error)) from None
