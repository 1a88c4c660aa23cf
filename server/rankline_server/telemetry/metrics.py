"""What is measured. Workers share their counts through prometheus_client's multiprocess files."""

from __future__ import annotations

import asyncio
import collections
import logging
import os
import threading
import weakref
from bisect import bisect_left
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from prometheus_client import Counter, Gauge, Histogram, generate_latest, values
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = [ms / 1000 for ms in (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 5000)]
_MOST_VARIANTS, _MOST_PLACEMENTS, _OTHERS = 20, 100, "(other)"
# It holds every route, stage, variant and placement of a release.
_FILE_BYTES = 1 << 20


class _Histogram(Histogram):
    def observe_all(self, amounts: list[float]) -> None:
        """One write for each bucket, where `observe` takes two for each amount."""
        self._sum.inc(sum(amounts))
        for bucket, count in collections.Counter(map(_bucket_of, amounts)).items():
            self._buckets[bucket].inc(count)


_bucket_of = partial(bisect_left, _BOUNDS)
_HISTOGRAM = partial(_Histogram, buckets=_BOUNDS)
_GAUGE = partial(Gauge, multiprocess_mode="livesum")
# Without the prefix, and for a counter without `_total`.
METRICS: dict[str, tuple[Any, str, str]] = {
    "requests": (Counter, "release route status", "Requests answered."),
    "request_seconds": (_HISTOGRAM, "release route", "Time to answer a request successfully."),
    "stage_seconds": (_HISTOGRAM, "release stage", "Time in one stage of a request or a batch."),
    "answers": (Counter, "release route source", "Lists, by what chose their items."),
    "fallbacks": (Counter, "release", "Popular lists given because the models failed."),
    "degraded": (Counter, "release without", "Answers that had to do without something."),
    "shed": (Counter, "release route", "Requests refused because of overload."),
    "heavy_requests": (Counter, "release route", "Requests that had to take turns."),
    "item_ids": (Counter, "release route", "Item ids looked up."),
    "unknown_items": (Counter, "release route", "Item ids that the release does not know."),
    "events": (Counter, "release result", "Events posted."),
    "rows_scored": (Counter, "release", "Rows given a click probability."),
    "connections_dropped": (Counter, "release reason", "Connections that the gateway cut."),
    "log_lines_dropped": (Counter, "release", "Log lines that were not written."),
    "shown_lines_dropped": (Counter, "release", "Impressions that were not logged."),
    "variant_requests": (Counter, "release variant result", "Requests, while there are variants."),
    "variant_request_seconds": (_HISTOGRAM, "release variant", "Time to answer for a variant."),
    "placement_lists": (Counter, "release placement result", "Lists, by whether they were full."),
    "placement_request_seconds": (
        _HISTOGRAM,
        "release placement",
        "Time to answer for a placement.",
    ),
    "workers": (_GAUGE, "", "Gateway processes."),
    "connections": (_GAUGE, "", "Open client connections."),
    "requests_in_progress": (_GAUGE, "", "Requests that were let in and are not yet answered."),
    "release_age_seconds": (_GAUGE, "release", "Time since the served release was exported."),
    "release_behind": (_GAUGE, "", "1 while the live release is not the one served."),
    "remote_stale_seconds": (_GAUGE, "", "Time since the copy last matched the followed remote."),
    "triton_up": (_GAUGE, "", "1 while Triton answers."),
    "store_up": (_GAUGE, "", "1 while the store can be read and written."),
    "workers_unable_to_write": (_GAUGE, "", "Workers whose writes to the store fail."),
    "erasure_pending": (_GAUGE, "", "1 while an erased user's bytes are still on disk."),
    "variants_behind": (_GAUGE, "", "Variants that are without the release named for them."),
    "release_switches": (Counter, "", "Changes of the served release."),
    "release_refusals": (Counter, "", "Releases that could not be served."),
    "worker_restarts": (Counter, "", "Workers that died and were started again."),
    "triton_restarts": (Counter, "", "Times that Triton was started again."),
}

_TYPE_NAMES: dict[Any, str] = {Counter: "counter", _HISTOGRAM: "histogram"}
_making_series = threading.Lock()


