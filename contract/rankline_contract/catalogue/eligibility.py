"""Which items one query may be shown, told without a pass over the catalogue."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .filters import Matches
from .items import Catalogue

# Up to this size, a fresh mask of the catalogue is quicker than sorting the banned items.
_MASKED_ITEMS = 1 << 16


@dataclass(slots=True)
class Eligible:
    catalogue: Catalogue
    banned: np.ndarray
    matches: Matches | None = None

    def keeps(self, items: np.ndarray) -> np.ndarray:
        """Whether each of `items` is eligible."""
        available = self.catalogue.available
        if not len(self.banned):
            kept = available.take(items)
        elif len(available) <= _MASKED_ITEMS:
            mask = available.copy()
            mask[self.banned] = False
            kept = mask.take(items)
        else:
            banned = np.sort(self.banned)
            kept = banned.take(banned.searchsorted(items), mode="clip") != items
            kept &= available.take(items)
        if self.matches is not None:
            kept &= self.matches.mask.take(items)
        return kept

    def without(self, items: np.ndarray) -> Eligible:
        banned = np.concatenate((self.banned, items)) if len(self.banned) else items
        return Eligible(self.catalogue, banned, self.matches)

    def returned(self) -> np.ndarray:
        """Those that retrieval and the search index lack."""
        items = self.catalogue.returned
        return items[self.keeps(items)] if len(items) else items

    def share(self) -> float:
        """About what part of the offered items is available and passes the filter."""
        size = self.catalogue.offered
        share = 1 - self.catalogue.unavailable_count / size
        return share if self.matches is None else share * min(self.matches.count / size, 1)

    def mask(self) -> np.ndarray:
        available = self.catalogue.available
        mask = available.copy() if self.matches is None else available & self.matches.mask
        mask[self.banned] = False
        return mask

    def items(self) -> np.ndarray:
        """All of them, in index order."""
        if self.matches is None or self.matches.listed is None:
            return self.mask().nonzero()[0]
        return self.matches.listed[self.keeps(self.matches.listed)]
