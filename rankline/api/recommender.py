"""A release in this process, with the methods and the answers of the HTTP client."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError
from typing_extensions import Unpack

from rankline_client.protocol.lists import Lists, Options
from rankline_client.protocol.messages import Id, Recommendations, as_id, body_of, parse_reply
from rankline_contract.errors import RequestError
from rankline_contract.recommender.baselines import POPULAR
from rankline_contract.recommender.query import Query
from rankline_server.experiments.assignment import text_of
from rankline_server.http.bodies import explain
from rankline_server.http.lists import query_of, refuse_idle_objective, reply_of
from rankline_server.http.placements import apply_placement
from rankline_server.http.schemas import ItemRequest, ListRequest, RankRequest, TrendingRequest

from .in_process import InProcess

if TYPE_CHECKING:
    import polars as pl

_REQUESTS: dict[str, type[BaseModel]] = {
    **dict.fromkeys(("recommend", "retrieve"), ListRequest),
    **dict.fromkeys(("similar", "together"), ItemRequest),
    "rank": RankRequest,
    "trending": TrendingRequest,
}
_USERS_AT_ONCE = 1_024


class Recommender(InProcess, Lists):
    """Made by `rankline.load`."""

    def recommend_many(
        self, user_ids: Iterable[Id] | None = None, **options: Unpack[Options]
    ) -> pl.DataFrame:
        """The rows that `rankline predict` writes, by default for every known user."""
        import polars as pl

        return pl.concat(self.tables(user_ids, body_of(**options)))

    def audience(
        self, item_id: Id, *, k: int = 1_000, user_ids: Iterable[Id] | None = None, **options: Any
    ) -> pl.DataFrame:
        """The `k` users who want an item most. `exclude_seen` leaves out those who have had it."""
        from .tables import audience_table

        if unknown := options.keys() - {"exclude_seen", "time", "objective", "context"}:
            raise RequestError(
                f"An audience takes exclude_seen, time, objective and context, not {min(unknown)}."
            )
        if body_of(k=k)["k"] < 1:
            raise RequestError(f"k must be at least 1, not {k}.")
        request, item_id = self._request("recommend", body_of(**options)), as_id(item_id)
        pipeline = self._loaded.pipeline
        item = pipeline.catalogue.index.get(item_id)
        if item is None or not pipeline.catalogue.available[item]:
            raise RequestError(f"Release {self.release} has no available item {item_id!r}.")

        def scored() -> Iterator[Iterable[tuple[str, float]]]:
            for batch in self._batches(user_ids, request):
                open_to = {
                    user: query
                    for user, query in batch.items()
                    if len(query.history.items) and item not in pipeline.eligible(query).banned
                }
                shares = self._engine.run_now(pipeline.affinity(item, list(open_to.values())))
                yield zip(open_to, shares, strict=True)

        return audience_table(chain.from_iterable(scored()), item_id, k)

    def tables(
        self,
        user_ids: Iterable[Id] | None,
        body: dict[str, Any],
        on_batch: Callable[[dict[str, Query]], None] = lambda _: None,
    ) -> Iterator[pl.DataFrame]:
        """`recommend_many` in parts, of which the first has only the columns."""
        from .tables import ListTable

        if own := body.keys() & {"user_id", "session_id", "history", "cursor"}:
            raise RequestError(f"{min(own)} belongs to one user, so a batch cannot take it.")
        request, loaded = self._request("recommend", body), self._loaded
        # A mistake should show even if there are no users.
        query_of(loaded, request)
        table = ListTable(request, loaded.catalogue)
        yield table.of({})
        for batch in self._batches(user_ids, request):
            answers = self._engine.run_now(loaded.pipeline.recommend(list(batch.values())))
            pairs = zip(batch.items(), answers, strict=True)
            yield table.of({u: reply_of(loaded, table.request, q, a) for (u, q), a in pairs})
            on_batch(batch)

    def user_ids(self) -> list[str]:
        """Those of the release's log who were not erased, then those with only stored events."""
        self._follower.events([])
        logged = self._loaded.snapshot.without(self._loaded.changes.erased).user_ids()
        return list(dict.fromkeys([*logged, *sorted(self._follower.user_ids())]))

    def _request(self, name: str, body: dict[str, Any]) -> Any:
        try:
            request: Any = _REQUESTS[name].model_validate(body)
        except ValidationError as error:
            raise RequestError(explain(error)) from None
        if request.variant is not None:
            raise RequestError("Only a gateway has variants. This is the live release.")
        refuse_idle_objective(request, self._loaded, name)
        if request.placement is not None:
            self._follower.events([])
            apply_placement(request, self._loaded, name)
        return request

    def _batches(self, user_ids: Iterable[Id] | None, request: Any) -> Iterator[dict[str, Query]]:
        given = self.user_ids() if user_ids is None else body_of(user_ids=user_ids)["user_ids"]
        remaining = iter(dict.fromkeys(given))
        while users := list(islice(remaining, _USERS_AT_ONCE)):
            stored = self._follower.events([(user, "") for user in users])
            yield {
                user: query_of(self._loaded, request.model_copy(update={"user_id": user}), events)
                for user, events in zip(users, stored, strict=True)
            }

    def _list(self, name: str, body: dict[str, Any], item_id: str | None = None) -> Recommendations:
        request, loaded = self._request(name, body), self._loaded
        (stored,) = self._follower.events([(text_of(request.user_id), text_of(request.session_id))])
        query = query_of(loaded, request, stored)
        if name == "trending":
            (answer,) = loaded.pipeline.baseline(POPULAR, [query])
        elif item_id is None:
            (answer,) = self._engine.run_now(getattr(loaded.pipeline, name)([query]))
        elif (answer := getattr(loaded.pipeline, name)(item_id, query)) is None:
            raise RequestError(f"Release {self.release} has no item {item_id!r}.")
        reply = reply_of(loaded, request, query, answer) | {"request_id": uuid.uuid4().hex}
        return parse_reply(Recommendations, reply)
