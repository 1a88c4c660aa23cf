"""A recommender whose candidates are ordered by a click model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..base.arrays import Arrays
from ..base.tensor_calls import Steps
from ..catalogue.conditions import Value
from ..catalogue.items import Catalogue
from ..errors import RequestError
from ..recommender.baselines import POPULAR
from ..recommender.history import History
from ..recommender.order import Order
from ..recommender.pipeline import Pipeline, order_of
from ..recommender.query import Answer, Query
from ..recommender.selection import Retrieved, best_first
from .items import ItemFeatures, row_of
from .objective import Term, parse_objective
from .rows import Encoded, Numeric, RowSchema
from .scoring import Scorer, apart, stacked
from .subsets import Subset

PLACEMENT = "placement"
HISTORY_FEATURES = ("retrieval_score", "times_seen")
"""What a click model may know of the user's history. The impression log records them."""
NO_RANKER = "objective needs a release with a click model, which `export --ranker` makes."


class Goal(NamedTuple):
    shared: Encoded
    """The one row of what all of a request's candidates have in common."""
    terms: list[Term]


def history_features(
    history: History, user_vector: np.ndarray | None, items: np.ndarray, catalogue: Catalogue
) -> np.ndarray:
    """[items, HISTORY_FEATURES]"""
    past, features = np.sort(history.items), np.full((len(items), 2), np.nan, np.float32)
    if user_vector is not None:
        features[:, 0] = catalogue.cosines(items, user_vector)
    features[:, 1] = past.searchsorted(items, "right") - past.searchsorted(items)
    return features


