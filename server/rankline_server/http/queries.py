"""Turns a validated request into a query on one release. Any thread may do it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankline_contract.catalogue.conditions import parse_filter
from rankline_contract.recommender.history import NO_HISTORY, History
from rankline_contract.recommender.mapping import (
    StoredEvent,
    add_stored,
    map_history,
    stored_dislikes,
)
from rankline_contract.recommender.query import Query

from ..common.times import seconds
from ..loading.release import LoadedRelease
from .schemas import RankRequest, SimilarRequest


def query_of(
    loaded: LoadedRelease,
    request: Any,
    stored: Sequence[StoredEvent] = (),
) -> Query:
    """`request` is a ListRequest, a RankRequest, a SimilarRequest or a TrendingRequest."""
    query = Query(_history(loaded, request, stored))
    if not isinstance(request, SimilarRequest):
        query.exclude_seen = request.exclude_seen
    if type(request) is not SimilarRequest:
        query.time = int(time.time()) if request.time is None else seconds(request.time)
    if type(request) is RankRequest:
        query.candidates = list(map(str, request.candidates))
    else:
        query.k = request.k
    if request.exclude:
        query.exclude = list(map(str, request.exclude))
    if request.filter:
        query.rules = parse_filter(request.filter)
        loaded.catalogue.check_rules(query.rules)
    if isinstance(request.attributes, list):
        loaded.catalogue.attributes.check(request.attributes)
    return query


def _history(loaded: LoadedRelease, request: Any, stored: Sequence[StoredEvent]) -> History:
    past, catalogue = loaded.logged_history(request.user_id), loaded.catalogue
    if isinstance(request, SimilarRequest):
        history = NO_HISTORY
    elif request.history is not None:
        history = _mapped(loaded, request.history)
        history.user_attributes = past.user_attributes
    elif stored:
        known, posted = loaded.pipeline.settings.event_types, loaded.changes.posted_types
        return add_stored(catalogue, known, past, stored, loaded.exported, posted)
    else:
        return past
    if not stored and not len(past.disliked):
        return history
    # Dislikes hold for a user whatever history the request brings.
    disliked = history.disliked, past.disliked, stored_dislikes(catalogue, stored)
    return replace(history, disliked=np.concatenate(disliked))


def _mapped(loaded: LoadedRelease, entries: list[Any]) -> History:
    known = loaded.pipeline.settings.event_types
    try:
        # The quickest way to learn that all are strings.
        "".join(entries)
    except TypeError:
        if dict not in map(type, entries):
            return map_history(loaded.catalogue, known, list(map(str, entries)))
    else:
        return map_history(loaded.catalogue, known, entries)
    events = [entry if isinstance(entry, dict) else {"item_id": entry} for entry in entries]
    return map_history(
        loaded.catalogue,
        known,
        [str(event["item_id"]) for event in events],
        [seconds(event.get("time")) for event in events],
        [event.get("type") for event in events],
        loaded.changes.posted_types,
    )
