"""The two model stages: what each is given, and the tensor calls that they yield."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..base.arrays import Arrays
from ..base.tensor_calls import MAX_BATCH, RANK, Steps
from ..catalogue.eligibility import Eligible
from ..catalogue.items import NO_ITEMS, Catalogue
from ..catalogue.pairs import Pairs
from ..catalogue.trends import Trends
from ..errors import ScoreError
from .batch import Batch, batches
from .encoding import EncodedHistory, encode, encode_history, padded, user_attributes
from .features import IS_NEW, PAIRS_AT, candidate_features
from .order import Scored
from .query import Query
from .selection import (
    NO_SCORES,
    Retrieved,
    propose,
    seen_items,
    with_room,
)
from .settings import Settings
from .user_cache import UserCache, key_of

_EVENTS_WORTH_A_CALL = 128
# Where fewer items are eligible, scoring just those is quicker than a shortlist that holds enough.
_LEAST_SHORTLISTED_SHARE = 0.25


class _Uncached(NamedTuple):
    """A history for the model to encode, and the places of the queries that have it."""

    history: EncodedHistory
    key: bytes
    places: list[int]


def shortlists(
    queries: Sequence[Query], settings: Settings, least: int = 0, cache: UserCache | None = None
) -> Steps[list[Retrieved | None]]:
    """Retrieval's output for each query, `least` items or more; None where the history is empty."""
    found, uncached = _look_up(queries, settings, least, cache)
    stage = settings.first_stage
    for group in _by_length([len(each.history.events) for each in uncached]):
        batch = [uncached[row] for row in group]
        inputs = padded([each.history for each in batch])
        if "user_attributes" in settings.inputs[stage]:
            asking = [queries[each.places[0]] for each in batch]
            inputs["user_attributes"] = user_attributes(asking, settings)
        outputs = yield stage, inputs
        items = outputs.get("items", [NO_ITEMS] * len(batch))
        scores = finite(outputs["scores"]) if "scores" in outputs else [NO_SCORES] * len(batch)
        answers = zip(items, scores, finite(outputs["user_vector"]), strict=True)
        for each, answer in zip(batch, answers, strict=True):
            for place in each.places:
                found[place] = Retrieved(*answer)
            if cache is not None:
                cache.put(each.key, Retrieved(*answer), each.history.wanted)
    return found


def _look_up(
    queries: Sequence[Query], settings: Settings, least: int, cache: UserCache | None
) -> tuple[list[Retrieved | None], list[_Uncached]]:
    """Queries that wait together are often for one page, so those with one key share an entry."""
    found: list[Retrieved | None] = [None] * len(queries)
    uncached: dict[bytes, _Uncached] = {}
    reads_user = "user_attributes" in settings.inputs[settings.first_stage]
    for place, query in enumerate(queries):
        if not len(query.history.items):
            continue
        history = encode_history(query, settings, least)
        if cache is None:
            key = b"%d" % place
        else:
            user = user_attributes([query], settings).tobytes() if reads_user else b""
            key = key_of(history, user)
            found[place] = cache.get(key)
        if found[place] is None:
            uncached.setdefault(key, _Uncached(history, key, [])).places.append(place)
    return found, list(uncached.values())


