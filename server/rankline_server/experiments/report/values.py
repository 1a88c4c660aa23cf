"""Intervals for the value of a user, when most spend nothing and a few spend most of it.

Student's interval then errs on one side, the more so the smaller a variant's share. So the
quantiles of t come from the data: by permutation for a difference, by the bootstrap for one mean.
"""

from __future__ import annotations

from statistics import NormalDist

import numpy as np

from .intervals import Interval

FEWEST_PAYERS = 10
# Only the largest values are drawn one by one. The sum of the others is close to normal.
_LARGEST = 500
_LEAST_DRAWS, _DRAWS_IN_A_TAIL, _THINNEST_TAIL = 2_000, 20, 0.001


def mean_interval(values: np.ndarray, confidence: float) -> Interval | None:
    """Bootstrap-t. None while too few users have any value."""
    if np.count_nonzero(values) < FEWEST_PAYERS:
        return None
    random, (largest, rest), size = np.random.default_rng(0), _split(values), len(values)
    shares = np.append(np.ones(len(largest)), len(rest)) / size
    counts = random.multinomial(size, shares, _draws(confidence))
    means, variances = _moments(*_sums(counts, largest, rest, counts[:, -1], random), size)
    return _interval(
        values.mean(), values.var(ddof=1) / size, means - values.mean(), variances, confidence
    )


def difference_interval(values: np.ndarray, base: np.ndarray, confidence: float) -> Interval | None:
    """Of the two means. Where the variants are alike, it misses 0 exactly as often as it should."""
    pooled = np.append(values, base)
    if np.count_nonzero(pooled) < FEWEST_PAYERS or min(len(values), len(base)) < 2:
        return None
    random, (largest, rest) = np.random.default_rng(0), _split(pooled)
    kinds = np.append(np.ones(len(largest), np.int64), len(rest))
    counts = random.multivariate_hypergeometric(kinds, len(values), _draws(confidence))
    unreplaced = counts[:, -1] * (1 - counts[:, -1] / max(len(rest), 1))
    sums, squares = _sums(counts, largest, rest, unreplaced, random)
    own = _moments(sums, squares, len(values))
    other = _moments(pooled.sum() - sums, (pooled**2).sum() - squares, len(base))
    variance = values.var(ddof=1) / len(values) + base.var(ddof=1) / len(base)
    return _interval(
        values.mean() - base.mean(), variance, own[0] - other[0], own[1] + other[1], confidence
    )


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ordered = values[np.argsort(-np.abs(values), kind="stable")]
    count = min(np.count_nonzero(values), _LARGEST)
    return ordered[:count], ordered[count:]


def _sums(
    counts: np.ndarray,
    largest: np.ndarray,
    rest: np.ndarray,
    spread: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Of each draw's values, and of their squares. The last count is of the `rest`."""
    mean, square = (np.sum(rest**power) / max(len(rest), 1) for power in (1, 2))
    noise = random.normal(0, np.sqrt(spread * max(square - mean**2, 0)))
    return counts @ np.append(largest, mean) + noise, counts @ np.append(largest**2, square)


def _moments(sums: np.ndarray, squares: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The means, and their variances."""
    means = sums / size
    return means, (squares / size - means**2).clip(0) / (size - 1)


def _draws(confidence: float) -> int:
    return max(_LEAST_DRAWS, round(_DRAWS_IN_A_TAIL / max((1 - confidence) / 2, _THINNEST_TAIL)))


def _interval(
    estimate: float, variance: float, errors: np.ndarray, variances: np.ndarray, confidence: float
) -> Interval:
    tail, normal = (1 - confidence) / 2, NormalDist().inv_cdf
    drawn = max(tail, _THINNEST_TAIL)
    statistics = errors / np.sqrt(np.where(variances > 0, variances, variance or 1))
    # A thinner tail than the draws can show is stretched as a normal one would be.
    low, high = np.quantile(statistics, (drawn, 1 - drawn)) * normal(tail) / normal(drawn)
    return float(estimate - high * variance**0.5), float(estimate - low * variance**0.5)
