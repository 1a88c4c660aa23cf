"""Simple recommenders that a model has to beat. They know the same events as the model."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rankline_contract.catalogue.items import RECENT_POPULARITY
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.selection import best_first

from ..data.dataset import Dataset
from .metrics import TOP


class Baselines:
    def __init__(self, data: Dataset, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        counts = np.bincount(data.items[data.is_target], minlength=len(data.item_ids))
        # Below one, so that it only breaks ties between counts of baskets.
        self.popularity_share = counts / (counts.max() + 1)

    def by_name(self) -> dict[str, Callable[[Query], np.ndarray]]:
        return {
            "popularity": self.popularity,
            "recent-popularity": self.recent_popularity,
            "buy-again": self.buy_again,
        }

    def popularity(self, query: Query) -> np.ndarray:
        return self._top(query, self.popularity_share)

    def recent_popularity(self, query: Query) -> np.ndarray:
        """As of the request's time."""
        table = self.pipeline.catalogue.popularity_at(query.time)
        return self._top(query, table[:, RECENT_POPULARITY].astype(np.float32))

    def buy_again(self, query: Query) -> np.ndarray:
        """The user's own items by the number of baskets that held them, then by popularity."""
        items, times = query.history.items, query.history.times
        if times is not None:
            basket = np.append(0, np.diff(times) != 0).cumsum()
            size = len(self.popularity_share)
            items = np.unique(basket * size + items) % size
        counts = np.bincount(items, minlength=len(self.popularity_share))
        return self._top(query, counts + self.popularity_share)

    def _top(self, query: Query, scores: np.ndarray) -> np.ndarray:
        items = self.pipeline.allowed(query).nonzero()[0]
        return best_first(items, scores[items], TOP)[0]
