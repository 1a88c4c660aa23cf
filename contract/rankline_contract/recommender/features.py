"""The ranker's dense features. Each describes one candidate as of the request, on its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..base.arrays import as_float32
from ..base.ragged import Ragged, find
from ..catalogue.items import Catalogue
from ..catalogue.pairs import PAIR_FEATURES
from ..catalogue.trends import ANY_ITEM, ARRIVAL, POPULARITY_FEATURES, REPEAT_RATE, Trends
from .batch import Batch
from .encoding import request_time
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
    batch: Batch, lists: Sequence[np.ndarray], catalogue: Catalogue, settings: Settings
) -> np.ndarray:
    """[candidates, features] for each row's list, which has distinct candidates in index order."""
    candidates = Ragged(lists, batch.stride)
    # A row for each feature, since NumPy fills long rows much faster than short ones.
    features = np.zeros((len(FEATURES), len(candidates.items)), np.float32)
    trends = [catalogue.trends_at(settings.moment(query)) for query in batch.queries]
    tables = [own.table.take(items, axis=0) for own, items in zip(trends, lists, strict=True)]
    popularity = as_float32(np.concatenate(tables)).T
    features[_POPULARITY[: len(popularity)]] = popularity
    user = _past(
        batch, candidates, settings, features[_WITH_ITEM_AT:_USER_AT], features[_HABIT_AT:]
    )
    features[_USER_AT : _USER_AT + len(_USER)] = user.repeat(candidates.lengths, axis=1)
    features[_IS_RETRIEVED] = answered = batch.answered.repeat(candidates.lengths)
    if batch.related is not None and catalogue.pairs is not None:
        features[PAIRS_AT:_IS_UNPAIRED] = batch.related.features(candidates.keys)
        features[_IS_UNPAIRED] = catalogue.pairs.lacks(candidates.items) & answered
    if (unlearned := catalogue.unlearned) is not None:
        features[IS_NEW] = is_new = unlearned.take(candidates.items)
        features[_POPULARITY[REPEAT_RATE], is_new] = 0
    # Products of vectors are quickest while one list's are in the cache.
    for row, (items, end) in enumerate(zip(lists, candidates.ends.tolist(), strict=True)):
        own, past = features[:, end - len(items) : end], batch.queries[row].history.items
        if trends[row].transitions is not None:
            own[_FOLLOWING_AT:PAIRS_AT] = _following(past, items, catalogue.keys, trends[row])
        if (retrieved := batch.found[row]).answered:
            past = past if unlearned is None else past[~unlearned.take(past)]
            own[: len(_SIMILARITY)] = _similarity(past, retrieved, items, catalogue)
            if batch.related is not None and (text := catalogue.text_vectors) is not None:
                latest = text.take(past[-_LATEST_EVENTS:], axis=0)
                likeness = (catalogue.vectors_of(items, text) @ latest.T).T.copy()
                own[_TEXT_AT], own[_TEXT_AT + 1] = likeness[-1], _mean(likeness)
                likeness.max(0, out=own[_TEXT_AT + 2])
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
    batch: Batch, candidates: Ragged, settings: Settings, record: np.ndarray, habit: np.ndarray
) -> np.ndarray:
    """Fills in the users' `record` with each candidate, and `habit`. Returns [_USER, rows]."""
    past, size = batch.histories, len(candidates.keys)
    histories = [query.history for query in batch.queries]
    ago = past.ends.take(past.rows) - np.arange(len(past.rows))
    events, slots = find(candidates.keys, past.keys)
    events_ago = ago.take(events)

    # Events are in order, so among writes to one slot the latest stands.
    record[0] = np.bincount(slots, minlength=size)
    record[1] = np.bincount(slots, np.exp(events_ago / -_EVENT_MEMORY), size)
    record[2][slots] = events_ago
    if settings.event_types:
        is_other = np.logical_not(settings.event_types.targets)
        others = [
            np.zeros(len(h.items)) if h.types is None else is_other[h.types] for h in histories
        ]
        record[8] = np.bincount(slots, np.concatenate(others).take(events), size)
    latest = np.sort(past.keys[ago <= _SIMILAR_EVENTS])
    distinct = np.bincount(latest[latest != np.concatenate(((-1,), latest[:-1]))] // batch.stride)
    habit[1] = (distinct / np.minimum(past.lengths, _SIMILAR_EVENTS)).repeat(candidates.lengths)
    user = np.zeros((len(_USER), len(batch)), np.float32)
    user[0] = np.log(past.lengths)

    nows = [request_time(query.history, query.time, settings.gaps) for query in batch.queries]
    is_timed = np.array([now is not None for now in nows])
    if settings.gaps is not None and is_timed.any():
        ages = np.concatenate(
            [
                np.zeros(len(h.items), np.int64)
                if now is None or h.times is None
                else now - h.times
                for h, now in zip(histories, nows, strict=True)
            ]
        )
        basket = np.concatenate(((0,), ages[1:] != ages[:-1])).cumsum()
        all_baskets_ago = (basket.take(past.ends - 1) + 1).take(past.rows) - basket
        all_gaps_ago = ages / settings.gaps.typical
        timed = is_timed.take(past.rows.take(events))
        events, slots = events[timed], slots[timed]
        baskets_ago, gaps_ago = all_baskets_ago.take(events), all_gaps_ago.take(events)
        record[3] = np.bincount(slots, np.exp(baskets_ago / -_BASKET_MEMORY), size)
        record[4] = np.bincount(slots, np.exp(gaps_ago / -_GAP_MEMORY), size)
        record[5][slots] = baskets_ago
        record[6][slots] = gaps_ago
        record[7][slots[::-1]] = gaps_ago[::-1]
        habit[0][slots[::-1]] = np.minimum(record[0].take(slots) / (baskets_ago + 1), 1)[::-1]
        user[1], user[2] = is_timed, np.log(all_baskets_ago.take(past.starts))
        user[3] = np.log(all_gaps_ago.take(past.ends - 1) + 0.01) * is_timed
        user[4] = np.log1p(all_gaps_ago.take(past.starts))
    np.log1p(record, out=record)
    return user
