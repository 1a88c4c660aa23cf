"""What a model or a baseline hands to the last step of a list."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..catalogue.eligibility import Eligible
from ..catalogue.pairs import Related

FROM_MODEL = "model"
_ROUNDING = 1e-5

Scored = tuple[np.ndarray, np.ndarray]
Best = Callable[[Eligible, int], Scored]
"""So many of the best among some items, best first."""


@dataclass(slots=True)
class Order:
    """A shortlist of eligible items, best first."""

    items: np.ndarray
    scores: np.ndarray
    best: Best | None
    """Goes on past the shortlist. None if that is all there is."""
    source: str = FROM_MODEL
    related: Related | None = None
    """The pairs of items that it drew on."""
    anchor: int | None = None
    """The item that the list is about."""
    companions: Related | None = None
    """The pairs of a basket's items."""
    user_vector: np.ndarray | None = None
    """Retrieval's, if it answered."""

    def score_of(self, item: int) -> float:
        """One that missed the shortlist gets its lowest."""
        own = self.scores[self.items == item]
        return float(own[0] if len(own) else self.scores.min() if len(self.scores) else 0)

    def place_of(self, alone: Eligible) -> float:
        """Of the one item that is eligible. Past the shortlist, the gap in score is added."""
        assert self.best is not None
        (score,) = self.best(alone, 1)[1]
        gap = max(self.scores.min(initial=np.inf) - score, 0) if len(self.scores) else 0
        return float(1 + np.count_nonzero(self.scores > score + _ROUNDING) + gap)

    def has_any(self, eligible: Eligible) -> bool:
        if eligible.keeps(self.items).any():
            return True
        return self.best is not None and bool(eligible.mask().any())


def scoring(best: Best, score: float) -> Best:
    """The same order with one score, for items whose own would be on another scale."""

    def level(eligible: Eligible, count: int) -> Scored:
        items = best(eligible, count)[0]
        return items, np.full(len(items), score)

    return level
