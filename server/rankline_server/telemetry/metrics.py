"""What is measured, and how Prometheus is shown it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from .ledger import Entry, Ledger

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = [ms / 1000 for ms in (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 5000)]
# A ledger has room for these, however many variants come and go while one release is served.
_MOST_VARIANTS, _OTHER_VARIANTS = 20, "(other)"

_COUNTER, _GAUGE, _HISTOGRAM = CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
# Without the prefix, and for a counter without `_total`.
_METRICS: dict[str, tuple[Any, str, str]] = {
    "requests": (_COUNTER, "release route status", "Requests answered."),
    "request_seconds": (_HISTOGRAM, "release route", "Time to answer a request successfully."),
    "stage_seconds": (_HISTOGRAM, "release stage", "Time in one stage of a request or a batch."),
    "answers": (_COUNTER, "release route source", "Lists, by what chose their items."),
    "fallbacks": (_COUNTER, "release", "Popular lists given because the models failed."),
    "degraded": (_COUNTER, "release without", "Answers that had to do without something."),
    "shed": (_COUNTER, "release route", "Requests refused because of overload."),
    "heavy_requests": (_COUNTER, "release route", "Requests that had to take turns."),
    "item_ids": (_COUNTER, "release route", "Item ids looked up."),
    "unknown_items": (_COUNTER, "release route", "Item ids that the release does not know."),
    "events": (_COUNTER, "release result", "Events posted."),
    "rows_scored": (_COUNTER, "release", "Rows given a click probability."),
    "connections_dropped": (_COUNTER, "release reason", "Connections that the gateway cut."),
    "log_lines_dropped": (_COUNTER, "release", "Log lines that were not written."),
    "shown_lines_dropped": (_COUNTER, "release", "Lines of the shown log that were not written."),
    "variant_requests": (_COUNTER, "release variant result", "Requests, while there are variants."),
    "variant_request_seconds": (_HISTOGRAM, "release variant", "Time to answer for a variant."),
    "workers": (_GAUGE, "", "Gateway processes."),
    "connections": (_GAUGE, "", "Open client connections."),
    "requests_in_progress": (_GAUGE, "", "Requests that were let in and are not yet answered."),
    "release_age_seconds": (_GAUGE, "release", "Time since the served release was exported."),
    "release_behind": (_GAUGE, "", "1 while the live release is not the one served."),
    "triton_up": (_GAUGE, "", "1 while Triton answers."),
    "store_up": (_GAUGE, "", "1 while the store can be read and written."),
    "workers_unable_to_write": (_GAUGE, "", "Workers whose writes to the store fail."),
    "erasure_pending": (_GAUGE, "", "1 while an erased user's bytes are still on disk."),
    "variants_behind": (_GAUGE, "", "Variants that are without the release named for them."),
    "release_switches": (_COUNTER, "", "Changes of the served release."),
    "release_refusals": (_COUNTER, "", "Releases that could not be served."),
    "worker_restarts": (_COUNTER, "", "Workers that died and were started again."),
    "triton_restarts": (_COUNTER, "", "Times that Triton was started again."),
}


class Meter:
    """One worker's counts for one release."""

    def __init__(self, ledger: Ledger, release: str) -> None:
        self.ledger, self._release = ledger, release
        self._stages: dict[str, Callable[[float], None]] = {}
        self._routes: dict[str, tuple[Any, Callable[[float], None]]] = {}
        self._lists: dict[tuple[str, str], tuple[Any, Any]] = {}
        self._variants: dict[str, Callable[[float], None]] = {}
        # A rate shows the first rise of a counter only if it was there at zero.
        self.count("fallbacks", amount=0)

    def count(self, metric: str, *labels: str, amount: float = 1) -> None:
        self._series(metric, *labels)[0] += amount

    def stage(self, name: str) -> Callable[[float], None]:
        """A function that takes the seconds spent in this stage."""
        if name not in self._stages:
            self._stages[name] = self._histogram("stage_seconds", name)
        return self._stages[name]

    def succeeded(self, route: str, seconds: float) -> None:
        if route not in self._routes:
            observe = self._histogram("request_seconds", route)
            self._routes[route] = self._series("requests", route, "200"), observe
        requests, observe = self._routes[route]
        requests[0] += 1
        observe(seconds)

    def listed(self, route: str, source: str, ids: int, unknown: int) -> None:
        found = self._lists.get((route, source))
        if found is None:
            self.count("unknown_items", route, amount=0)
            found = self._series("answers", route, source), self._series("item_ids", route)
            self._lists[route, source] = found
        found[0][0] += 1
        found[1][0] += ids
        if unknown:
            self.count("unknown_items", route, amount=unknown)

    def routed(self, variant: str, result: str, seconds: float | None = None) -> None:
        if variant not in self._variants and len(self._variants) >= _MOST_VARIANTS:
            variant = _OTHER_VARIANTS
        if variant not in self._variants:
            self._variants[variant] = self._histogram("variant_request_seconds", variant)
            self.count("variant_requests", variant, "failed", amount=0)
        self.count("variant_requests", variant, result)
        if seconds is not None:
            self._variants[variant](seconds)

    def _series(self, metric: str, *labels: str, size: int = 1) -> Any:
        return self.ledger.series(metric, self._release, *labels, size=size)

    def _histogram(self, metric: str, label: str) -> Callable[[float], None]:
        # A count for each bound, one for what is past them all, and the sum.
        numbers = self._series(metric, label, size=len(_BOUNDS) + 2)

        def observe(seconds: float) -> None:
            numbers[bisect_left(_BOUNDS, seconds)] += 1
            numbers[-1] += seconds

        return observe


def exposition(entries: Iterable[Entry]) -> bytes:
    """Prometheus's text for the sums of all entries with equal labels."""
    return generate_latest(_Totals(entries))


class _Totals:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._sums: dict[str, dict[tuple[str, ...], list[float]]] = {name: {} for name in _METRICS}
        for metric, labels, numbers in entries:
            before = self._sums[metric].get(labels, [0.0] * len(numbers))
            self._sums[metric][labels] = [a + b for a, b in zip(before, numbers, strict=True)]

    def collect(self) -> Iterator[Metric]:
        edges = [*map(str, _BOUNDS), "+Inf"]
        for name, (kind, label_names, meaning) in _METRICS.items():
            family = kind(f"rankline_{name}", meaning, labels=label_names.split())
            for labels, (*counts, value) in sorted(self._sums[name].items()):
                if kind is _HISTOGRAM:
                    buckets = list(zip(edges, accumulate(counts), strict=True))
                    family.add_metric(labels, buckets, value)
                else:
                    family.add_metric(labels, value)
            yield family