class Meter:
    """One worker's counts for one release, or with no release its gauges.

    The library never drops a series from a file, so each release has files of its own, which can be
    deleted. They are named by the worker's place in the pool, and its successor goes on with them.
    """

    def __init__(self, folder: Path, worker: int, release: str = "") -> None:
        self._folder, self._release = folder, [release] if release else []
        self._variants: set[str] = set()
        self._placements: set[str] = set()
        self._gathered: dict[tuple[str, ...], list[float]] = {}
        self.series = cache(self._make_series)
        """The counter, histogram or gauge of this name and these labels, less `release`."""
        name = f"{worker}-{release}" if release else str(worker)
        try:
            for kind in ("counter", "histogram") if release else ("gauge_livesum",):
                _allocate(folder / f"{kind}_{name}.db")
            self._values = values.MultiProcessValue(lambda: name)
            weakref.finalize(self, self._values.close_all_files).atexit = False
        except OSError as error:
            logging.getLogger("rankline").error("Some metrics will be missing: %s", error)
            self._values = values.MutexValue
        if release:
            # A rate shows the first rise of a counter only if it was there at zero.
            self.series("fallbacks")
            self.series("log_lines_dropped")
            for stage in ("parse", "store", "queue"):
                self.series("stage_seconds", stage)

    def add(self, *series: str, amount: float = 1) -> None:
        """For what every request counts. All that one turn of the event loop adds share a write."""
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._write_gathered)
        self._gathered.setdefault(series, []).append(amount)

    def time_stage(self, stage: str, seconds: float) -> None:
        self.add("stage_seconds", stage, amount=seconds)

    def count_for_variant(self, variant: str, result: str, seconds: float | None = None) -> None:
        if variant not in self._variants:
            variant = variant if len(self._variants) < _MOST_VARIANTS else _OTHERS
            self._variants.add(variant)
            self.series("variant_requests", variant, "failed")
            self.series("variant_request_seconds", variant)
        self.add("variant_requests", variant, result)
        if seconds is not None:
            self.add("variant_request_seconds", variant, amount=seconds)

    def count_for_placement(self, name: str, result: str, seconds: float) -> None:
        if name not in self._placements:
            name = name if len(self._placements) < _MOST_PLACEMENTS else _OTHERS
            self._placements.add(name)
        self.add("placement_lists", name, result)
        self.add("placement_request_seconds", name, amount=seconds)

    def _write_gathered(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for key, amounts in gathered.items():
            if isinstance(series := self.series(*key), _Histogram):
                series.observe_all(amounts)
            else:
                series.inc(sum(amounts))

    def _make_series(self, name: str, *labels: str) -> Any:
        kind, label_names, meaning = METRICS[name]
        # The library reads these two globals as it makes a series, to choose the file.
        with _making_series:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(self._folder)
            usual, values.ValueClass = values.ValueClass, self._values
            try:
                metric = kind(f"rankline_{name}", meaning, label_names.split(), registry=None)
                return metric.labels(*self._release, *labels) if label_names else metric
            finally:
                values.ValueClass = usual


def _allocate(path: Path) -> None:
    """The library would leave a hole, and writing to one on a full disk kills the process."""
    with path.open("ab") as file:
        file.write(bytes(max(_FILE_BYTES - file.tell(), 0)))


def keep_only_counts_of(releases: Collection[str], folder: Path) -> None:
    """This bounds the folder and the labels."""
    for path in folder.glob("*-*.db"):
        if path.stem.rpartition("-")[2] not in releases:
            with suppress(OSError):
                path.unlink()


def gauge_total(folder: Path, name: str) -> float:
    gauges = MultiProcessCollector.merge(folder.glob("gauge_*.db"))
    return sum(gauge.samples[0].value for gauge in gauges if gauge.name == f"rankline_{name}")


def merged(folder: Path) -> list[Metric]:
    """The totals of all workers."""
    while True:
        # An old release's files may go meanwhile.
        with suppress(FileNotFoundError):
            return list(MultiProcessCollector.merge(sorted(folder.glob("*.db"))))


def exposition(folder: Path, present: Iterable[tuple[str, list[str], float]] = ()) -> bytes:
    """The totals of all workers, after what is `present`: a name, its labels and its value."""
    families: list[Metric] = []
    for name, labels, value in present:
        kind, label_names, meaning = METRICS[name]
        make = CounterMetricFamily if kind is Counter else GaugeMetricFamily
        families.append(family := make(f"rankline_{name}", meaning, labels=label_names.split()))
        family.add_metric(labels, value)
    families += merged(folder)
    # Those with no series yet are declared, so that a query editor or a rule's check knows them.
    found = {family.name for family in families}
    for name, (kind, _, meaning) in METRICS.items():
        if f"rankline_{name}" not in found:
            families.append(Metric(f"rankline_{name}", meaning, _TYPE_NAMES.get(kind, "gauge")))
    return generate_latest(SimpleNamespace(collect=lambda: families))
