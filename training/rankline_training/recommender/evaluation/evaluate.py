"""Measures the pipeline that will be served, and the baselines, against the whole catalogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankline_contract.recommender.selection import seen_items
from rankline_training.fit.distributed.samplers import strided

from ..data.dataset import Dataset
from ..data.split import Case
from ..models.graphs import EagerEngine
from .baselines import Baselines
from .metrics import ndcg_of_each, summary

RETRIEVAL, RANKER = "retrieval", "ranker"
_CASES_AT_ONCE = 1024
_YEAR = 365 * 86_400
_GROUPS = 4


def top_lists(eager: EagerEngine, cases: Sequence[Case], stage: str) -> list[np.ndarray]:
    return strided(lambda own: _own_top_lists(eager, own, stage), cases)


def _own_top_lists(eager: EagerEngine, cases: Sequence[Case], stage: str) -> list[np.ndarray]:
    pipeline = eager.pipeline
    operation = pipeline.recommend if stage == RANKER else pipeline.retrieve
    lists = []
    for start in range(0, len(cases), _CASES_AT_ONCE):
        answers = eager.run(operation([c.query for c in cases[start : start + _CASES_AT_ONCE]]))
        lists += [pipeline.catalogue.look_up(answer.item_ids)[0] for answer in answers]
    return lists


def case_scores(eager: EagerEngine, cases: Sequence[Case], stage: str) -> np.ndarray:
    return ndcg_of_each(top_lists(eager, cases, stage), [case.targets for case in cases])


def evaluate(
    eager: EagerEngine, known: Dataset, cases: Sequence[Case]
) -> tuple[dict[str, Any], np.ndarray]:
    """The test report, and the served order's NDCG on each case.

    `known` holds the events that the models and baselines may use.
    """
    if not cases:
        return {"users": 0, "metrics": {}}, np.empty(0)
    settings = eager.pipeline.settings
    served = RANKER if settings.has_ranker else RETRIEVAL
    baselines = Baselines(known, eager.pipeline)
    lists = _all_lists(eager, baselines, cases)
    scores = ndcg_of_each(lists[served], [case.targets for case in cases])
    report: dict[str, Any] = {"users": len(cases), "metrics": _table(lists, cases)}
    report["standard_error"] = float(scores.std() / len(scores) ** 0.5)

    new = [] if settings.exclude_seen else new_item_cases(cases, eager)
    if new:
        new_lists = _all_lists(eager, baselines, new, skip="buy-again")
        report["new_items"] = {"users": len(new), "metrics": _table(new_lists, new)}
    if known.times is not None:
        report["request_times"] = {
            name: summary(case_scores(eager, changed, served))
            for name, changed in _other_times(cases).items()
        }

    report["coverage"] = {
        name: len(np.unique(np.concatenate(rows))) / len(known.item_ids)
        for name, rows in lists.items()
    }
    events = np.bincount(known.items, minlength=len(known.item_ids))
    lengths = np.array([len(case.query.history.items) for case in cases])
    popularity = np.array([int(np.median(events[case.targets])) for case in cases])
    report["by_history_length"] = _grouped(lengths, lists, cases)
    report["by_item_popularity"] = _grouped(popularity, lists, cases)
    return report, scores


def new_item_cases(cases: Sequence[Case], eager: EagerEngine) -> list[Case]:
    """The same requests with `exclude_seen`, counting only items that are new to the user."""
    found = []
    for case in cases:
        new = np.setdiff1d(case.targets, seen_items(case.query.history, eager.pipeline.settings))
        if len(new):
            found.append(Case(replace(case.query, exclude_seen=True), new))
    return found


def without_times(case: Case) -> Case:
    return case.asking(history=replace(case.query.history, times=None))


def _other_times(cases: Sequence[Case]) -> dict[str, list[Case]]:
    return {
        "no request time": [case.asking(time=None) for case in cases],
        "no times at all": [without_times(case).asking(time=None) for case in cases],
        "a year later": [case.asking(time=(case.query.time or 0) + _YEAR) for case in cases],
    }


def _all_lists(
    eager: EagerEngine, baselines: Baselines, cases: Sequence[Case], skip: str = ""
) -> dict[str, list[np.ndarray]]:
    stages = [RANKER, RETRIEVAL] if eager.pipeline.settings.has_ranker else [RETRIEVAL]
    lists = {stage: top_lists(eager, cases, stage) for stage in stages}
    for name, baseline in baselines.by_name().items():
        if name != skip:
            lists[name] = [baseline(case.query) for case in cases]
    return lists


def _table(lists: dict[str, list[np.ndarray]], cases: Sequence[Case]) -> dict[str, Any]:
    targets = [case.targets for case in cases]
    return {name: summary(ndcg_of_each(rows, targets)) for name, rows in lists.items()}


def _grouped(
    values: np.ndarray, lists: dict[str, list[np.ndarray]], cases: Sequence[Case]
) -> list[dict[str, Any]]:
    """The metrics within each quartile of `values`."""
    group_of = np.quantile(values, np.arange(1, _GROUPS) / _GROUPS).searchsorted(values)
    groups = []
    for group in np.unique(group_of):
        rows = (group_of == group).nonzero()[0]
        part = {name: [found[row] for row in rows] for name, found in lists.items()}
        groups.append(
            {
                "from": int(values[rows].min()),
                "to": int(values[rows].max()),
                "users": len(rows),
                "metrics": _table(part, [cases[row] for row in rows]),
            }
        )
    return groups
