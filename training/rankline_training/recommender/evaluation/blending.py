"""Chooses the windows and the smoothing of the item-to-item counts, on validation requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rankline_contract.base.ragged import Ragged, entries_of
from rankline_contract.catalogue.pairs import latest_steps
from rankline_contract.recommender.selection import seen_items
from rankline_contract.recommender.settings import Settings

from ..data.pair_counts import Blend, PairCounts
from ..data.split import Case

_CHOICES = {
    # With none, every pair that was met once would tie.
    "damping": (0.1, 0.25, 0.5, 0.75),
    "fading": (0.3, 0.45, 0.6, 0.75, 0.9),
    "smoothing": (0.25, 1.0, 4.0, 16.0, 64.0),
    "window": (0.2, 0.5, 0.7),
    "precedes": (0.0, 0.1, 0.3),
    "together": (0.0, 0.3, 1.0),
}
_ROUNDS = 2
# Fewer requests would choose by chance.
_LEAST_CASES = 300
# A sparse log needs many requests to tell blends apart, and its short histories afford them.
_MOST_EVENTS = 50_000


def choose_blend(pairs: PairCounts, cases: Sequence[Case], settings: Settings) -> Blend:
    """One setting at a time. A tie keeps what stands."""
    if len(cases) < _LEAST_CASES or not len(pairs.items):
        return Blend()
    events = np.cumsum([min(len(c.query.history.items), pairs.source_events) for c in cases])
    count = int(events.searchsorted(_MOST_EVENTS))
    trial, best = _Trial(pairs, cases[:count], settings), Blend()
    scores = {best: trial.score(best)}
    for name, values in list(_CHOICES.items()) * _ROUNDS:
        for blend in [replace(best, **{name: value}) for value in values]:
            if blend not in scores:
                scores[blend] = trial.score(blend)
            best = blend if scores[blend] > scores[best] else best
    return best


class _Trial:
    """All the cases' rows in flat arrays, since dozens of blends are tried on them."""

    def __init__(self, pairs: PairCounts, cases: Sequence[Case], settings: Settings) -> None:
        size, count = len(pairs.popularity), pairs.source_events
        histories = [case.query.history for case in cases]
        latest, self.ago = latest_steps(histories, count, pairs.baskets)
        entries, sources = entries_of(pairs.offsets, latest.items)
        keys = latest.rows[sources] * size + pairs.items[entries]
        used = np.bincount(entries, minlength=len(pairs.items)) > 0
        self.counts, self.popularity = pairs.counts[used], pairs.popularity[pairs.items[used]]
        self.entries, self.sources = (used.cumsum() - 1)[entries], sources
        keys, self.slots = np.unique(keys, return_inverse=True)
        seen = [seen_items(h, settings)[: None if settings.exclude_seen else 0] for h in histories]
        self.allowed = ~_among(keys, seen, size)
        hits = (_among(keys, [case.targets for case in cases], size) & self.allowed).nonzero()[0]
        owners = keys // size
        self.worth = 1 / np.array([len(case.targets) for case in cases])[owners[hits]]
        self.hits, self.owners = hits, owners << 32

    def score(self, blend: Blend) -> float:
        """DCG with no cut-off, which is steadier than that of the top ten."""
        strengths = blend.strengths(self.counts, self.popularity)
        terms = strengths.take(self.entries) * (blend.fading**self.ago).take(self.sources)
        scores = (np.bincount(self.slots, terms) * self.allowed).astype(np.float32)
        # The bits of positive floats sort as the floats do.
        keys = self.owners + (2**31 - scores.view(np.int32).astype(np.int64))
        ranked, own = np.sort(keys), keys[self.hits]
        middle = (ranked.searchsorted(own) + ranked.searchsorted(own, "right") - 1) / 2
        places = middle - ranked.searchsorted(self.owners[self.hits])
        return float(self.worth @ (1 / np.log2(places + 2)))


def _among(keys: np.ndarray, rows: Sequence[np.ndarray], size: int) -> np.ndarray:
    wanted, found = Ragged(rows, size).keys, np.zeros(len(keys) + 1, np.bool_)
    places = keys.searchsorted(wanted)
    found[places[np.append(keys, -1)[places] == wanted]] = True
    return found[:-1]
