"""How each level of load is measured."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rankline_contract.errors import ConfigError

DISTRIBUTIONS = ("constant", "poisson")


@dataclass(frozen=True, kw_only=True)
class Method:
    warmup_ms: float = 1_000
    measurement_interval_ms: float = 1_000
    max_trials: int = 10
    """The most windows to measure while waiting for three that agree."""
    stability_percentage: float = 10
    percentile: float | None = None
    """The latency by which windows are compared. None means the mean."""
    request_distribution: str = "constant"
    timeout_ms: float = 10_000
    max_in_flight: int = 256
    """At a rate, further requests wait in the generator, and the wait counts as latency."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("The warm-up", self.warmup_ms, 0)
        check_range("The measurement interval", self.measurement_interval_ms, 1)
        check_range("The number of trials", self.max_trials, 1)
        check_range("The stability percentage", self.stability_percentage, 0)
        check_range("The timeout", self.timeout_ms, 1)
        check_range("The number of requests in flight", self.max_in_flight, 1)
        if self.percentile is not None:
            check_range("The percentile", self.percentile, 0, 100)
        if self.request_distribution not in DISTRIBUTIONS:
            raise ConfigError(
                f"The request distribution must be {' or '.join(DISTRIBUTIONS)}, "
                f"not {self.request_distribution!r}."
            )


def check_range(what: str, value: float, lowest: float, highest: float = math.inf) -> None:
    if not (math.isfinite(value) and lowest <= value <= highest):
        bounds = f"{lowest:,} or more" if highest == math.inf else f"{lowest:,} to {highest:,}"
        raise ConfigError(f"{what} must be {bounds}, not {value}.")
