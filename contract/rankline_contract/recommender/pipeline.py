"""Retrieve, filter, build features, rank, apply rules: the one way to evaluate and to serve."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..base.arrays import Arrays
from ..base.tensor_calls import MAX_BATCH, RANK, Steps
from ..catalogue.eligibility import Eligible
from ..catalogue.filters import Matches
from ..catalogue.items import NO_ITEMS, Catalogue
from ..catalogue.pairs import Related
from ..catalogue.trends import Trends
from ..errors import ScoreError
from . import by_item
from .baselines import BASELINES, POPULAR, TRANSITIONS
from .encoding import encode, user_attributes
from .features import IS_NEW, PAIRS_AT, candidate_features
from .list_rules import arrange
from .order import FROM_MODEL, Best, Order, scoring
from .query import Answer, Query
from .reasons import UNKNOWN, reasons
from .selection import (
    NO_SCORES,
    Retrieved,
    best_first,
    propose,
    seen_items,
    top_by_baseline,
    top_retrieved,
    with_room,
)
from .settings import Settings

_EVENTS_WORTH_A_CALL = 128
_PLACES = 200
# Where fewer items are eligible, scoring just those is quicker than a shortlist that holds enough.
_LEAST_SHORTLISTED_SHARE = 0.25


def shortlists(
    queries: Sequence[Query], settings: Settings, least: int = 0
) -> Steps[list[Retrieved | None]]:
    """Retrieval's output for each query, `least` items or more; None where the history is empty."""
    found: list[Retrieved | None] = [None] * len(queries)
    stage = settings.first_stage
    for rows in _by_length([min(len(q.history.items), settings.max_length) for q in queries]):
        batch = [queries[row] for row in rows]
        inputs = encode(batch, settings, least)
        if "user_attributes" in settings.inputs[stage]:
            inputs["user_attributes"] = user_attributes(batch, settings)
        outputs = yield stage, inputs
        items, scores = outputs.get("items"), _finite(outputs.get("scores", NO_SCORES))
        vectors = _finite(outputs["user_vector"])
        for place, row in enumerate(rows):
            if items is None:
                found[row] = Retrieved(NO_ITEMS, NO_SCORES, vectors[place])
            else:
                found[row] = Retrieved(items[place], scores[place], vectors[place])
    return found


