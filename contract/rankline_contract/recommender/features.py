"""The ranker's dense features. Each describes one candidate as of the request, on its own."""

from __future__ import annotations

import math

import numpy as np

from ..catalogue.items import POPULARITY_FEATURES, Catalogue
from .encoding import request_time
from .query import Query
from .selection import Retrieved
from .settings import Settings

_SIMILARITY = ("retrieval_score", "like_history", "like_latest")
_WITH_ITEM = (
    "count",
    "count_in_latest_events",
    "events_since",
    "count_in_latest_baskets",
    "count_in_latest_time",
    "baskets_since",
    "time_since",
    "time_since_first",
    "count_of_other_types",
)
_USER = ("events", "has_times", "baskets", "gap", "tenure")
FEATURES = (*_SIMILARITY, *POPULARITY_FEATURES, *_WITH_ITEM, *_USER)

_POPULARITY_AT = len(_SIMILARITY)
_WITH_ITEM_AT = _POPULARITY_AT + len(POPULARITY_FEATURES)
_USER_AT = _WITH_ITEM_AT + len(_WITH_ITEM)

_LATEST_EVENTS = 32
_SIMILAR_EVENTS = 512
_ONES = np.ones(_SIMILAR_EVENTS, np.float32)
# Weights fall by a factor of e over this many events, baskets and typical gaps.
_EVENT_MEMORY, _BASKET_MEMORY, _GAP_MEMORY = 128.0, 3.0, 4.0


def candidate_features(
    query: Query,
    retrieved: Retrieved,
    candidates: np.ndarray,
    catalogue: Catalogue,
    settings: Settings,
) -> np.ndarray:
    """[candidates, FEATURES] for distinct candidates in index order."""
    # A row for each feature, since NumPy fills long rows much faster than short ones.
    features = np.zeros((len(FEATURES), len(candidates)), np.float32)
    features[:_POPULARITY_AT] = _similarity(query, retrieved, candidates, catalogue)
    popularity = catalogue.popularity_at(query.time if settings.gaps else None)
    features[_POPULARITY_AT:_WITH_ITEM_AT] = popularity.take(candidates, axis=0).T
    user = _past(query, candidates, settings, features[_WITH_ITEM_AT:_USER_AT])
    features[_USER_AT:] = np.array(user, np.float32)[:, None]
    return features.T


def _similarity(
    query: Query, retrieved: Retrieved, candidates: np.ndarray, catalogue: Catalogue
) -> np.ndarray:
    past = catalogue.vectors.take(query.history.items[-_SIMILAR_EVENTS:], axis=0)
    latest = past[-_LATEST_EVENTS:]
    user = retrieved.user_vector
    tastes = np.array((user, _mean(past), _mean(latest)))
    return tastes @ catalogue.vectors.take(candidates, axis=0).T


def _mean(rows: np.ndarray) -> np.ndarray:
    """A product is several times quicker than a sum down the columns."""
    return _ONES[: len(rows)] @ rows / len(rows)


def _past(
    query: Query, candidates: np.ndarray, settings: Settings, record: np.ndarray
) -> tuple[float, ...]:
    """Fills in the user's `record` with each candidate. Returns figures of the whole history."""
    items, times, gaps = query.history.items, query.history.times, settings.gaps
    size = len(candidates)
    slots = candidates.searchsorted(items)
    events = (candidates.take(slots, mode="clip") == items).nonzero()[0]
    slots = slots[events]
    events_ago = len(items) - events

    # Events are in order, so among writes to one slot the latest stands.
    record[0] = np.bincount(slots, minlength=size)
    record[1] = np.bincount(slots, np.exp(events_ago / -_EVENT_MEMORY), size)
    record[2][slots] = events_ago
    if settings.event_types and query.history.types is not None:
        others = np.logical_not(settings.event_types.targets)[query.history.types[events]]
        record[8] = np.bincount(slots, others, size)
    user: tuple[float, ...] = (math.log(len(items)), 0, 0, 0, 0)

    now = request_time(query.history, query.time, gaps)
    if now is not None and times is not None and gaps is not None:
        starts = (times[1:] != times[:-1]).nonzero()[0]
        baskets = len(starts) + 1
        baskets_ago = baskets - starts.searchsorted(events)
        gaps_ago = (now - times[events]) / gaps.typical
        record[3] = np.bincount(slots, np.exp(baskets_ago / -_BASKET_MEMORY), size)
        record[4] = np.bincount(slots, np.exp(gaps_ago / -_GAP_MEMORY), size)
        record[5][slots] = baskets_ago
        record[6][slots] = gaps_ago
        record[7][slots[::-1]] = gaps_ago[::-1]
        gap, tenure = ((now - int(times[end])) / gaps.typical for end in (-1, 0))
        user = (user[0], 1, math.log(baskets), math.log(gap + 0.01), math.log1p(tenure))
    np.log1p(record, out=record)
    return user
