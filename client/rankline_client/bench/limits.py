"""Thresholds, and the search for the highest rate that meets them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .method import check_range
from .results import Measurement

SEARCH_PRECISION = 0.05


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A wrong answer, or a level with no answer from the model, misses any limits."""

    max_p99_ms: float | None = None
    max_error_rate: float | None = None
    max_fallback_rate: float | None = None
    min_throughput: float | None = None

    def __post_init__(self) -> None:
        check_range("The p99 limit", self.max_p99_ms or 0, 0)
        check_range("The error rate", self.max_error_rate or 0, 0, 1)
        check_range("The fallback rate", self.max_fallback_rate or 0, 0, 1)
        check_range("The throughput limit", self.min_throughput or 0, 0)

    def missed(self, results: Sequence[Measurement]) -> list[str]:
        """The best level must reach the throughput, and every level must meet the rest."""
        misses = [f"At {r.label}, {miss}." for r in results for miss in self.missed_at(r)]
        best = max((result.throughput for result in results), default=0.0)
        if self.min_throughput is not None and best < self.min_throughput:
            misses.append(f"The best throughput is {best:,.1f}/s, under {self.min_throughput:g}/s.")
        return misses

    def missed_at(self, result: Measurement) -> list[str]:
        misses = []
        if result.wrong:
            misses.append(f"{result.wrong:,} answers were wrong")
        if result.p99_ms == math.inf:
            misses.append("no right answer came from the model")
        elif self.max_p99_ms is not None and result.p99_ms > self.max_p99_ms:
            misses.append(f"p99 is {result.p99_ms:,.2f} ms, over {self.max_p99_ms:g} ms")
        for count, limit, what in (
            (result.errors, self.max_error_rate, "failed"),
            (result.fallbacks, self.max_fallback_rate, "got a fallback"),
        ):
            if limit is not None and count > limit * result.requests:
                misses.append(
                    f"{count:,} of {result.requests:,} requests {what}, over a share of {limit:g}"
                )
        return misses


class RateSearch:
    """Doubles or halves from `start` until a pass and a failure enclose the limit, then bisects."""

    def __init__(self, start: float, lowest: float, highest: float) -> None:
        self._start, self._lowest, self._highest = start, lowest, highest
        self._passed, self._failed = 0.0, math.inf

    def record(self, rate: float, passed: bool) -> None:
        if passed:
            self._passed = rate
        else:
            self._failed = rate

    def next_rate(self) -> float | None:
        passed, failed = self._passed, self._failed
        if passed >= self._highest or failed <= self._lowest:
            return None
        if failed == math.inf:
            return float(min(2 * passed, self._highest) if passed else self._start)
        if not passed:
            return max(failed / 2, self._lowest)
        if failed <= passed * (1 + SEARCH_PRECISION):
            return None
        return float(f"{math.sqrt(passed * failed):.3g}")
