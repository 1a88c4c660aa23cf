"""Measures the pipeline that will be served, and the baselines, against the whole catalogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankline_contract.recommender.baselines import BASELINES, BUY_AGAIN, RECENTLY_VIEWED
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.selection import seen_items
from rankline_contract.recommender.settings import Settings

from ..data.part import Part
from ..data.split import Case
from .backtest import Backtest
from .lists import SLOW_POPULARITY, Lists, last_stage, top_lists
from .metrics import ndcg_of_each, summary

# For the tables beside the main one.
_SIDE_CASES, _SIDE_MOMENTS = 2_500, 300
_YEAR = 365 * 86_400
_GROUPS = 4
_OWN_ITEMS_FIRST = RECENTLY_VIEWED, BUY_AGAIN


def evaluate(
    backtest: Backtest,
    models: Sequence[str],
    known: Part,
    cases: Sequence[Case],
    show: Callable[[float], None] = lambda _: None,
) -> tuple[dict[str, Any], np.ndarray]:
    """The test report, and the served order's NDCG on each case.

    `known` holds the events that the `models` have learned. `cases` are in a random order.
    """
    settings = backtest.eager.pipeline.settings
    served = settings.baseline or last_stage(settings)
    report: dict[str, Any] = {"served": served, "users": len(cases), "metrics": {}}
    if not cases:
        return report, np.empty(0)
    names = list(dict.fromkeys([served, *models, *BASELINES, *SLOW_POPULARITY]))
    side, some = replace(backtest, moments=_SIDE_MOMENTS), cases[:_SIDE_CASES]
    main_share = len(cases) / (len(cases) + 2 * len(some))

    def part(start: float, end: float) -> Callable[[float], None]:
        return lambda done: show(main_share + (1 - main_share) * (start + (end - start) * done))

    lists = top_lists(backtest, cases, names, lambda done: show(done * main_share))
    targets = [case.targets for case in cases]
    each = {name: ndcg_of_each(rows, targets) for name, rows in lists.items()}
    scores = each[served]
    report["metrics"] = {name: summary(own) for name, own in each.items()}
    report["standard_error"] = _standard_error(scores)
    report["difference_errors"] = {
        name: _standard_error(scores - own) for name, own in each.items() if name != served
    }

    lengths = np.array([len(case.query.history.items) for case in cases])
    if not lengths.all():
        report["first_time"] = _of_rows((lengths == 0).nonzero()[0], lists, cases)
    if not settings.exclude_seen and (new := new_item_cases(some, settings)):
        others = [name for name in names if name == served or name not in _OWN_ITEMS_FIRST]
        new_lists = top_lists(side, new, others, part(0, 0.4))
        report["new_items"] = {"users": len(new), "metrics": _table(new_lists, new)}
    if known.log.times is not None:
        report["request_times"] = {
            name: _table(top_lists(side, some, [served], part(*share), change), some)[served]
            for name, change, share in (
                ("no times at all", without_times, (0.4, 0.7)),
                ("a year later", lambda q: replace(q, time=(q.time or 0) + _YEAR), (0.7, 1)),
            )
        }

    report["coverage"] = {
        name: len(np.unique(np.concatenate(rows))) / len(known.log.item_ids)
        for name, rows in lists.items()
    }
    popularity = np.array([int(np.median(known.item_events[case.targets])) for case in cases])
    report["by_history_length"] = _grouped(lengths, lists, cases)
    report["by_item_popularity"] = _grouped(popularity, lists, cases)
    return report, scores


def new_item_cases(cases: Sequence[Case], settings: Settings) -> list[Case]:
    """The same requests with `exclude_seen`, counting only items that are new to the user."""
    found = []
    for case in cases:
        new = np.setdiff1d(case.targets, seen_items(case.query.history, settings))
        if len(new):
            found.append(Case(replace(case.query, exclude_seen=True), new))
    return found


def without_times(query: Query) -> Query:
    return replace(query, history=replace(query.history, times=None))


def _standard_error(values: np.ndarray) -> float:
    return float(values.std() / len(values) ** 0.5)


def _table(lists: Lists, cases: Sequence[Case]) -> dict[str, Any]:
    targets = [case.targets for case in cases]
    return {name: summary(ndcg_of_each(rows, targets)) for name, rows in lists.items()}


def _of_rows(rows: np.ndarray, lists: Lists, cases: Sequence[Case]) -> dict[str, Any]:
    part = {name: [found[row] for row in rows] for name, found in lists.items()}
    return {"users": len(rows), "metrics": _table(part, [cases[row] for row in rows])}


def _grouped(values: np.ndarray, lists: Lists, cases: Sequence[Case]) -> list[dict[str, Any]]:
    """The metrics within each quartile of `values`."""
    group_of = np.quantile(values, np.arange(1, _GROUPS) / _GROUPS).searchsorted(values)
    groups = ((group_of == group).nonzero()[0] for group in np.unique(group_of))
    return [
        {"from": int(values[rows].min()), "to": int(values[rows].max())}
        | _of_rows(rows, lists, cases)
        for rows in groups
    ]