def _by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Group the rows that are not empty, so that padding never costs more than another call."""
    groups: list[list[int]] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if not lengths[row]:
            break
        padding += lengths[groups[-1][0]] - lengths[row] if groups else 0
        if not groups or padding > _EVENTS_WORTH_A_CALL or len(groups[-1]) == MAX_BATCH:
            groups.append([])
            padding = 0
        groups[-1].append(row)
    return groups


class Pipeline:
    """A score that is not finite raises ScoreError. Nothing else fails for one query's sake."""

    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.settings = settings
        self.catalogue = catalogue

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
        candidates = [self.candidates(*pair) for pair in zip(queries, found, strict=True)]
        scores = yield from self._ranker_scores(queries, found, candidates)
        orders = map(self._ranker_order, queries, found, candidates, scores)
        return list(map(self._finish, queries, orders))

    def rank(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """Order each query's own candidates, with unknown ones last.

        Those that are excluded, filtered or unavailable are left out. The caller chose them, so
        seen ones stay unless the query itself says otherwise.
        """
        baseline = self.settings.baseline
        queries = [replace(query, exclude_seen=bool(query.exclude_seen)) for query in queries]
        found = [None] * len(queries) if baseline else (yield from self.first_stage(queries))
        looked_up = [self.catalogue.look_up(query.candidates) for query in queries]
        candidates = []
        for query, (items, _) in zip(queries, looked_up, strict=True):
            items = np.unique(items[items >= 0])
            candidates.append(items[self.eligible(query).keeps(items)])
            query.k = len(candidates[-1])
        ranked = yield from self._ranker_scores(queries, found, candidates)

        answers = []
        for row, (query, retrieved) in enumerate(zip(queries, found, strict=True)):
            items, unknown, source = candidates[row], looked_up[row][1], FROM_MODEL
            if retrieved is None:
                source = baseline if baseline and len(query.history.items) else POPULAR
                trends = self.trends(query)
                own, own_scores = BASELINES[source](query.history, trends, self.catalogue.pairs)
                scores = trends.scores[items]
                scores[np.isin(items, own)] = own_scores[np.isin(own, items)]
            elif self.settings.has_ranker:
                scores = ranked[row]
            else:
                scores = _finite(self.catalogue.cosines(items, retrieved.user_vector))
            related = retrieved.related if retrieved else self._pairs_of(source, query)
            order = Order(*best_first(items, scores, len(items)), None, source, related)
            answer = self._finish(query, order)
            if unknown:
                self._add_unknown(answer, query, unknown)
            answers.append(answer)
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
        only = np.array([item], np.int32)
        if self.settings.baseline or not self.settings.has_ranker:
            orders = yield from self._retrieval_orders([replace(q, k=_PLACES) for q in queries])
            alone = Eligible(
                self.catalogue, NO_ITEMS, Matches(np.arange(len(self.catalogue.available)) == item)
            )
            return [1 / order.place_of(alone) for order in orders]
        found = yield from self.first_stage(queries, self._least(queries, self.settings.candidates))
        lists = [
            np.union1d(self.candidates(*pair), only) for pair in zip(queries, found, strict=True)
        ]
        shares = []
        for items, scores in zip(
            lists, (yield from self._ranker_scores(queries, found, lists)), strict=True
        ):
            weights = np.exp(scores - scores.max(initial=-np.inf))
            shares.append(float(weights[items == item][0] / weights.sum()) if len(scores) else 0.0)
        return shares

    def _retrieval_orders(self, queries: Sequence[Query]) -> Steps[list[Order]]:
        if name := self.settings.baseline:
            return [self._baseline_order(name, query) for query in queries]
        found = yield from self._retrieved(queries, self._least(queries, 0))
        return list(map(self._retrieval_order, queries, found))

    def _retrieval_order(self, query: Query, retrieved: Retrieved | None) -> Order:
        if not (retrieved and retrieved.answered):
            return self._baseline_order(POPULAR, query)
        best = partial(top_retrieved, retrieved)
        return Order(*best(self.eligible(query), query.depth), best)

    def _ranker_order(
        self, query: Query, retrieved: Retrieved | None, items: np.ndarray, scores: np.ndarray
    ) -> Order:
        if retrieved is None:
            return self._baseline_order(POPULAR, query)
        if query.rules is None and query.basket is None:
            return Order(*best_first(items, scores, query.k), None, related=retrieved.related)
        items, scores = best_first(items, scores, len(items))
        rest = (
            partial(top_retrieved, retrieved)
            if retrieved.answered
            else self._baseline(POPULAR, query)
        )
        return Order(items, scores, scoring(rest, scores.min(initial=0)), related=retrieved.related)

    def _baseline_order(self, name: str, query: Query) -> Order:
        name = name if len(query.history.items) else POPULAR
        best = self._baseline(name, query)
        return Order(
            *best(self.eligible(query), query.depth), best, name, self._pairs_of(name, query)
        )

    def _baseline(self, name: str, query: Query) -> Best:
        trends = self.trends(query)
        return partial(
            top_by_baseline, BASELINES[name](query.history, trends, self.catalogue.pairs), trends
        )

    def _pairs_of(self, baseline: str, query: Query) -> Related | None:
        pairs, history = self.catalogue.pairs, query.history
        if pairs and baseline == TRANSITIONS and query.explain:
            return pairs.related(history.items, history.times)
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
        answer.has_more = page is not None and page.has_more
        if query.explain:
            types, trends = self.settings.event_types, self.trends(query)
            answer.reasons = reasons(items, order, page, history, types, trends, catalogue)
        return answer

    def first_stage(
        self, queries: Sequence[Query], least: int = 0
    ) -> Steps[list[Retrieved | None]]:
        """What the ranker's inputs are made from. None where the models have nothing to go on."""
        found, pairs = (yield from self._retrieved(queries, least)), self.catalogue.pairs
        if pairs and self.settings.has_ranker and self.settings.features > PAIRS_AT:
            for query, retrieved in zip(queries, found, strict=True):
                if retrieved and retrieved.answered:
                    retrieved.related = pairs.related(query.history.items, query.history.times)
        return found

    def _retrieved(self, queries: Sequence[Query], least: int) -> Steps[list[Retrieved | None]]:
        settings = self.settings
        if self.catalogue.unlearned is None:
            return (yield from shortlists(queries, settings, least))
        found = yield from shortlists(list(map(self._learned_part, queries)), settings, least)
        if (
            not settings.has_ranker
            or settings.features <= IS_NEW
            or "events" in settings.inputs[RANK]
        ):
            return found
        vector = np.zeros(self.catalogue.vectors.shape[1], np.float32)
        unanswered = Retrieved(NO_ITEMS, NO_SCORES, vector, answered=False)
        return [
            retrieved or (unanswered if len(query.history.items) else None)
            for query, retrieved in zip(queries, found, strict=True)
        ]

    def candidates(self, query: Query, retrieved: Retrieved | None) -> np.ndarray:
        """What the ranker is shown for a query, in index order."""
        if retrieved is None:
            return NO_ITEMS
        count, eligible = max(self.settings.candidates, query.reach), self.eligible(query)
        trends, trending = self.trends(query), self.settings.trending
        return propose(retrieved, query.history.items, eligible, count, trends, trending)

    def ranker_inputs(self, query: Query, retrieved: Retrieved, items: np.ndarray) -> Arrays:
        """Candidates padded into rows of one width, which lets Triton batch any two requests."""
        settings, catalogue = self.settings, self.catalogue
        rows = -(-len(items) // settings.candidates)
        features = np.zeros((rows * settings.candidates, settings.features), np.float32)
        features[: len(items)] = candidate_features(query, retrieved, items, catalogue, settings)
        padded = np.zeros(rows * settings.candidates, np.int32)
        padded[: len(items)] = items
        if catalogue.unlearned is not None:
            # The ranker has no row for them. The feature `is_new` tells them from the first item.
            padded[catalogue.unlearned.take(padded)] = 0
        inputs = {
            "features": features.reshape(rows, settings.candidates, -1),
            "items": padded.reshape(rows, -1),
            "user_attributes": user_attributes([query] * rows, settings),
        }
        if "events" in settings.inputs[RANK]:
            inputs |= encode(
                [self._learned_part(query)] * rows, settings, width=settings.max_length
            )
        return {name: inputs[name] for name in settings.inputs[RANK]}

    def _learned_part(self, query: Query) -> Query:
        unlearned = self.catalogue.unlearned
        if unlearned is None or not (is_new := unlearned.take(query.history.items)).any():
            return query
        return replace(query, history=query.history.part(~is_new))

    def trends(self, query: Query) -> Trends:
        return self.catalogue.trends_at(self.settings.moment(query))

    def _ranker_scores(
        self,
        queries: Sequence[Query],
        found: Sequence[Retrieved | None],
        candidates: Sequence[np.ndarray],
    ) -> Steps[list[np.ndarray]]:
        scores = [NO_SCORES] * len(queries)
        parts = {
            row: self.ranker_inputs(queries[row], retrieved, candidates[row])
            for row, retrieved in enumerate(found)
            if retrieved and len(candidates[row]) and self.settings.has_ranker
        }
        if not parts:
            return scores
        inputs = join(list(parts.values()))
        outputs = []
        for start in range(0, len(inputs["items"]), MAX_BATCH):
            batch = {name: array[start : start + MAX_BATCH] for name, array in inputs.items()}
            outputs.append((yield RANK, batch))
        flat, start = _finite(join(outputs)["scores"].reshape(-1)), 0
        for row, part in parts.items():
            scores[row] = flat[start : start + len(candidates[row])]
            start += part["items"].size
        return scores

    def eligible(self, query: Query) -> Eligible:
        catalogue, settings = self.catalogue, self.settings
        seen = seen_items(query.history, settings) if settings.excludes_seen(query) else NO_ITEMS
        matches = catalogue.filters.matches(query.filter) if query.filter else None
        eligible = Eligible(catalogue, seen, matches)
        if len(query.history.disliked):
            eligible = eligible.without(query.history.disliked)
        if not query.exclude:
            return eligible
        excluded, _ = catalogue.look_up(query.exclude)
        return eligible.without(excluded[excluded >= 0])

    def _least(self, queries: Sequence[Query], least: int) -> int:
        """Lengthen the shortlists for filtered and unavailable items, which the model can't see."""
        catalogue, longest = self.catalogue, least
        for query in queries:
            # A ranker's candidates are enough to apply rules to.
            wanted = max(query.reach, least) if least else query.depth
            if wanted > query.k:
                longest = max(longest, wanted)
            if query.filter or catalogue.unavailable_count:
                matches = catalogue.filters.matches(query.filter) if query.filter else None
                share = Eligible(catalogue, NO_ITEMS, matches).share()
                if _LEAST_SHORTLISTED_SHARE <= share < 1:
                    longest = max(longest, math.ceil(with_room(wanted, share)) + 1)
        return longest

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


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ScoreError
    return values


def join(parts: Sequence[Arrays]) -> Arrays:
    """Concatenate batches along their first axis."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
