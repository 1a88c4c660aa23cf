"""What was measured at one level of load."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class TritonTimes:
    """One model's means for a request, by Triton's own statistics."""

    requests: int
    batch_size: float
    queue_ms: float
    compute_input_ms: float
    compute_infer_ms: float
    compute_output_ms: float


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Throughput and latencies cover the model's right answers in the measured windows.

    With no such answer, the latencies are infinite. The counts cover the whole level, its warm-up
    included, so that no failure goes unseen.
    """

    concurrency: int | None
    request_rate: float | None
    throughput: float
    """Samples a second: requests times the batch size."""
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    max_ms: float
    seconds: float
    requests: int
    errors: int
    fallbacks: int
    wrong: int
    error_reasons: dict[str, int]
    stable: bool
    overloaded: bool
    """Replies fell behind the request rate."""
    generator_load: float
    """The share of the time in which the generator ran, or waited for a core."""
    late_sends: float
    """The share of requests that the generator was over a millisecond late for."""
    triton: dict[str, TritonTimes]
    warnings: tuple[str, ...]

    @property
    def label(self) -> str:
        if self.request_rate is None:
            return f"concurrency {self.concurrency}"
        return f"{self.request_rate:g} requests/s"

    def to_json(self) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in asdict(self).items()}
