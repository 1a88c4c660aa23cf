"""Picks items from what retrieval returned, and the candidates for the ranker."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .catalogue import Catalogue
from .history import History
from .settings import Settings

NO_ITEMS = np.empty(0, np.int32)


@dataclass(slots=True)
class Retrieved:
    """One row of the retrieval model's output: a shortlist, best first, and the user's vector."""

    items: np.ndarray
    scores: np.ndarray
    user_vector: np.ndarray


def best_first(items: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The top `k`, ties by item index."""
    if len(items) > 4 * k:
        contenders = scores >= np.partition(scores, -k)[-k]
        items, scores = items[contenders], scores[contenders]
    order = np.lexsort((items, -scores))[:k]
    return items[order], scores[order]


def seen_items(history: History, settings: Settings) -> np.ndarray:
    """What `exclude_seen` leaves out."""
    if settings.event_types is None:
        return history.items
    seen = np.array(settings.event_types.seen)
    if history.types is None:
        return history.items if seen[0] else NO_ITEMS
    return history.items[seen[history.types]]


def allowed_items(banned: np.ndarray, catalogue: Catalogue) -> np.ndarray:
    allowed = np.ones(len(catalogue), np.bool_)
    allowed[banned] = False
    return allowed


def top_retrieved(
    retrieved: Retrieved, allowed: np.ndarray, k: int, catalogue: Catalogue
) -> tuple[np.ndarray, np.ndarray]:
    """The best `k` allowed items of the whole catalogue, even where the shortlist runs out."""
    kept = allowed[retrieved.items].nonzero()[0][:k]
    if len(kept) == k:
        return best_first(retrieved.items[kept], retrieved.scores[kept], k)
    items = allowed.nonzero()[0]
    return best_first(items, (catalogue.vectors @ retrieved.user_vector)[items], k)


def top_popular(allowed: np.ndarray, k: int, catalogue: Catalogue) -> tuple[np.ndarray, np.ndarray]:
    order = catalogue.most_popular_first
    items = order[allowed[order]][:k]
    return items, catalogue.recent_popularity[items]


def propose(
    retrieved: Retrieved, seen: np.ndarray, allowed: np.ndarray, count: int, catalogue: Catalogue
) -> np.ndarray:
    """Up to `count` candidates in index order, at most half of them for having been seen.

    `allowed` is used up.
    """
    again = _most_habitual(seen[allowed[seen]], count // 2)
    allowed[again] = False
    fresh, _ = top_retrieved(retrieved, allowed, count - len(again), catalogue)
    return np.sort(np.concatenate((again, fresh)))


def _most_habitual(seen: np.ndarray, count: int) -> np.ndarray:
    if not len(seen) or not count:
        return NO_ITEMS
    items, places = np.unique(seen, return_inverse=True)
    if len(items) <= count:
        return items
    later_counts_more = np.arange(1, len(seen) + 1)
    return best_first(items, np.bincount(places, later_counts_more), count)[0]
