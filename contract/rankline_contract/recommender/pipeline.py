"""Every kind of list, from its stages to its rules: the one way to evaluate and to serve."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..base.tensor_calls import Steps
from ..catalogue.eligibility import Eligible
from ..catalogue.filters import Matches
from ..catalogue.items import NO_ITEMS
from ..catalogue.pairs import Related
from ..errors import ScoreError
from . import by_item
from .baselines import BASELINES, POPULAR, TRANSITIONS
from .list_rules import arrange
from .order import Best, Order, Scored, scoring
from .query import Answer, Query
from .reasons import UNKNOWN, reasons
from .selection import (
    Retrieved,
    best_first,
    seen_items,
    top_by_baseline,
    top_retrieved,
)
from .stages import Stages, finite

_PLACES = 200


class Pipeline(Stages):
    """A score that is not finite raises ScoreError. Nothing else fails for one query's sake."""

    def models_alone(self) -> Pipeline:
        """Without the baseline that may answer in their place."""
        return Pipeline(replace(self.settings, baseline=None), self.catalogue)

    def retrieve(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """The first stage alone."""
        return list(map(self._finish, queries, (yield from self._retrieval_orders(queries))))

    def recommend(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """Both stages, or the first where the release has no ranker."""
        if self.settings.baseline or not self.settings.has_ranker:
            return (yield from self.retrieve(queries))
        found = yield from self.first_stage(queries, self._least(queries, self.settings.candidates))
        ranked = yield from self._ranked(queries, found, self.candidates)
        orders = map(self._ranker_order, queries, found, ranked)
        return list(map(self._finish, queries, orders))

    def rank(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """Order each query's own candidates, with unknown ones last.

        Those that are excluded, filtered or unavailable are left out. The caller chose them, so
        seen ones stay unless the query itself says otherwise.
        """
        queries = [replace(query, exclude_seen=bool(query.exclude_seen)) for query in queries]
        looked_up = [self.catalogue.look_up(query.candidates) for query in queries]
        candidates = []
        for query, (items, _) in zip(queries, looked_up, strict=True):
            items = np.unique(items[items >= 0])
            candidates.append(items[self.eligible(query).keeps(items)])
            query.k = len(candidates[-1])
        answers = list(map(self._finish, queries, (yield from self._orders(queries, candidates))))
        for answer, query, (_, unknown) in zip(answers, queries, looked_up, strict=True):
            if unknown:
                self._add_unknown(answer, query, unknown)
        return answers

    def baseline(self, name: str, queries: Sequence[Query]) -> list[Answer]:
        """With no tensor call."""
        return [self._finish(query, self._baseline_order(name, query)) for query in queries]

    def similar(self, item_id: str, query: Query) -> Answer | None:
        """None if the item is unknown."""
        return self._by_item(by_item.similar, item_id, query)

    def together(self, item_id: str, query: Query) -> Answer | None:
        """What is bought with it. None if the item is unknown."""
        return self._by_item(by_item.together, item_id, query)

    def affinity(self, item: int, queries: Sequence[Query]) -> Steps[list[float]]:
        """How much each user wants an eligible item, on one scale for all users.

        A model's scores compare only within one list. So this is the item's share of the ranker's
        softmax, or with no ranker one over its place in the user's own list.
        """
        if self.settings.baseline or not self.settings.has_ranker:
            orders = yield from self._retrieval_orders([replace(q, k=_PLACES) for q in queries])
            only = Matches(np.arange(len(self.catalogue.available)) == item)
            return [
                1 / order.place_of(Eligible(self.catalogue, NO_ITEMS, only)) for order in orders
            ]
        found = yield from self.first_stage(queries, self._least(queries, self.settings.candidates))
        ranked = yield from self._ranked(
            queries, found, lambda batch: [np.union1d(own, item) for own in self.candidates(batch)]
        )
        shares = []
        for items, scores in ranked:
            weights = np.exp(scores - scores.max(initial=-np.inf))
            shares.append(float(weights[items == item][0] / weights.sum()) if len(scores) else 0.0)
        return shares

    def _orders(
        self, queries: Sequence[Query], candidates: Sequence[np.ndarray]
    ) -> Steps[list[Order]]:
        """Of the callers' own candidates."""
        baseline = self.settings.baseline
        found = [None] * len(queries) if baseline else (yield from self.first_stage(queries))
        ranked = yield from self._ranked(
            queries,
            found if self.settings.has_ranker else [],
            lambda batch: [candidates[place] for place in batch.places],
        )
        orders = []
        for query, retrieved, items, (_, scores) in zip(
            queries, found, candidates, ranked, strict=True
        ):
            if retrieved is None:
                source = baseline if baseline and len(query.history.items) else POPULAR
                trends = self.trends(query)
                own, own_scores = BASELINES[source](query.history, trends, self.catalogue.pairs)
                scores = trends.scores[items]
                scores[np.isin(items, own)] = own_scores[np.isin(own, items)]
                related = self._pairs_of(source, query)
                orders.append(Order(*best_first(items, scores, len(items)), None, source, related))
                continue
            if not self.settings.has_ranker:
                scores = finite(self.catalogue.cosines(items, retrieved.user_vector))
            orders.append(order_of(retrieved, best_first(items, scores, len(items)), None))
        return orders

    def _retrieval_orders(self, queries: Sequence[Query]) -> Steps[list[Order]]:
        if name := self.settings.baseline:
            return [self._baseline_order(name, query) for query in queries]
        found = yield from self._retrieved(queries, self._least(queries, 0))
        return list(map(self._retrieval_order, queries, found))

    def _retrieval_order(self, query: Query, retrieved: Retrieved | None) -> Order:
        if not (retrieved and retrieved.answered):
            return self._baseline_order(POPULAR, query)
        best = partial(top_retrieved, retrieved)
        return order_of(retrieved, best(self.eligible(query), query.depth), best)

    def _ranker_order(self, query: Query, retrieved: Retrieved | None, ranked: Scored) -> Order:
        if retrieved is None:
            return self._baseline_order(POPULAR, query)
        return self._rescored(query, retrieved, *ranked)

    def _rescored(
        self, query: Query, retrieved: Retrieved | None, items: np.ndarray, scores: np.ndarray
    ) -> Order:
        """Candidates by a second stage's scores. Past them, the first stage's order goes on."""
        if query.rules is None and query.basket is None:
            return order_of(retrieved, best_first(items, scores, query.k), None)
        if retrieved and retrieved.answered:
            rest: Best = partial(top_retrieved, retrieved)
        else:
            rest = self._baseline(POPULAR, query)
        scored = best_first(items, scores, len(items))
        return order_of(retrieved, scored, scoring(rest, scores.min(initial=0)))

    def _baseline_order(self, name: str, query: Query) -> Order:
        name = name if len(query.history.items) else POPULAR
        best, related = self._baseline(name, query), self._pairs_of(name, query)
        return Order(*best(self.eligible(query), query.depth), best, name, related)

    def _baseline(self, name: str, query: Query) -> Best:
        trends = self.trends(query)
        own = BASELINES[name](query.history, trends, self.catalogue.pairs)
        return partial(top_by_baseline, own, trends)

    def _pairs_of(self, baseline: str, query: Query) -> Related | None:
        pairs, history = self.catalogue.pairs, query.history
        if pairs and baseline == TRANSITIONS and query.explain:
            return pairs.related([history])
        return None

    def _by_item(
        self, source: Callable[[int, Eligible, int], Order | None], item_id: str, query: Query
    ) -> Answer | None:
        if (item := self.catalogue.index.get(item_id)) is None:
            return None
        query = replace(query, exclude=[*query.exclude, item_id])
        order = source(item, self.eligible(query), query.depth)
        return self._finish(query, order or self._baseline_order(POPULAR, query))

    def _finish(self, query: Query, order: Order) -> Answer:
        """The last step of every list."""
        catalogue, history, page = self.catalogue, query.history, None
        if not math.isfinite(order.scores.sum()):
            raise ScoreError
        if query.basket is not None:
            order = by_item.with_basket(order, query.basket, self.eligible(query))
        if query.rules is None:
            items, scores = order.items[: query.k].tolist(), order.scores[: query.k].tolist()
        else:
            seen = seen_items(history, self.settings)
            page = arrange(order, query.rules, query.k, self.eligible(query), seen)
            items, scores = page.items, page.scores
        ids, unknown = catalogue.ids, list(history.unknown_items)
        if query.exclude:
            unknown = list(dict.fromkeys(unknown + catalogue.look_up(query.exclude)[1]))
        answer = Answer([ids[item] for item in items], scores, order.source, unknown)
        answer.has_more, answer.user_vector = page is not None and page.has_more, order.user_vector
        if query.explain:
            types, trends = self.settings.event_types, self.trends(query)
            answer.reasons = reasons(items, order, page, history, types, trends, catalogue)
        return answer

    def _add_unknown(self, answer: Answer, query: Query, unknown: list[str]) -> None:
        answer.unknown_items = list(dict.fromkeys([*answer.unknown_items, *unknown]))
        # Nothing shows that an unknown item passes a filter.
        if not query.filter:
            catalogue = self.catalogue
            barred = set(query.exclude), catalogue.unavailable_ids, catalogue.withdrawn_ids
            kept = [id_ for id_ in unknown if not any(id_ in ids for ids in barred)]
            answer.item_ids += kept
            answer.scores += [None] * len(kept)
            if answer.reasons is not None:
                answer.reasons += [{"kind": UNKNOWN} for _ in kept]


def order_of(retrieved: Retrieved | None, scored: Scored, best: Best | None) -> Order:
    if retrieved is None:
        return Order(*scored, best)
    return Order(*scored, best, related=retrieved.related, user_vector=retrieved.vector)
