"""Says why each item is in a list, from the evidence that the list's own source had."""

from __future__ import annotations

import numpy as np

from ..catalogue.items import Catalogue
from ..catalogue.pairs import NEXT, Related
from ..catalogue.trends import Trends
from .baselines import POPULAR
from .event_types import UNTYPED, EventTypes, Meaning, meaning
from .history import History
from .list_rules import Page
from .order import FROM_MODEL, Order
from .query import Reason

PINNED, BOOSTED, TRENDING, PREDICTED = "pinned", "boosted", "trending", "predicted"
BOUGHT_BEFORE, SEEN_BEFORE = "bought_before", "seen_before"
FOLLOWS, GOES_WITH, SIMILAR = "follows", "goes_with", "similar"
UNKNOWN = "unknown"

_LATEST_EVENTS, _LEAST_LIKENESS, _TRENDING_ITEMS = 32, 0.5, 100


def reasons(
    items: list[int],
    order: Order,
    page: Page | None,
    history: History,
    event_types: EventTypes | None,
    trends: Trends,
    catalogue: Catalogue,
) -> list[Reason]:
    """The first that holds: a rule, the user's own, a pair, likeness, what is trending."""
    found: dict[int, tuple[str, int | None]] = {}
    listed = np.array(items, np.int32)
    if order.anchor is None and order.source != POPULAR:
        found = _own(listed, history, event_types)
    for related in filter(None, (order.companions, order.related)):
        if len(found) < len(items):
            found = _paired(listed, related) | found
    if page is not None:
        found |= dict.fromkeys(page.boosted, (BOOSTED, None))
        found |= dict.fromkeys(page.pinned, (PINNED, None))
    rest = [item for item in items if item not in found]
    if order.source != FROM_MODEL:
        found |= dict.fromkeys(rest, (TRENDING, None))
    elif order.anchor is not None:
        found |= dict.fromkeys(rest, (SIMILAR, order.anchor))
    elif rest:
        found |= _alike(rest, history.items[-_LATEST_EVENTS:], trends, catalogue)
    return [
        {"kind": kind} if other is None else {"kind": kind, "item_id": catalogue.ids[other]}
        for kind, other in map(found.__getitem__, items)
    ]


def _own(
    items: np.ndarray, history: History, event_types: EventTypes | None
) -> dict[int, tuple[str, int | None]]:
    """The events of a log without types count as purchases."""
    bought = history.items
    if event_types is not None:
        buys = [name == UNTYPED or meaning(name) is Meaning.PURCHASE for name in event_types.names]
        bought = bought[
            np.take(buys, np.zeros_like(bought) if history.types is None else history.types)
        ]
    elif history.browsed is not None:
        bought = bought[~history.browsed]
    seen = set(items.tolist()).intersection(history.items.tolist())
    purchases = seen if bought is history.items else seen.intersection(bought.tolist())
    return {item: (BOUGHT_BEFORE if item in purchases else SEEN_BEFORE, None) for item in seen}


def _paired(items: np.ndarray, related: Related) -> dict[int, tuple[str, int | None]]:
    """Each one's strongest pair."""
    wanted = np.sort(items)
    entries = (
        wanted.take(wanted.searchsorted(related.items), mode="clip") == related.items
    ).nonzero()[0]
    entries = entries[related.terms()[entries].argsort(kind="stable")]
    relations = related.strengths[entries, NEXT:].argmax(1).tolist()
    origins = related.origins[related.sources[entries]].tolist()
    # Of an item's entries, the last stands.
    return {
        item: (GOES_WITH if relation else FOLLOWS, origin)
        for item, relation, origin in zip(
            related.items[entries].tolist(), relations, origins, strict=True
        )
    }


def _alike(
    items: list[int], latest: np.ndarray, trends: Trends, catalogue: Catalogue
) -> dict[int, tuple[str, int | None]]:
    popular = set(trends.top(_TRENDING_ITEMS).tolist())
    found: dict[int, tuple[str, int | None]] = {
        item: (TRENDING if item in popular else PREDICTED, None) for item in items
    }
    likeness = catalogue.likeness(np.array(items), latest)
    for item, row in zip(items, likeness, strict=True):
        if len(row) and row[nearest := row.argmax()] >= _LEAST_LIKENESS:
            found[item] = SIMILAR, latest.item(nearest)
    return found
