"""Retrieve, filter, build features, rank: the one implementation for evaluation and serving."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..base.arrays import Arrays
from ..base.tensor_calls import MAX_BATCH, RANK, Steps
from ..catalogue.eligibility import Eligible
from ..catalogue.items import NO_ITEMS, Catalogue
from ..errors import ScoreError
from .encoding import encode, user_attributes
from .features import FEATURES, candidate_features
from .query import Answer, Query
from .selection import (
    NO_SCORES,
    Retrieved,
    best_first,
    nearest,
    propose,
    seen_items,
    top_popular,
    top_retrieved,
    with_room,
)
from .settings import Settings

_EVENTS_WORTH_A_CALL = 128
# Where fewer items are eligible, scoring just those is quicker than a shortlist that holds enough.
_LEAST_SHORTLISTED_SHARE = 0.25
FROM_MODEL, FROM_POPULARITY = "model", "popular"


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

    def retrieve(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """The first stage alone."""
        found = yield from shortlists(queries, self.settings, self._least(queries, 0))
        return [
            self._listed(query, *top_retrieved(retrieved, self.eligible(query), query.k))
            if retrieved
            else self._popular(query)
            for query, retrieved in zip(queries, found, strict=True)
        ]

    def recommend(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """Both stages, or the first where the release has no ranker."""
        if not self.settings.has_ranker:
            return (yield from self.retrieve(queries))
        least = self._least(queries, self.settings.candidates)
        found = yield from shortlists(queries, self.settings, least)
        candidates = [self.candidates(*pair) for pair in zip(queries, found, strict=True)]
        scores = yield from self._ranker_scores(queries, found, candidates)
        return [
            self._listed(query, *best_first(items, item_scores, query.k))
            if retrieved
            else self._popular(query)
            for query, retrieved, items, item_scores in zip(
                queries, found, candidates, scores, strict=True
            )
        ]

    def rank(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """Order each query's own candidates, with unknown ones last.

        Those that are excluded, filtered or unavailable are left out. The caller chose them, so
        seen ones stay unless the query itself says otherwise.
        """
        found = yield from shortlists(queries, self.settings)
        looked_up = [self.catalogue.look_up(query.candidates) for query in queries]
        candidates = []
        for query, (items, _) in zip(queries, looked_up, strict=True):
            items = np.unique(items[items >= 0])
            candidates.append(items[self._eligible(query, bool(query.exclude_seen)).keeps(items)])
        ranked = None
        if self.settings.has_ranker:
            ranked = yield from self._ranker_scores(queries, found, candidates)

        answers = []
        for row, (query, retrieved) in enumerate(zip(queries, found, strict=True)):
            items, unknown = candidates[row], looked_up[row][1]
            source, scores = FROM_POPULARITY, self.catalogue.recent_popularity[items]
            if retrieved:
                vectors = self.catalogue.vectors
                own = vectors[items] @ retrieved.user_vector if ranked is None else ranked[row]
                source, scores = FROM_MODEL, _finite(own)
            items, scores = best_first(items, scores, len(items))
            answer = self._answer(query, items, scores.tolist(), source)
            if unknown:
                self._add_unknown(answer, query, unknown)
            answers.append(answer)
        return answers

    def popular(self, queries: Sequence[Query]) -> list[Answer]:
        """The most popular eligible items, with no tensor call."""
        return [self._popular(query) for query in queries]

    def similar(self, item_id: str, query: Query) -> Answer | None:
        """The eligible items whose vectors are nearest to one item's. None if it is unknown."""
        item = self.catalogue.index.get(item_id)
        if item is None:
            return None
        others = self.eligible(query).without(np.array([item], np.int32))
        return self._listed(query, *nearest(self.catalogue.vectors[item], others, query.k))

    def candidates(self, query: Query, retrieved: Retrieved | None) -> np.ndarray:
        """What the ranker is shown for a query, in index order."""
        if retrieved is None:
            return NO_ITEMS
        count = max(self.settings.candidates, query.k)
        return propose(retrieved, query.history.items, self.eligible(query), count)

    def ranker_inputs(self, query: Query, retrieved: Retrieved, items: np.ndarray) -> Arrays:
        """Candidates padded into rows of one width, which lets Triton batch any two requests."""
        settings = self.settings
        rows = -(-len(items) // settings.candidates)
        features = np.zeros((rows * settings.candidates, len(FEATURES)), np.float32)
        features[: len(items)] = candidate_features(
            query, retrieved, items, self.catalogue, settings
        )
        padded = np.zeros(rows * settings.candidates, np.int32)
        padded[: len(items)] = items
        inputs = {
            "features": features.reshape(rows, settings.candidates, -1),
            "items": padded.reshape(rows, -1),
            "user_attributes": user_attributes([query] * rows, settings),
        }
        if "events" in settings.inputs[RANK]:
            inputs |= encode([query] * rows, settings, width=settings.max_length)
        return {name: inputs[name] for name in settings.inputs[RANK]}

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
            if retrieved and len(candidates[row])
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
        return self._eligible(query, self.settings.excludes_seen(query))

    def allowed(self, query: Query) -> np.ndarray:
        """A mask over the whole catalogue, for baselines that score all of it."""
        return self.eligible(query).mask()

    def _eligible(self, query: Query, exclude_seen: bool) -> Eligible:
        catalogue = self.catalogue
        seen = seen_items(query.history, self.settings) if exclude_seen else NO_ITEMS
        matches = catalogue.filters.matches(query.rules) if query.rules else None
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
            if query.rules or catalogue.unavailable_count:
                matches = catalogue.filters.matches(query.rules) if query.rules else None
                share = Eligible(catalogue, NO_ITEMS, matches).share()
                if _LEAST_SHORTLISTED_SHARE <= share < 1:
                    longest = max(longest, math.ceil(with_room(max(query.k, least), share)) + 1)
        return longest

    def _listed(self, query: Query, items: np.ndarray, scores: np.ndarray) -> Answer:
        values = scores.tolist()
        if not math.isfinite(sum(values)):
            raise ScoreError
        return self._answer(query, items, values, FROM_MODEL)

    def _popular(self, query: Query) -> Answer:
        items, scores = top_popular(self.eligible(query), query.k)
        return self._answer(query, items, scores.tolist(), FROM_POPULARITY)

    def _answer(
        self, query: Query, items: np.ndarray, scores: list[float | None], source: str
    ) -> Answer:
        ids = self.catalogue.ids
        unknown = list(query.history.unknown_items)
        if query.exclude:
            unknown = list(dict.fromkeys(unknown + self.catalogue.look_up(query.exclude)[1]))
        return Answer([ids[item] for item in items.tolist()], scores, source, unknown)

    def _add_unknown(self, answer: Answer, query: Query, unknown: list[str]) -> None:
        answer.unknown_items = list(dict.fromkeys([*answer.unknown_items, *unknown]))
        # Nothing shows that an unknown item passes a filter.
        if not query.rules:
            catalogue = self.catalogue
            barred = set(query.exclude), catalogue.unavailable_ids, catalogue.withdrawn_ids
            kept = [id_ for id_ in unknown if not any(id_ in ids for ids in barred)]
            answer.item_ids += kept
            answer.scores += [None] * len(kept)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ScoreError
    return values


def join(parts: Sequence[Arrays]) -> Arrays:
    """Concatenate batches along their first axis."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
