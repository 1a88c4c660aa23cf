"""Measures one level of load: warm up, then take windows until three in a row agree."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from .load import Load
from .method import Method
from .results import Measurement
from .target import printable
from .triton import Totals, times_between

AGREEING_WINDOWS = 3
_BUSY_GENERATOR = 0.85
_TOO_MANY_LATE = 0.01
_ENOUGH_FOR_P99 = 100

Statistics = Callable[[], Awaitable[Totals | None]]


@dataclass(frozen=True)
class Mark:
    """The running totals at the edge of a window."""

    time: float
    answered: int
    finished: int
    failed: int
    scheduled: int
    late: int
    busy: float
    triton: Totals | None = None


async def measure(
    load: Load,
    method: Method,
    statistics: Statistics | None,
    *,
    concurrency: int | None,
    rate: float | None,
    batch_size: int,
) -> Measurement:
    try:
        load.start()
        if method.warmup_ms:
            await asyncio.sleep(method.warmup_ms / 1000)
        marks, stable = await _take_windows(load, method, statistics, rate)
    finally:
        load.stop()
    await load.drain()

    # At a rate every window is kept, because the unsteady ones hold the stalls.
    first = marks[-AGREEING_WINDOWS - 1] if stable and rate is None else marks[0]
    last = marks[-1]
    seconds = last.time - first.time
    due, answered = np.array(load.due), np.array(load.answered)
    # Every request that was under way in the windows, however early it began or late it ended.
    latencies = np.sort((answered - due)[first.answered :][due[first.answered :] <= last.time])
    latencies *= 1000
    result = Measurement(
        concurrency=concurrency,
        request_rate=rate,
        throughput=(last.answered - first.answered) * batch_size / seconds,
        mean_ms=float(latencies.mean()) if len(latencies) else math.inf,
        p50_ms=percentile(latencies, 50),
        p90_ms=percentile(latencies, 90),
        p95_ms=percentile(latencies, 95),
        p99_ms=percentile(latencies, 99),
        max_ms=percentile(latencies, 100),
        seconds=seconds,
        requests=load.finished,
        errors=sum(load.errors.values()),
        fallbacks=load.fallbacks,
        wrong=load.wrong,
        error_reasons=dict(load.errors),
        stable=stable,
        overloaded=_fell_behind(first, last, rate, method),
        generator_load=min((last.busy - first.busy) / seconds, 1.0),
        late_sends=(last.late - first.late) / max(last.scheduled - first.scheduled, 1),
        triton=times_between(first.triton, last.triton) if first.triton and last.triton else {},
        warnings=(),
    )
    warnings = list(_warnings(result, load, len(latencies), len(marks) - 1))
    if statistics and (first.triton is None or last.triton is None):
        warnings.append("Triton did not give its statistics, so there is no breakdown.")
    return replace(result, warnings=tuple(warnings))


def percentile(ordered: Sequence[float] | np.ndarray, percent: float) -> float:
    """perf_analyzer's definition: the nearest sample, with no interpolation."""
    if not len(ordered):
        return math.inf
    return float(ordered[int(percent / 100 * (len(ordered) - 1) + 0.5)])


def agree(values: Sequence[float], percentage: float) -> bool:
    return min(values) > 0 and max(values) / min(values) <= 1 + percentage / 100


async def _take_windows(
    load: Load, method: Method, statistics: Statistics | None, rate: float | None
) -> tuple[list[Mark], bool]:
    marks = [await _mark(load, statistics)]
    latencies: list[float] = []
    while len(latencies) < method.max_trials:
        await asyncio.sleep(
            max(marks[-1].time + method.measurement_interval_ms / 1000 - time.monotonic(), 0.001)
        )
        marks.append(await _mark(load, statistics))
        latencies.append(_window_latency(load, marks[-2], marks[-1], method.percentile))
        windows = list(pairwise(marks[-AGREEING_WINDOWS - 1 :]))
        if len(windows) < AGREEING_WINDOWS:
            continue
        behind = [_fell_behind(a, b, rate, method) for a, b in windows]
        failing = [b.answered == a.answered and b.failed > a.failed for a, b in windows]
        if all(behind) or all(failing):
            break
        if rate is None:
            throughputs = [(b.answered - a.answered) / (b.time - a.time) for a, b in windows]
            steady = agree(throughputs, method.stability_percentage)
        else:
            # Random arrivals vary by themselves, so here it is enough to keep up with them.
            steady = not any(behind)
        if steady and agree(latencies[-AGREEING_WINDOWS:], method.stability_percentage):
            return marks, True
    return marks, False


async def _mark(load: Load, statistics: Statistics | None) -> Mark:
    mark = Mark(
        time=time.monotonic(),
        answered=len(load.answered),
        finished=load.finished,
        failed=sum(load.errors.values()),
        scheduled=load.scheduled,
        late=load.late,
        busy=time.thread_time() + _waited_for_a_core(),
    )
    return replace(mark, triton=await statistics()) if statistics else mark


def _waited_for_a_core() -> float:
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0  # Only Linux keeps this count.


def _window_latency(load: Load, start: Mark, end: Mark, percent: float | None) -> float:
    window = slice(start.answered, end.answered)
    latencies = np.subtract(load.answered[window], load.due[window])
    if not len(latencies):
        return 0.0
    return float(latencies.mean()) if percent is None else percentile(np.sort(latencies), percent)


def _fell_behind(start: Mark, end: Mark, rate: float | None, method: Method) -> bool:
    if rate is None:
        return False
    offered = rate * (end.time - start.time)
    chance = 4 * math.sqrt(offered) if method.request_distribution == "poisson" else 2
    return offered - (end.finished - start.finished) > max(0.05 * offered, chance)


def _warnings(result: Measurement, load: Load, timed: int, windows: int) -> Iterator[str]:
    for reason, count in load.errors.most_common():
        yield f"{count:,} of {result.requests:,} requests failed with {load.examples[reason]}"
    if result.wrong:
        yield f"{result.wrong:,} answers were wrong, first for {printable(load.first_difference)}"
    if result.fallbacks:
        yield f"{result.fallbacks:,} answers were fallbacks, and are left out of the figures."
    if result.generator_load > _BUSY_GENERATOR:
        yield (
            f"The load generator is the bottleneck: it was busy {result.generator_load:.0%} of "
            "the time. The server may be faster than this. Give the generator a core of its own."
        )
    if result.late_sends > _TOO_MANY_LATE:
        yield (
            f"The load generator was over 1 ms late for {result.late_sends:.1%} of its sends, "
            "which counts as latency. Give it a core of its own."
        )
    if load.held_back:
        yield (
            f"{load.held_back:,} requests waited in the generator, at its limit of requests in "
            "flight. The wait counts as latency."
        )
    if result.overloaded:
        yield "Replies fell behind this rate, so latency grows for as long as the test runs."
    elif not result.stable and windows >= AGREEING_WINDOWS:
        yield (
            f"Not stable after {windows} windows, so the figures cover all of them. "
            "Raise the measurement interval or the stability percentage."
        )
    if 0 < timed < _ENOUGH_FOR_P99:
        yield f"Only {timed} answers were timed, too few for a p99. Raise the measurement interval."