class ClickPipeline(Pipeline):
    def __init__(self, first: Pipeline, scorer: Scorer, objective: dict[str, Any]) -> None:
        super().__init__(first.settings, first.catalogue)
        self.first, self.scorer = first, scorer
        schema = scorer.readable
        names = {*scorer.sides.of_item.schema.columns, schema.item}
        self._of_item = Subset(schema, schema.only({name for name in names if name}))
        self._features = ItemFeatures(self._of_item.schema, self.catalogue.attributes, self._rows)
        self._of_history = Subset(schema, schema.only(set(HISTORY_FEATURES) & {*schema.numeric}))
        self._amount_caches: dict[str, ItemFeatures] = {}
        self._terms = self.terms(objective)
        self._default = self.goal()

    def goal(
        self,
        user_id: Any = None,
        context: Mapping[str, Any] | None = None,
        objective: Any = None,
        placement: str | None = None,
    ) -> Goal:
        """It raises what is wrong with a request, so that no batch has to."""
        schema = self.scorer.readable
        terms = self._terms if objective is None else self.terms(objective)
        values = {PLACEMENT: placement} if PLACEMENT in schema.single else {}
        values |= {**({schema.user: user_id} if schema.user else {}), **(context or {})}
        values |= {schema.item or "": None, **self.scorer.fixed}
        return Goal(schema.encode_context(values), terms)

    def terms(self, objective: Any) -> list[Term]:
        terms = parse_objective(objective, self.scorer.schema.label_names)
        stored = self.scorer.sides.items.attributes.names
        self.catalogue.attributes.check(t.times for t in terms if t.times and t.times not in stored)
        return terms

    def values_of(self, items: Sequence[int]) -> list[dict[str, Value]]:
        """The catalogue's attributes, and where it has none, those of the click model's run."""
        own, attributes = self.scorer.sides.items, self.catalogue.attributes
        places = own.look_up([self.catalogue.ids[item] for item in items])[0].tolist()
        found = []
        for item, place in zip(items, places, strict=True):
            names = (name for name in own.attributes.names if not attributes.defines(item, name))
            found.append(
                attributes.of(item) | (own.attributes.of(place, names) if place >= 0 else {})
            )
        return found

    def recommend(self, queries: Sequence[Query]) -> Steps[list[Answer]]:
        found = yield from self._found(queries, self._least(queries, self.settings.candidates))
        proposed: dict[int, np.ndarray] = {}
        for batch in self.batches(queries, found if self.settings.has_ranker else []):
            proposed.update(zip(batch.places, self.candidates(batch), strict=True))
        candidates = [
            proposed[place] if place in proposed else self._best_of_first(query, found[place])
            for place, query in enumerate(queries)
        ]
        scores = yield from self._scores(queries, found, candidates)
        return list(
            map(self._finish, queries, map(self._rescored, queries, found, candidates, scores))
        )

    def affinity(self, item: int, queries: Sequence[Query]) -> Steps[list[float]]:
        """The objective, which is on one scale for all users."""
        orders = yield from self._orders(queries, [np.array([item])] * len(queries))
        return [float(order.scores[0]) for order in orders]

    def _orders(
        self, queries: Sequence[Query], candidates: Sequence[np.ndarray]
    ) -> Steps[list[Order]]:
        found = yield from self._found(queries, 0)
        scores = yield from self._scores(queries, found, candidates)
        return [
            order_of(retrieved, best_first(items, own, len(items)), None)
            for retrieved, items, own in zip(found, candidates, scores, strict=True)
        ]

    def _found(self, queries: Sequence[Query], least: int) -> Steps[Sequence[Retrieved | None]]:
        if self.settings.baseline:
            return [None] * len(queries)
        return (yield from self.first_stage(queries, least))

    def _best_of_first(self, query: Query, retrieved: Retrieved | None) -> np.ndarray:
        wide = replace(query, k=max(self.settings.candidates, query.reach), rules=None, basket=None)
        if retrieved is None:
            return self._baseline_order(self.settings.baseline or POPULAR, wide).items
        return self._retrieval_order(wide, retrieved).items

    def _scores(
        self,
        queries: Sequence[Query],
        found: Sequence[Retrieved | None],
        candidates: Sequence[np.ndarray],
    ) -> Steps[list[np.ndarray]]:
        if not queries:
            return []
        goals, lengths = [query.goal or self._default for query in queries], [*map(len, candidates)]
        shared = stacked([goal.shared for goal in goals])
        self.scorer.sides.join_users(shared)
        rows = Encoded(*(array.repeat(lengths, axis=0) for array in shared))
        if names := self._of_history.schema.numeric:
            features = np.concatenate(
                [
                    history_features(
                        query.history, own.vector if own else None, items, self.catalogue
                    )
                    for query, own, items in zip(queries, found, candidates, strict=True)
                ]
            )
            wanted = features[:, [HISTORY_FEATURES.index(name) for name in names]]
            self._of_history.fill(rows, Encoded(wanted, rows.keys[:, :0]))
        self._of_item.fill(rows, self._features.of(np.concatenate(candidates)))
        predictions = apart((yield from self.scorer.predict(rows)), lengths)
        return list(map(self._weighed, goals, candidates, predictions))

    def _weighed(self, goal: Goal, items: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(items))
        for label, weight, times in goal.terms:
            factors = weight if times is None else weight * self._amounts(times, items)
            scores += predictions[:, label].astype(np.float64) * factors
        return scores

    def _amounts(self, name: str, items: np.ndarray) -> np.ndarray:
        """An item with no number there adds nothing."""
        if name not in self._amount_caches:
            self._amount_caches[name] = ItemFeatures(
                RowSchema((Numeric(name),)),
                self.catalogue.attributes,
                lambda some: [row_of(values, [name]) for values in self.values_of(some)],
            )
        return np.nan_to_num(self._amount_caches[name].of(items).numbers[:, 0], posinf=0, neginf=0)

    def _rows(self, items: list[int]) -> list[dict[str, Any]]:
        columns, id_column = self._of_item.schema.columns, self.scorer.schema.item or ""
        return [
            row_of(values, columns) | {id_column: self.catalogue.ids[item]}
            for item, values in zip(items, self.values_of(items), strict=True)
        ]


def read_goals(inputs: Arrays, queries: Sequence[Query], pipeline: Pipeline) -> None:
    """From the tensors of the Triton model `recommend`."""
    for row, query in enumerate(queries):
        texts = {n: inputs[n][row, 0] for n in ("user_id", "context", "objective") if n in inputs}
        try:
            given = {
                name: text.decode() if name == "user_id" else json.loads(text)
                for name, text in texts.items()
                if text
            }
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"user_id is UTF-8, and context and objective are JSON: {error}"
            ) from None
        if not isinstance(given.get("context", {}), dict):
            raise RequestError("context must be a JSON object of columns and their values.")
        if isinstance(pipeline, ClickPipeline):
            query.goal = pipeline.goal(**given) if given else None
        elif "objective" in given:
            raise RequestError(NO_RANKER)
