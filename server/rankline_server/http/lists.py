"""From a list's request to a query on one release, and from the answer to the reply's fields."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankline_contract.catalogue.conditions import parse_filter
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.clicks.second_stage import NO_RANKER, ClickPipeline
from rankline_contract.errors import RequestError
from rankline_contract.manifest.live import LIVE
from rankline_contract.recommender.cursors import read_cursor, write_cursor
from rankline_contract.recommender.history import NO_HISTORY, History
from rankline_contract.recommender.mapping import (
    StoredEvent,
    add_basket,
    add_stored,
    map_history,
    stored_dislikes,
)
from rankline_contract.recommender.query import MAX_K, Answer, ListRules, Query

from ..common.times import seconds
from ..loading.release import LoadedRelease
from .schemas import RULE_FIELDS, ItemRequest, ListFields, RankRequest

RANKED_ROUTES = ("recommend", "rank")


def query_of(
    loaded: LoadedRelease, request: Any, stored: Sequence[StoredEvent] = (), is_logged: bool = False
) -> Query:
    """`request` is any list's, with its placement filled in. Any thread may do it."""
    catalogue, is_personal = loaded.catalogue, not isinstance(request, ItemRequest)
    query = Query(_history(loaded, request, stored), explain=request.explain)
    if type(request) is not ItemRequest:
        query.time = int(time.time()) if request.time is None else seconds(request.time)
    if type(request) is RankRequest:
        query.candidates = list(map(str, request.candidates))
        if request.diversity and len(query.candidates) > MAX_K:
            raise RequestError(f"diversity takes at most {MAX_K:,} candidates.")
    else:
        query.k = request.k
    query.exclude_seen = request.exclude_seen if is_personal else bool(request.exclude_seen)
    if request.max_seen == 0:
        query.exclude_seen = True
    if request.exclude or request.basket:
        query.exclude = list(map(str, (*(request.exclude or ()), *(request.basket or ()))))
    if request.filter:
        query.filter = parse_filter(request.filter)
        catalogue.check_filter(query.filter)
    if isinstance(request.attributes, list):
        catalogue.attributes.check(request.attributes)
    if not RULE_FIELDS.isdisjoint(request.model_fields_set):
        query.rules = rules_of(request, catalogue)
        if request.pin and (unknown := catalogue.look_up([str(p["id"]) for p in request.pin])[1]):
            unknown = list(dict.fromkeys([*query.history.unknown_items, *unknown]))
            query.history = replace(query.history, unknown_items=unknown)
    if request.basket and is_personal:
        _add_basket(query, list(dict.fromkeys(map(str, request.basket))), loaded)
    if is_personal and isinstance(pipeline := loaded.pipeline, ClickPipeline):
        context = request.context
        if context and is_logged:
            # The other columns are for the next ranker to learn from.
            context = {n: v for n, v in context.items() if n in pipeline.scorer.readable.known}
        query.goal = pipeline.goal(request.user_id, context, request.objective, request.placement)
    return query


def check_objective(objective: dict[str, Any], loaded: LoadedRelease) -> None:
    if not isinstance(loaded.pipeline, ClickPipeline):
        raise RequestError(NO_RANKER)
    loaded.pipeline.terms(objective)


def refuse_idle_objective(request: Any, loaded: LoadedRelease, route: str) -> None:
    if getattr(request, "objective", None) is not None:
        if route not in RANKED_ROUTES:
            raise RequestError(f"{route} has no second stage, so it takes no objective.")
        if not isinstance(loaded.pipeline, ClickPipeline):
            raise RequestError(NO_RANKER)


def rules_of(fields: ListFields, catalogue: Catalogue) -> ListRules | None:
    """None if they would change nothing."""
    rules = ListRules(max_per=fields.max_per or {}, max_seen=fields.max_seen or None)
    rules.diversity = fields.diversity or 0
    catalogue.attributes.check(rules.max_per)
    for place, boost in enumerate(fields.boost or ()):
        if (conditions := parse_filter(boost["filter"], f"boost[{place}].filter")) is None:
            raise RequestError(f"boost[{place}].filter is empty, so it would boost every item.")
        catalogue.check_filter(conditions)
        rules.boosts.append((conditions, boost["factor"]))
    if fields.pin:
        ids = {pin["position"]: str(pin["id"]) for pin in fields.pin}
        if len(set(ids.values())) < len(fields.pin):
            raise RequestError("Two pins have the same position, or the same item.")
        rules.pins = {at: catalogue.index[id_] for at, id_ in ids.items() if id_ in catalogue.index}
    if (cursor := getattr(fields, "cursor", None)) is not None:
        rules.cursor = read_cursor(cursor)
    changes = rules.boosts or rules.pins or rules.max_per or rules.max_seen or rules.diversity
    return rules if changes or cursor is not None else None


def reply_of(
    loaded: LoadedRelease, request: Any, query: Query, answer: Answer, variant: str = LIVE
) -> dict[str, Any]:
    ids = answer.item_ids
    pairs = zip(ids, answer.scores, strict=True)
    items: list[dict[str, Any]] = [{"id": item_id, "score": score} for item_id, score in pairs]
    details: dict[str, Sequence[Any]] = {}
    if request.attributes:
        names = None if request.attributes is True else request.attributes
        details["attributes"] = [loaded.catalogue.attributes_of(id_, names) for id_ in ids]
    if request.titles:
        details["title"] = loaded.release.titles.of(ids, query.history.items)
    if answer.reasons is not None:
        details["reason"] = answer.reasons
    for name, values in details.items():
        for item, value in zip(items, values, strict=True):
            item[name] = value
    reply: dict[str, Any] = {
        "items": items,
        "release": loaded.name,
        "variant": variant,
        "source": answer.source,
        "unknown_items": answer.unknown_items,
    }
    if query.rules is not None and query.rules.cursor is not None:
        reply["next_cursor"] = write_cursor(query.rules.cursor, ids) if answer.has_more else None
    return reply


def _add_basket(query: Query, ids: list[str], loaded: LoadedRelease) -> None:
    basket = map_history(loaded.catalogue, None, ids, [query.time] * len(ids))
    if len(basket.items):
        query.basket = basket.items
        query.history = add_basket(query.history, basket, loaded.pipeline.settings.event_types)


def _history(loaded: LoadedRelease, request: Any, stored: Sequence[StoredEvent]) -> History:
    past, catalogue = loaded.logged_history(request.user_id), loaded.catalogue
    is_personal = not isinstance(request, ItemRequest)
    if not (is_personal or request.titles or request.exclude_seen or request.max_seen is not None):
        history = NO_HISTORY
    elif is_personal and request.history is not None:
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
