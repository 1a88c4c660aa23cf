"""Orders that start from items, not from a user: what is like one, and what goes with some."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..base.ragged import summed
from ..catalogue.eligibility import Eligible
from ..catalogue.items import NO_ITEMS, Catalogue
from ..catalogue.pairs import Related
from ..catalogue.terms import terms_of
from .order import Best, Order, Scored, scoring
from .selection import NO_SCORES, best_first, nearest

# The vectors' share of likeness, from an item with no events to one with many. It is halfway at
# this share of the average item's.
_LEAST_TRUST, _MOST_TRUST, _HALFWAY = 0.2, 0.6, 0.3
_LENDERS = 5
# With a basket, the model's first item scores 1 / 4, and the best companion this much.
_PLACE_OFFSET, _COMPANION_WEIGHT = 3, 0.3


def similar(item: int, eligible: Eligible, depth: int) -> Order | None:
    """None for an item that has neither a vector nor a term in common with another."""
    best = _likeness(item, eligible.catalogue)
    return best and Order(*best(eligible, depth), best, anchor=item)


def together(item: int, eligible: Eligible, depth: int) -> Order | None:
    """Where the item has too few pairs, similar items follow them."""
    related, paired, scores = _companions(np.array([item], np.int32), eligible)
    order = similar(item, eligible.without(paired), depth)
    if order is None or order.best is None:
        return None
    items, scores = best_first(paired, scores, len(paired))
    items, scores = np.append(items, order.items), np.pad(scores, (0, len(order.items)))
    return Order(items, scores, scoring(order.best, 0), related=related, anchor=item)


def with_basket(order: Order, basket: np.ndarray, eligible: Eligible) -> Order:
    """The models predict the next basket, and the pairs know what completes this one."""
    related, paired, scores = _companions(basket, eligible)
    if order.best is None:
        paired, scores = (a[np.isin(paired, order.items)] for a in (paired, scores))
    if not len(paired):
        return order
    by_place = 1 / (_PLACE_OFFSET + np.arange(1, len(order.items) + 1))
    items, scores = summed(
        np.append(order.items, paired), np.append(by_place, _COMPANION_WEIGHT * scores)
    )
    items, scores = best_first(items, scores, len(items))
    best = order.best and scoring(order.best, 0)
    return replace(order, items=items, scores=scores, best=best, companions=related)


def _companions(
    items: np.ndarray, eligible: Eligible
) -> tuple[Related | None, np.ndarray, np.ndarray]:
    """The eligible ones in index order. The best of all scores 1."""
    catalogue = eligible.catalogue
    if catalogue.pairs is None:
        return None, NO_ITEMS, NO_SCORES
    related = catalogue.pairs.companions(items, catalogue.relative_popularity)
    paired, scores = related.scored()
    kept = eligible.keeps(paired)
    return related, paired[kept], scores[kept] / scores.max(initial=1e-9)


def _likeness(item: int, catalogue: Catalogue) -> Best | None:
    """A rare item's vector is mostly chance, so its words and attributes count for more."""
    alike, cosines = NO_ITEMS, NO_SCORES
    if catalogue.terms is not None:
        alike, cosines = catalogue.terms.alike(terms_of(catalogue.attributes, item))
    if catalogue.unlearned is None or not catalogue.unlearned[item]:
        vector, events = catalogue.vectors[item], catalogue.relative_popularity(np.array([item]))[0]
    else:
        lenders = best_first(alike, cosines, _LENDERS)[0]
        vector, events = catalogue.vectors_of(lenders).sum(0) / _LENDERS, 0
        if not vector.any():
            return None
    if not (alike != item).any():
        return lambda eligible, count: nearest(vector, eligible, count)
    trust = _LEAST_TRUST + (_MOST_TRUST - _LEAST_TRUST) * events / (events + _HALFWAY)

    def best(eligible: Eligible, count: int) -> Scored:
        kept = eligible.keeps(alike)
        scores = (1 - trust) * cosines[kept] + trust * catalogue.cosines(alike[kept], vector)
        near, near_scores = nearest(vector, eligible, count)
        others = ~np.isin(near, alike)
        items = np.append(alike[kept], near[others])
        return best_first(items, np.append(scores, trust * near_scores[others]), count)

    return best
