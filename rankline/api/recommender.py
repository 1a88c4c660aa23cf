"""A release in this process, with the methods and the answers of the HTTP client."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rankline_client.protocol.messages import (
    Attributes,
    Event,
    Filter,
    Id,
    Recommendations,
    ScoredItem,
    Time,
    as_id,
    list_body,
    rank_body,
    similar_body,
)
from rankline_contract.errors import RequestError
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.baselines import POPULAR
from rankline_contract.recommender.query import DEFAULT_K, Answer
from rankline_server.engines.engine import LocalEngine
from rankline_server.http.bodies import Body, explain
from rankline_server.http.queries import query_of
from rankline_server.http.schemas import (
    ListRequest,
    RankRequest,
    Rules,
    SimilarRequest,
    TrendingRequest,
)
from rankline_server.loading.release import LoadedRelease


class Recommender:
    """Made by `rankline.load`."""

    def __init__(self, repository: str | Path) -> None:
        release = Release.live(Path(repository))
        self.release, self._pipeline = release.name, release.pipeline
        # A fixed count would also bind any later training in this process.
        self._engine = LocalEngine(release, threads=0)
        self._loaded = LoadedRelease(release, self._engine)

    def recommend(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = DEFAULT_K,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
    ) -> Recommendations:
        """Retrieve, then rank. `history` is oldest first and replaces the user's stored one."""
        body = list_body(user_id, history, k, exclude, exclude_seen, time, filter, attributes)
        return self._run(self._pipeline.recommend, _checked(ListRequest, body))

    def retrieve(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = DEFAULT_K,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
    ) -> Recommendations:
        """Like `recommend`, with the first stage only."""
        body = list_body(user_id, history, k, exclude, exclude_seen, time, filter, attributes)
        return self._run(self._pipeline.retrieve, _checked(ListRequest, body))

    def rank(
        self,
        candidates: Iterable[Id],
        *,
        user_id: Id | None = None,
        history: Iterable[Id | Event] | None = None,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
    ) -> Recommendations:
        """Order the eligible `candidates`, with unknown ones last."""
        rules = exclude, exclude_seen, filter, attributes
        request = _checked(RankRequest, rank_body(candidates, user_id, history, time, *rules))
        return self._run(self._pipeline.rank, request)

    def similar(
        self,
        item_id: Id,
        *,
        k: int = DEFAULT_K,
        exclude: Iterable[Id] = (),
        filter: Filter | None = None,
        attributes: Attributes = False,
    ) -> Recommendations:
        """The items most like this one."""
        request = _checked(SimilarRequest, similar_body(k, exclude, filter, attributes))
        self._loaded.refresh()
        answer = self._pipeline.similar(as_id(item_id), query_of(self._loaded, request))
        if answer is None:
            raise RequestError(f"Release {self.release} has no item {as_id(item_id)!r}.")
        return self._reply(answer, request)

    def trending(
        self,
        *,
        k: int = DEFAULT_K,
        exclude: Iterable[Id] = (),
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
    ) -> Recommendations:
        """The items with the most visitors lately, as of the end of the release's log."""
        body = list_body(None, None, k, exclude, None, time, filter, attributes)
        request = _checked(TrendingRequest, body)
        self._loaded.refresh()
        (answer,) = self._pipeline.baseline(POPULAR, [query_of(self._loaded, request)])
        return self._reply(answer, request)

    def _run(self, operation: Any, request: Rules) -> Recommendations:
        self._loaded.refresh()
        (answer,) = self._engine.run_now(operation([query_of(self._loaded, request)]))
        return self._reply(answer, request)

    def _reply(self, answer: Answer, request: Rules) -> Recommendations:
        fields: list[Iterable[Any]] = [answer.item_ids, answer.scores]
        if request.attributes:
            names = None if request.attributes is True else request.attributes
            describe = self._pipeline.catalogue.attributes_of
            fields.append([describe(item_id, names) for item_id in answer.item_ids])
        items, unknown = tuple(map(ScoredItem, *fields)), tuple(answer.unknown_items)
        return Recommendations(items, self.release, answer.source, unknown, uuid.uuid4().hex)


def _checked(schema: type[Body], body: dict[str, Any]) -> Body:
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        raise RequestError(explain(error)) from None
