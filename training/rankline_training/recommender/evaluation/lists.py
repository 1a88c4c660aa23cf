"""The top ten of each model and each baseline. All know the same events."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from rankline_contract.catalogue.trends import ALL_TIME, RECENT, SEASONAL, Trends
from rankline_contract.recommender.baselines import BASELINES
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.selection import top_popular
from rankline_contract.recommender.settings import Settings

from ..data.split import Case
from ..models.graphs import EagerEngine
from .backtest import Backtest
from .metrics import TOP, ndcg_of_each

RETRIEVAL, RANKER = "retrieval", "ranker"
SLOW_POPULARITY = {"popularity": ALL_TIME, "recent-popularity": SEASONAL}
"""Baselines that are only reported, and the column of the popularity table that each lists."""

Lists = dict[str, list[np.ndarray]]


def last_stage(settings: Settings) -> str:
    return RANKER if settings.has_ranker else RETRIEVAL


def top_lists(
    backtest: Backtest,
    cases: Sequence[Case],
    names: Sequence[str],
    show: Callable[[float], None] = lambda _: None,
    change: Callable[[Query], Query] = lambda query: query,
) -> Lists:
    """`change` alters each request once its moment has come."""
    lister = _Lister(backtest.eager)

    def work(group: list[Case]) -> list[tuple[np.ndarray, ...]]:
        queries = [change(case.query) for case in group]
        return list(zip(*(lister.lists(name, queries) for name in names), strict=True))

    found = backtest.run(work, cases, show)
    return {name: [lists[place] for lists in found] for place, name in enumerate(names)}


def case_scores(
    backtest: Backtest, cases: Sequence[Case], names: Sequence[str]
) -> dict[str, np.ndarray]:
    targets = [case.targets for case in cases]
    return {n: ndcg_of_each(rows, targets) for n, rows in top_lists(backtest, cases, names).items()}


class _Lister:
    def __init__(self, eager: EagerEngine) -> None:
        self._eager, self._pipeline = eager, eager.pipeline.models_alone()
        self._reordered: WeakKeyDictionary[Trends, dict[int, Trends]] = WeakKeyDictionary()

    def lists(self, name: str, queries: list[Query]) -> list[np.ndarray]:
        pipeline = self._pipeline
        if name in SLOW_POPULARITY:
            return [self._by_column(SLOW_POPULARITY[name], query) for query in queries]
        if name in BASELINES:
            answers = pipeline.baseline(name, queries)
        else:
            operation = pipeline.recommend if name == RANKER else pipeline.retrieve
            answers = self._eager.run(operation(queries))
        return [pipeline.catalogue.look_up(answer.item_ids)[0] for answer in answers]

    def _by_column(self, column: int, query: Query) -> np.ndarray:
        trends = self._pipeline.trends(query)
        known = self._reordered.setdefault(trends, {})
        if column not in known:
            table = np.zeros((len(trends.table), ALL_TIME + 1), np.float16)
            table[:, RECENT] = trends.table[:, column]
            known[column] = Trends(table)
        return top_popular(self._pipeline.eligible(query), known[column], TOP)
