"""The two model stages: what each is given, and the tensor calls that they yield."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..base.arrays import Arrays
from ..base.tensor_calls import MAX_BATCH, RANK, Steps
from ..catalogue.eligibility import Eligible
from ..catalogue.items import NO_ITEMS, Catalogue
from ..catalogue.trends import Trends
from ..errors import ScoreError
from .encoding import encode, user_attributes
from .features import IS_NEW, PAIRS_AT, candidate_features
from .query import Query
from .selection import (
    NO_SCORES,
    Retrieved,
    propose,
    seen_items,
    with_room,
)
from .settings import Settings

_EVENTS_WORTH_A_CALL = 128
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
        items, scores = outputs.get("items"), finite(outputs.get("scores", NO_SCORES))
        vectors = finite(outputs["user_vector"])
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


class Stages:
    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.settings = settings
        self.catalogue = catalogue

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
        flat, start = finite(join(outputs)["scores"].reshape(-1)), 0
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


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ScoreError
    return values


def join(parts: Sequence[Arrays]) -> Arrays:
    """Concatenate batches along their first axis."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
