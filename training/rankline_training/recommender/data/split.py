"""Chooses the events that validation and test hold out."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from rankline_contract.errors import ConfigError
from rankline_contract.recommender.query import Query

from ..config import Split
from .dataset import Dataset

# A warm start tests on about this many of its newest steps, and on half of them at most.
_WARM_TEST_STEPS = 5_000


@dataclass(frozen=True)
class Case:
    """A request, and the distinct items that its user chose next."""

    query: Query
    targets: np.ndarray

    def asking(self, **changes: object) -> Case:
        return Case(replace(self.query, **changes), self.targets)  # type: ignore[arg-type]


@dataclass(frozen=True)
class HeldOutEvents:
    ends: np.ndarray
    """For each user, the first event that a model measured on these must not see."""
    users: np.ndarray
    """Those with both a history and something to predict."""
    target_starts: np.ndarray
    target_ends: np.ndarray

    def sample(self, limit: int | None = None, seed: int = 0) -> HeldOutEvents:
        """In a seeded random order, so that any slice is a fair sample."""
        return self.only(np.random.default_rng(seed).permutation(len(self.users))[:limit])

    def only(self, rows: np.ndarray) -> HeldOutEvents:
        return HeldOutEvents(
            self.ends, self.users[rows], self.target_starts[rows], self.target_ends[rows]
        )

    def cases(self, data: Dataset, limit: int | None = None, seed: int = 0) -> list[Case]:
        return self.sample(limit, seed).cases_in_order(data)

    def cases_in_order(self, data: Dataset) -> list[Case]:
        cases = []
        for row, user in enumerate(self.users):
            events = slice(self.target_starts[row], self.target_ends[row])
            time = None if data.times is None else int(data.times[events.start])
            query = Query(data.history(user, self.ends[user]), time=time)
            cases.append(Case(query, np.unique(data.items[events][data.is_target[events]])))
        return cases


def split(data: Dataset, config: Split) -> tuple[HeldOutEvents, HeldOutEvents]:
    """Validation and test."""
    everything = data.offsets[1:]
    baskets = config.method != "last-item"
    if config.method != "time":
        test = _last_step(data, everything, baskets)
        return _last_step(data, test.ends, baskets), test
    if data.times is None:
        raise ConfigError("split.method=time needs a log with times. Name them with --time-column.")
    cuts = np.quantile(data.times, [1 - 2 * config.share, 1 - config.share])
    test = _first_step_after(data, data.times >= cuts[1], everything)
    return _first_step_after(data, data.times >= cuts[0], test.ends), test


def split_fresh(data: Dataset, config: Split) -> tuple[HeldOutEvents, HeldOutEvents]:
    """A warm start's training set for the ranker, and its test. The earlier run has met neither."""
    assert data.fresh is not None
    baskets, everything = config.method != "last-item", data.offsets[1:]
    starts, stops = data.steps(baskets)
    learned_ends = data.offsets[:-1].copy()
    np.maximum.at(learned_ends, data.users[~data.fresh], stops[~data.fresh])
    unmet = starts >= learned_ends[data.users]
    testable = np.unique(starts[unmet & data.is_target & (starts > data.offsets[data.users])])
    held_out = np.zeros(len(unmet), np.bool_)
    if len(testable):
        moments = np.sort(data.clock[testable])
        cut = moments[max(len(moments) // 2, len(moments) - _WARM_TEST_STEPS)]
        held_out = unmet & (data.clock >= cut) & (starts > data.offsets[data.users])
    test = _first_step_after(data, held_out, everything, baskets)
    last = _last_step(data, test.ends, baskets)
    ranked = last.only(unmet[last.target_starts])
    return replace(ranked, ends=np.maximum(ranked.ends, learned_ends)), test


def _last_step(data: Dataset, ends: np.ndarray, baskets: bool) -> HeldOutEvents:
    starts, stops = data.steps(baskets)
    targets = _targets_before(data, ends)
    last = targets[np.diff(data.users[targets], append=-1) != 0]
    last = last[starts[last] > data.offsets[data.users[last]]]
    ends = ends.copy()
    ends[data.users[last]] = starts[last]
    return HeldOutEvents(ends, data.users[last], starts[last], stops[last])


def _first_step_after(
    data: Dataset, after_cut: np.ndarray, ends: np.ndarray, baskets: bool = True
) -> HeldOutEvents:
    starts, stops = data.steps(baskets)
    earlier = np.bincount(data.users[~after_cut], minlength=len(ends))
    targets = _targets_before(data, ends)
    targets = targets[after_cut[targets]]
    first = targets[np.diff(data.users[targets], prepend=-1) != 0]
    first = first[earlier[data.users[first]] > 0]
    return HeldOutEvents(
        data.offsets[:-1] + earlier, data.users[first], starts[first], stops[first]
    )


def _targets_before(data: Dataset, ends: np.ndarray) -> np.ndarray:
    return (data.is_target & (np.arange(len(data.items)) < ends[data.users])).nonzero()[0]