def _by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Group the rows, so that padding never costs more than another call."""
    groups: list[list[int]] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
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
        self.cache: UserCache | None = None

    def first_stage(
        self, queries: Sequence[Query], least: int = 0
    ) -> Steps[list[Retrieved | None]]:
        """What the ranker's inputs are made from. None where the models have nothing to go on."""
        found = yield from self._retrieved(queries, least)
        for query, retrieved in zip(queries, found, strict=True):
            if query.explain and self._pairs and retrieved and retrieved.answered:
                retrieved.related = self._pairs.related([query.history])
        return found

    @property
    def _pairs(self) -> Pairs | None:
        """Where the ranker reads them."""
        is_read = self.settings.has_ranker and self.settings.features > PAIRS_AT
        return self.catalogue.pairs if is_read else None

    def _retrieved(self, queries: Sequence[Query], least: int) -> Steps[list[Retrieved | None]]:
        settings = self.settings
        if self.catalogue.unlearned is None:
            return (yield from shortlists(queries, settings, least, self.cache))
        learned = list(map(self._learned_part, queries))
        found = yield from shortlists(learned, settings, least, self.cache)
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

    def batches(
        self, queries: Sequence[Query], found: Sequence[Retrieved | None]
    ) -> Iterator[Batch]:
        return batches(queries, found, self.catalogue, self._pairs)

    def candidates(self, batch: Batch) -> list[np.ndarray]:
        """What the ranker is shown for each query, in index order."""
        least, trending = self.settings.candidates, self.settings.trending
        rows = zip(batch.queries, batch.found, batch.own(), batch.paired(), strict=True)
        return [
            propose(
                found, own, paired, self.eligible(q), max(least, q.reach), self.trends(q), trending
            )
            for q, found, own, paired in rows
        ]

    def ranker_inputs(self, batch: Batch, lists: Sequence[np.ndarray]) -> Arrays:
        """Each list padded into rows of one width, which lets Triton batch any two requests."""
        settings, catalogue, width = self.settings, self.catalogue, self.settings.candidates
        features, items = (
            candidate_features(batch, lists, catalogue, settings),
            np.concatenate(lists),
        )
        lengths = np.array(list(map(len, lists)))
        if (room := -lengths % width).any():
            ends = lengths.cumsum().repeat(room)
            features, items = np.insert(features, ends, 0, axis=0), np.insert(items, ends, 0)
        if catalogue.unlearned is not None:
            # The ranker has no row for them. The feature `is_new` tells them from the first item.
            items = items * ~catalogue.unlearned.take(items)
        rows = zip(batch.queries, ((lengths + room) // width).tolist(), strict=True)
        asking = [query for query, count in rows for _ in range(count)]
        inputs = {
            "features": np.ascontiguousarray(features).reshape(len(asking), width, -1),
            "items": items.astype(np.int32).reshape(-1, width),
            "user_attributes": user_attributes(asking, settings),
        }
        if "events" in settings.inputs[RANK]:
            inputs |= encode(
                [*map(self._learned_part, asking)], settings, width=settings.max_length
            )
        return {name: inputs[name] for name in settings.inputs[RANK]}

    def _learned_part(self, query: Query) -> Query:
        unlearned = self.catalogue.unlearned
        if unlearned is None or not (is_new := unlearned.take(query.history.items)).any():
            return query
        return replace(query, history=query.history.part(~is_new))

    def trends(self, query: Query) -> Trends:
        return self.catalogue.trends_at(self.settings.moment(query))

    def _ranked(
        self,
        queries: Sequence[Query],
        found: Sequence[Retrieved | None],
        choose: Callable[[Batch], list[np.ndarray]],
    ) -> Steps[list[Scored]]:
        """The candidates that `choose` gives each query, with the ranker's scores."""
        ranked: list[Scored] = [(NO_ITEMS, NO_SCORES)] * len(queries)
        chosen: dict[int, np.ndarray] = {}
        parts = []
        for batch in self.batches(queries, found):
            if any(map(len, lists := choose(batch))):
                chosen.update(zip(batch.places, lists, strict=True))
                parts.append(self.ranker_inputs(batch, lists))
        if not parts:
            return ranked
        inputs, outputs = join(parts), []
        for start in range(0, len(inputs["items"]), MAX_BATCH):
            rows = {name: array[start : start + MAX_BATCH] for name, array in inputs.items()}
            outputs.append((yield RANK, rows))
        flat, start = finite(join(outputs)["scores"].reshape(-1)), 0
        for place, items in chosen.items():
            ranked[place] = items, flat[start : start + len(items)]
            start += len(items) + -len(items) % self.settings.candidates
        return ranked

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
