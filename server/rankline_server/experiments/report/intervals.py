"""Rates and their intervals, when each user brings any number of lists that are much alike.

The spread between users gives an effective number of lists, as in a clustered survey. Wilson's
interval on that number stays within 0 and 1, and has a width even with no conversions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

Interval = tuple[float, float]
# Three users land in one half of a fair split too often for it to mean anything.
_FEW_USERS = 3


class Rate(NamedTuple):
    value: float
    effective_size: float
    """This many independent lists would tell as much."""
    least_error: float = 0.0
    """The interval reaches this many times z to both sides."""

    def interval(self, confidence: float) -> Interval:
        z = NormalDist().inv_cdf((1 + confidence) / 2)
        pull = z * z / self.effective_size
        half = math.sqrt(pull * self.value * (1 - self.value) + pull * pull / 4)
        low, high = ((self.value + pull / 2 + side) / (1 + pull) for side in (-half, half))
        reach = z * self.least_error
        return max(min(low, self.value - reach), 0.0), min(max(high, self.value + reach), 1.0)


def clustered_rate(shown: np.ndarray, converted: np.ndarray) -> Rate:
    """Each array has a count for each user, of whom there is at least one."""
    shown, converted = shown.astype(np.float64), converted.astype(np.float64)
    users, lists, conversions = len(shown), shown.sum(), converted.sum()
    value = conversions / lists
    # The variance is this many times a binomial's if each user's lists all end alike.
    inflation = worst = (shown**2).sum() / lists
    least_error = 0.0
    witnesses = min(np.count_nonzero(converted), np.count_nonzero(converted < shown))
    if users > 1 and witnesses and worst > 1:
        # Unlike the delta method, the jackknife sees a user so heavy as to set the rate alone.
        pulls = ((conversions - converted) / (lists - shown) - value) ** 2
        variance = pulls.sum() * (users - 1) / users
        # Wilson's interval leans towards a half, and so would believe a robot or two.
        if pulls.sum() ** 2 < (_FEW_USERS + 1) * (pulls**2).sum():
            # Robots hide each other from the jackknife, so they are also left out together.
            rest = shown.argsort(kind="stable")[: max(users - _FEW_USERS, 1)]
            shift = value - converted[rest].sum() / shown[rest].sum()
            least_error = math.sqrt(max(variance, shift**2 / _FEW_USERS))
        seen = max(variance * lists / (value * (1 - value)), 1.0)
        # A few converting users say little about the spread, so the worst case has one vote.
        inflation = (witnesses * seen + worst) / (witnesses + 1)
    return Rate(float(value), float(lists / inflation), least_error)


def difference(rate: Rate, base: Rate, confidence: float) -> Interval:
    """Newcombe's interval for `rate` less `base`, which keeps the skew of their own."""
    (low, high), (base_low, base_high) = rate.interval(confidence), base.interval(confidence)
    gap = rate.value - base.value
    return (
        gap - math.hypot(rate.value - low, base_high - base.value),
        gap + math.hypot(high - rate.value, base.value - base_low),
    )


def chance_of_counts(users: Mapping[str, int], shares: Mapping[str, float]) -> float:
    """How often a fair split is as uneven: each variant's likelihood ratio test, by Bonferroni."""
    total, least = sum(users.values()), 1.0
    for name, share in shares.items():
        parts = (users.get(name, 0), share), (total - users.get(name, 0), 1 - share)
        if any(count and part <= 0 for count, part in parts):
            return 0.0
        surprise = sum(count * math.log(count / (total * part)) for count, part in parts if count)
        least = min(least, math.erfc(math.sqrt(max(surprise, 0.0))))
    # With two variants, both tests are the same one.
    return min(least * (len(shares) if len(shares) > 2 else 1), 1.0)
