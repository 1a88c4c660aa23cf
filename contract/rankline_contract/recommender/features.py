"""The ranker's dense features. Each describes one candidate as of the request, on its own."""

from __future__ import annotations

import math

import numpy as np

from ..catalogue.items import Catalogue
from ..catalogue.pairs import PAIR_FEATURES, find
from ..catalogue.trends import ANY_ITEM, ARRIVAL, POPULARITY_FEATURES, REPEAT_RATE, Trends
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
_SOURCES = ("last_now", "last", "earlier", "arrival_now", "arrival")
_FOLLOWING = tuple(f"{count}_{source}" for count in ("follows", "left") for source in _SOURCES)
_TEXT = ("text_like_last", "text_like_latest", "text_like_any")
_HABIT = ("share_of_baskets_since_first", "distinct_share")
# A stored ranker reads as many as there were in its day, so a new feature goes at the end.
FEATURES = (
    *_SIMILARITY,
    *POPULARITY_FEATURES[:4],
    *_WITH_ITEM,
    *_USER,
    *POPULARITY_FEATURES[4:],
    "is_new",
    "is_retrieved",
    *_FOLLOWING,
    *PAIR_FEATURES,
    "is_unpaired",
    *_TEXT,
    *_HABIT,
)
_POPULARITY = [FEATURES.index(name) for name in POPULARITY_FEATURES]
_WITH_ITEM_AT, _USER_AT, IS_NEW, _IS_RETRIEVED, _FOLLOWING_AT = map(
    FEATURES.index, (_WITH_ITEM[0], _USER[0], "is_new", "is_retrieved", _FOLLOWING[0])
)
PAIRS_AT, _IS_UNPAIRED, _TEXT_AT, _HABIT_AT = map(
    FEATURES.index, (PAIR_FEATURES[0], "is_unpaired", _TEXT[0], _HABIT[0])
)

_EARLIER_ITEMS = 4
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
    """[candidates, features] for distinct candidates in index order."""
    # A row for each feature, since NumPy fills long rows much faster than short ones.
    features = np.zeros((len(FEATURES), len(candidates)), np.float32)
    items, trends = query.history.items, catalogue.trends_at(settings.moment(query))
    popularity = trends.table.take(candidates, axis=0).T
    features[_POPULARITY[: len(popularity)]] = popularity
    user = _past(
        query, candidates, settings, features[_WITH_ITEM_AT:_USER_AT], features[_HABIT_AT:]
    )
    features[_USER_AT : _USER_AT + len(_USER)] = np.array(user, np.float32)[:, None]
    if trends.transitions is not None:
        features[_FOLLOWING_AT:PAIRS_AT] = _following(items, candidates, catalogue.keys, trends)
    if retrieved.related is not None and catalogue.pairs is not None:
        features[PAIRS_AT:_IS_UNPAIRED] = retrieved.related.features(candidates)
        features[_IS_UNPAIRED] = catalogue.pairs.lacks(candidates)
    if catalogue.unlearned is not None:
        features[IS_NEW] = is_new = catalogue.unlearned.take(candidates)
        features[_POPULARITY[REPEAT_RATE], is_new] = 0
        items = items[~catalogue.unlearned.take(items)]
    if retrieved.answered:
        features[: len(_SIMILARITY)] = _similarity(items, retrieved, candidates, catalogue)
        features[_IS_RETRIEVED] = 1
    if retrieved.related is not None and (text := catalogue.text_vectors) is not None:
        latest = text.take(items[-_LATEST_EVENTS:], axis=0)
        likeness = (catalogue.vectors_of(candidates, text) @ latest.T).T.copy()
        features[_TEXT_AT:_HABIT_AT] = likeness[-1], _mean(likeness), likeness.max(0)
    return features[: settings.features].T


def _similarity(
    items: np.ndarray, retrieved: Retrieved, candidates: np.ndarray, catalogue: Catalogue
) -> np.ndarray:
    past = catalogue.vectors.take(items[-_SIMILAR_EVENTS:], axis=0)
    mean = _mean(past)
    latest = _mean(past[-_LATEST_EVENTS:]) if len(past) > _LATEST_EVENTS else mean
    tastes = np.array((retrieved.user_vector, mean, latest))
    return (catalogue.vectors_of(candidates) @ tastes.T).T


def _following(
    items: np.ndarray, candidates: np.ndarray, keys: np.ndarray, trends: Trends
) -> np.ndarray:
    """How many went to each candidate, and to any: from the user's last items, or on arriving."""
    assert trends.transitions is not None
    targets = np.concatenate((keys.take(candidates), ANY_ITEM))
    sources = np.concatenate((keys[items[-_EARLIER_ITEMS - 1 :]], ARRIVAL))
    counts = trends.transitions.between(sources, targets, trends.time)
    rows = np.log1p(np.vstack((counts[-2].T, counts[:-2, :, 1].sum(0), counts[-1].T)))
    return np.vstack((rows[:, :-1], rows[:, -1:].repeat(len(candidates), axis=1)))


def _mean(rows: np.ndarray) -> np.ndarray:
    """A product is several times quicker than a sum down the columns."""
    return _ONES[: len(rows)].dot(rows) / len(rows)


def _past(
    query: Query, candidates: np.ndarray, settings: Settings, record: np.ndarray, habit: np.ndarray
) -> tuple[float, ...]:
    """Fills in the user's `record` with each candidate, and `habit`. Returns the user's figures."""
    items, times, gaps = query.history.items, query.history.times, settings.gaps
    size = len(candidates)
    events, slots = find(candidates, items)
    events_ago = len(items) - events

    # Events are in order, so among writes to one slot the latest stands.
    record[0] = np.bincount(slots, minlength=size)
    record[1] = np.bincount(slots, np.exp(events_ago / -_EVENT_MEMORY), size)
    record[2][slots] = events_ago
    if settings.event_types and query.history.types is not None:
        others = np.logical_not(settings.event_types.targets)[query.history.types[events]]
        record[8] = np.bincount(slots, others, size)
    latest = np.sort(items[-_SIMILAR_EVENTS:])
    habit[1] = (np.count_nonzero(latest[1:] != latest[:-1]) + 1) / len(latest)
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
        habit[0][slots[::-1]] = (record[0][slots] / (baskets_ago + 1))[::-1]
        np.minimum(habit[0], 1, out=habit[0])
        gap, tenure = ((now - int(times[end])) / gaps.typical for end in (-1, 0))
        user = (user[0], 1, math.log(baskets), math.log(gap + 0.01), math.log1p(tenure))
    np.log1p(record, out=record)
    return user
