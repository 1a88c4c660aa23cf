"""The counts that stand beside a run's models: popularity over time, and pairs of items."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from rankline_contract.base.arrays import Arrays

from .data.dataset import Dataset
from .data.pair_counts import Blend, PairCounts
from .data.popularity import Timeline


@dataclass
class Counting:
    half_lives: np.ndarray
    transitions: bool
    """Whether posted events count what visitors go on to, too."""
    baskets: bool
    source_events: int
    blend: Blend = field(default_factory=Blend)
    _latest: tuple[np.ndarray, PairCounts] | None = None

    def timeline(self, data: Dataset) -> Timeline:
        return Timeline(data, self.half_lives, self.transitions)

    def pairs(self, data: Dataset) -> PairCounts:
        """Each stage of a run asks several times about the same part of the log."""
        if self._latest is None or not np.array_equal(self._latest[0], data.offsets):
            self._latest = data.offsets, PairCounts.of(data, self.baskets, self.source_events)
        return self._latest[1]

    def arrays(self, data: Dataset) -> Arrays:
        """What a release of these events stores."""
        return self.timeline(data).arrays() | self.pairs(data).arrays(self.blend)
