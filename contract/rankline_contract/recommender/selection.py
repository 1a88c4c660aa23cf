"""Picks items from what retrieval returned, and the candidates for the ranker."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..catalogue.eligibility import Eligible
from ..catalogue.index import ItemIndex
from ..catalogue.items import GATHER_COST, NO_ITEMS
from ..catalogue.pairs import Related
from ..catalogue.trends import Trends
from .history import History
from .order import Scored
from .settings import Settings

NO_SCORES = np.empty(0, np.float32)
# The index's own scores are rounded, so a few more than are wanted get their exact ones.
_RESCORED_SPARE = 4
# A first search makes room for this many banned items. If more are in the way, it goes deeper.
_BANNED_SPARE = 128


@dataclass(slots=True)
class Retrieved:
    """One row of the retrieval model's output: a shortlist, best first, and the user's vector.

    In a release with an index, the shortlist is empty.
    """

    items: np.ndarray
    scores: np.ndarray
    user_vector: np.ndarray
    answered: bool = True
    """False, with a vector of zeros, if retrieval has met no item of the history."""
    related: Related | None = None
    """What the item-to-item counts have on the history, for a list that gives reasons."""

    @property
    def vector(self) -> np.ndarray | None:
        return self.user_vector if self.answered else None


def best_first(items: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The top `k`, ties by item index."""
    if len(items) > 2 * k:
        # Written so that a NaN stays in, to be noticed, and never shortens the list.
        contenders = ~(scores < np.partition(scores, -k)[-k])
        items, scores = items[contenders], scores[contenders]
    order = np.lexsort((items, -scores))[:k]
    return items[order], scores[order]


def seen_items(history: History, settings: Settings) -> np.ndarray:
    """What `exclude_seen` leaves out."""
    if settings.event_types is None:
        return history.items if history.browsed is None else history.items[~history.browsed]
    seen = np.array(settings.event_types.seen)
    if history.types is None:
        return history.items if seen[0] else NO_ITEMS
    return history.items[seen[history.types]]


def top_retrieved(
    retrieved: Retrieved, eligible: Eligible, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The best `k` eligible items of the whole catalogue, even where the shortlist runs out."""
    return best_first(*_top_in_any_order(retrieved, eligible, k), k)


def _top_in_any_order(
    retrieved: Retrieved, eligible: Eligible, k: int
) -> tuple[np.ndarray, np.ndarray]:
    kept = eligible.keeps(retrieved.items).nonzero()[0][:k]
    if len(kept) < k:
        return nearest(retrieved.user_vector, eligible, k)
    items, scores = retrieved.items[kept], retrieved.scores[kept]
    if len(returned := eligible.returned()):
        items = np.concatenate((items, returned))
        scores = np.append(scores, eligible.catalogue.vectors[returned] @ retrieved.user_vector)
        return best_first(items, scores, k)
    return items, scores


def nearest(vector: np.ndarray, eligible: Eligible, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Search the catalogue. An index only proposes items: their scores are always exact."""
    catalogue = eligible.catalogue
    index = catalogue.search_index
    items = None if index is None else _from_index(index, vector, eligible, k)
    items = eligible.items() if items is None else np.concatenate((items, eligible.returned()))
    return best_first(items, catalogue.cosines(items, vector), k)


def _from_index(
    index: ItemIndex, vector: np.ndarray, eligible: Eligible, k: int
) -> np.ndarray | None:
    """None where scoring every eligible item is the better way.

    Searching deeper and filtering afterwards keeps the tuned recall under any filter. A search
    that skipped items would fill its list with strays whenever the filter keeps a far region.
    """
    share = eligible.share()
    if not share:
        return None
    wanted = k + k // 16 + _RESCORED_SPARE
    depth = wanted + min(len(eligible.banned), _BANNED_SPARE)
    if share < 1:
        depth = int(with_room(depth, share))
    while depth <= index.depths[-1]:
        if share < 1 and share * eligible.catalogue.offered * GATHER_COST < index.scanned(depth):
            break
        items = index.search(vector, depth)
        items = items[eligible.keeps(items)]
        if len(items) >= k:
            return items[:wanted]
        depth *= 4
    return None


def with_room(count: int, share: float) -> float:
    """A list this long nearly always holds `count` items of a random `share` of the catalogue."""
    return (count + 3 * math.sqrt(count * (1 - share))) / share


def top_popular(eligible: Eligible, trends: Trends, k: int) -> np.ndarray:
    matches, depth = eligible.matches, 2 * k + min(len(eligible.banned), _BANNED_SPARE)
    while True:
        items = trends.top(depth) if matches is None else matches.most_popular(trends, depth)
        kept = items[eligible.keeps(items)][:k]
        if len(kept) == k or len(items) < depth:
            return kept
        depth *= 8


def top_by_baseline(
    own: tuple[np.ndarray, np.ndarray], trends: Trends, eligible: Eligible, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Its `own` items by their scores, then popular ones."""
    kept = eligible.keeps(own[0])
    items, scores = best_first(own[0][kept], own[1][kept], k)
    rest = top_popular(eligible.without(items), trends, k - len(items))
    return np.concatenate((items, rest)), np.concatenate((scores, trends.scores[rest]))


def propose(
    retrieved: Retrieved,
    own: Scored,
    paired: Scored | None,
    eligible: Eligible,
    count: int,
    trends: Trends,
    trending: int,
) -> np.ndarray:
    """Up to `count` candidates in index order.

    At most half are the user's `own` and `trending` of them popular. Those `paired` with the user's
    give up to half of the rest, and retrieval the others. Where it has not answered, those are
    popular too.
    """
    items = _best_in_any_order(own, eligible, count // 2)
    if trending := trending if retrieved.answered else count - len(items):
        items = np.concatenate((items, top_popular(eligible.without(items), trends, trending)))
    if paired is not None:
        room = (count - len(items)) // 2
        items = np.concatenate((items, _best_in_any_order(paired, eligible.without(items), room)))
    if retrieved.answered:
        found, _ = _top_in_any_order(retrieved, eligible.without(items), count - len(items))
        items = np.concatenate((items, found))
    items.sort()
    return items


def _best_in_any_order(scored: Scored, eligible: Eligible, k: int) -> np.ndarray:
    kept = eligible.keeps(scored[0]).nonzero()[0]
    items = scored[0].take(kept)
    if not 0 < k < len(items):
        return items[:k]
    scores = scored[1].take(kept)
    best = (scores >= np.partition(scores, -k)[-k]).nonzero()[0]
    return items.take(best) if len(best) == k else best_first(items[best], scores[best], k)[0]
