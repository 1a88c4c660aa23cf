"""Retrieve, filter, build features, rank: the one implementation for evaluation and serving.

Each operation is a generator that yields tensor calls and is sent their outputs. A driver runs it
on eager PyTorch, ONNX Runtime, gRPC or Triton's BLS.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import TypeVar

import numpy as np

from .arrays import Arrays
from .catalogue import Catalogue
from .encoding import encode, user_attributes
from .features import FEATURES, candidate_features
from .query import Answer, Query
from .selection import (
    NO_ITEMS,
    Retrieved,
    allowed_items,
    best_first,
    propose,
    seen_items,
    top_popular,
    top_retrieved,
)
from .settings import MAX_BATCH, RANK, RETRIEVE, SCORE, Settings

TENSOR_OUTPUTS = {
    RETRIEVE: ("items", "scores", "user_vector"),
    RANK: ("scores",),
    SCORE: ("scores",),
}
# Triton hands this input to a model as one flat array, whatever the shapes of a batch's requests.
RAGGED_INPUT = "events"
_EVENTS_WORTH_A_CALL = 128
FROM_MODEL, FROM_POPULARITY = "model", "popular"

Result = TypeVar("Result")
Steps = Generator[tuple[str, Arrays], Arrays, Result]


def drive(steps: Steps[Result], call: Callable[[str, Arrays], Arrays]) -> Result:
    """Run an operation, making each tensor call through `call(stage, inputs)`."""
    try:
        step = next(steps)
        while True:
            step = steps.send(call(*step))
    except StopIteration as finished:
        return finished.value


async def drive_async(
    steps: Steps[Result], call: Callable[[str, Arrays], Awaitable[Arrays]]
) -> Result:
    try:
        step = next(steps)
        while True:
            step = steps.send(await call(*step))
    except StopIteration as finished:
        return finished.value


def flattened(inputs: Arrays) -> Arrays:
    """The inputs of a call as the model itself takes them, for drivers that bypass Triton."""
    if RAGGED_INPUT not in inputs:
        return inputs
    return inputs | {RAGGED_INPUT: inputs[RAGGED_INPUT].reshape(-1)}


def shortlists(
    queries: Sequence[Query], settings: Settings, least: int = 0
) -> Steps[list[Retrieved | None]]:
    """Retrieval's output for each query, `least` items or more; None where the history is empty."""
    found: list[Retrieved | None] = [None] * len(queries)
    for rows in _by_length([min(len(q.history.items), settings.max_length) for q in queries]):
        batch = [queries[row] for row in rows]
        inputs = encode(batch, settings, least)
        if "user_attributes" in settings.inputs[RETRIEVE]:
            inputs["user_attributes"] = user_attributes(batch, settings)
        outputs = yield RETRIEVE, inputs
        items, scores, vectors = outputs["items"], outputs["scores"], outputs["user_vector"]
        for place, row in enumerate(rows):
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
    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.settings = settings
        self.catalogue = catalogue

    def retrieve(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """The first stage alone."""
        found = yield from shortlists(queries, self.settings)
        return [self._unranked(*pair) for pair in zip(queries, found, strict=True)]

    def recommend(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """Both stages, or the first where the release has no ranker."""
        if not self.settings.has_ranker:
            return (yield from self.retrieve(queries))
        found = yield from shortlists(queries, self.settings, self.settings.candidates)
        candidates = [self.candidates(*pair) for pair in zip(queries, found, strict=True)]
        scores = yield from self._ranker_scores(queries, found, candidates)
        return [
            self._answer(query, *best_first(items, item_scores, query.k), FROM_MODEL)
            if retrieved
            else self._unranked(query, None)
            for query, retrieved, items, item_scores in zip(
                queries, found, candidates, scores, strict=True
            )
        ]

    def rank(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        """Order each query's own candidates, with unknown ones last."""
        found = yield from shortlists(queries, self.settings)
        looked_up = [self.catalogue.look_up(query.candidates) for query in queries]
        candidates = [np.unique(items[items >= 0]) for items, _ in looked_up]
        ranked = None
        if self.settings.has_ranker:
            ranked = yield from self._ranker_scores(queries, found, candidates)

        answers = []
        for row, (query, retrieved) in enumerate(zip(queries, found, strict=True)):
            items, unknown = candidates[row], looked_up[row][1]
            if retrieved is None:
                scores = self.catalogue.recent_popularity[items]
            elif ranked is None:
                scores = self.catalogue.vectors[items] @ retrieved.user_vector
            else:
                scores = ranked[row]
            source = FROM_MODEL if retrieved else FROM_POPULARITY
            answer = self._answer(query, *best_first(items, scores, len(items)), source)
            answer.item_ids += unknown
            answer.scores += [None] * len(unknown)
            answer.unknown_items = list(dict.fromkeys([*answer.unknown_items, *unknown]))
            answers.append(answer)
        return answers

    def candidates(self, query: Query, retrieved: Retrieved | None) -> np.ndarray:
        """What the ranker is shown for a query, in index order."""
        if retrieved is None:
            return NO_ITEMS
        count = max(self.settings.candidates, query.k)
        return propose(retrieved, query.history.items, self.allowed(query), count, self.catalogue)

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
        scores = [np.empty(0, np.float32)] * len(queries)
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
        flat, start = join(outputs)["scores"].reshape(-1), 0
        for row, part in parts.items():
            scores[row] = flat[start : start + len(candidates[row])]
            start += part["items"].size
        return scores

    def allowed(self, query: Query) -> np.ndarray:
        """A mask over the catalogue."""
        exclude_seen = self.settings.excludes_seen(query)
        seen = seen_items(query.history, self.settings) if exclude_seen else NO_ITEMS
        allowed = allowed_items(seen, self.catalogue)
        if query.exclude:
            excluded, _ = self.catalogue.look_up(query.exclude)
            allowed[excluded[excluded >= 0]] = False
        return allowed

    def _unranked(self, query: Query, retrieved: Retrieved | None) -> Answer:
        allowed = self.allowed(query)
        if retrieved is None:
            items, scores = top_popular(allowed, query.k, self.catalogue)
            return self._answer(query, items, scores, FROM_POPULARITY)
        items, scores = top_retrieved(retrieved, allowed, query.k, self.catalogue)
        return self._answer(query, items, scores, FROM_MODEL)

    def _answer(self, query: Query, items: np.ndarray, scores: np.ndarray, source: str) -> Answer:
        ids = self.catalogue.ids
        unknown = list(query.history.unknown_items)
        if query.exclude:
            unknown = list(dict.fromkeys(unknown + self.catalogue.look_up(query.exclude)[1]))
        return Answer([ids[item] for item in items.tolist()], scores.tolist(), source, unknown)


def join(parts: Sequence[Arrays]) -> Arrays:
    """Concatenate batches along their first axis."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
