"""Simple rules that a model has to beat, and that a release can serve in its place."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..catalogue.items import NO_ITEMS
from ..catalogue.pairs import Pairs
from ..catalogue.trends import Trends
from .history import History
from .order import Scored

POPULAR, RECENTLY_VIEWED, BUY_AGAIN = "popular", "recently-viewed", "buy-again"
TRANSITIONS = "transitions"
# No popularity reaches this, so a baseline's own choices come first.
_OWN = 100.0


def _none(history: History, trends: Trends, pairs: Pairs | None) -> Scored:
    return NO_ITEMS, np.empty(0)


def _latest_first(history: History, trends: Trends, pairs: Pairs | None) -> Scored:
    """Of those with the same time, the one with the most events."""
    items, ago, events = np.unique(history.items[::-1], return_index=True, return_counts=True)
    places = len(history.items) - 1 - ago
    if history.times is not None:
        places = history.times.searchsorted(history.times[places])
    return items, _OWN + places + events / (events + 1)


def _most_often_first(history: History, trends: Trends, pairs: Pairs | None) -> Scored:
    """By the number of baskets that held each, then by what is trending."""
    items = history.items
    if history.times is not None and len(items):
        baskets = np.append(0, np.diff(history.times) != 0).cumsum()
        items = np.unique(baskets << 32 | items) & 0xFFFFFFFF
    items, counts = np.unique(items, return_counts=True)
    return items, _OWN + counts + trends.scores[items] / _OWN


def _what_follows(history: History, trends: Trends, pairs: Pairs | None) -> Scored:
    if pairs is None:
        return _none(history, trends, pairs)
    items, scores = pairs.related([history]).scored()
    return items, _OWN + scores.astype(np.float64)


BASELINES: dict[str, Callable[[History, Trends, Pairs | None], Scored]] = {
    POPULAR: _none,
    RECENTLY_VIEWED: _latest_first,
    BUY_AGAIN: _most_often_first,
    TRANSITIONS: _what_follows,
}
"""Each scores some items, in index order. What is trending fills the rest of a list."""
