"""Runs sweeps and searches against a target."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import uvloop

from rankline_contract.errors import ConfigError, DataError, ServingError

from ..rpc.control import ControlClient
from .comparing import without_padding
from .limits import Limits, RateSearch
from .load import ClosedLoop, OpenLoop
from .measuring import Statistics, measure
from .method import Method, check_range
from .results import Measurement
from .target import Outputs, RequestFailure, Sender, Target
from .triton import read_totals

MAX_CONCURRENCY = 10_000
MIN_RATE, MAX_RATE = 0.01, 1_000_000
_FIRST_TRIES = 3

Progress = Callable[[Measurement], None]
T = TypeVar("T")


def sweep(
    target: Target,
    *,
    concurrency: Iterable[float] = (),
    rates: Iterable[float] = (),
    method: Method | None = None,
    expected: Sequence[Outputs] | None = None,
    progress: Progress | None = None,
) -> list[Measurement]:
    """Measure each concurrency, then each rate in requests a second.

    `expected` holds each sample's right answer, in the form that `answers` gives.
    """
    counts, speeds = list(concurrency), list(rates)
    check_levels(counts, speeds)

    async def work(session: _Session) -> list[Measurement]:
        closed = [await session.measure(concurrency=int(count)) for count in counts]
        return closed + [await session.measure(rate=float(rate)) for rate in speeds]

    return _run(work, target, method or Method(), expected, progress)


def highest_rate(
    target: Target,
    limits: Limits,
    *,
    bounds: tuple[float, float] | None = None,
    method: Method | None = None,
    expected: Sequence[Outputs] | None = None,
    progress: Progress | None = None,
) -> Measurement | None:
    """Search for the highest rate that the server keeps up with inside `limits`."""

    async def work(session: _Session) -> Measurement | None:
        if bounds:
            search = RateSearch(bounds[0], *bounds)
        else:
            alone = await session.measure(concurrency=1, quietly=True)
            start = max(round(500 / alone.mean_ms), 1)
            search = RateSearch(start, start / 8, MAX_RATE)
        best = None
        while (rate := search.next_rate()) is not None:
            result = await session.measure(rate=rate)
            passed = not result.overloaded and not limits.missed_at(result)
            search.record(rate, passed)
            best = result if passed else best
        return best

    return _run(work, target, method or Method(), expected, progress)


def answers(target: Target, *, method: Method | None = None) -> list[Outputs]:
    """Each sample's answer, asked one request at a time."""

    async def work(session: _Session) -> list[Outputs]:
        found: dict[int, Outputs] = {}
        for request, samples in enumerate(session.sender.samples):
            rows = await _ask(session.sender, request, decode=True)
            if isinstance(rows, RequestFailure):
                raise ServingError(
                    f"{target.name} gave no answer to check against for sample {samples[0] + 1} "
                    f"({rows}). Correct that sample, or do without the check."
                )
            found.update(zip(samples, rows, strict=True))
        return [found[sample] for sample in range(target.size)]

    return _run(work, target, method or Method(), None, None)


def check_levels(counts: Sequence[float], speeds: Sequence[float]) -> None:
    if not counts and not speeds:
        raise ConfigError("There is nothing to measure. Give a concurrency or a request rate.")
    for count in counts:
        check_range("The concurrency", count, 1, MAX_CONCURRENCY)
        if count != int(count):
            raise ConfigError(f"The concurrency must be a whole number, not {count}.")
    for rate in speeds:
        check_range("The request rate", rate, MIN_RATE, MAX_RATE)


@dataclass
class _Session:
    sender: Sender
    statistics: Statistics | None
    method: Method
    expected: Sequence[Outputs] | None
    progress: Progress | None

    async def measure(
        self, *, concurrency: int | None = None, rate: float | None = None, quietly: bool = False
    ) -> Measurement:
        load = (
            ClosedLoop(self.sender, self.expected, concurrency or 1)
            if rate is None
            else OpenLoop(self.sender, self.expected, rate, self.method)
        )
        result = await measure(
            load,
            self.method,
            self.statistics,
            concurrency=concurrency,
            rate=rate,
            batch_size=self.sender.batch_size,
        )
        if self.progress and not quietly:
            self.progress(result)
        return result


def _run(
    work: Callable[[_Session], Awaitable[T]],
    target: Target,
    method: Method,
    expected: Sequence[Outputs] | None,
    progress: Progress | None,
) -> T:
    if expected is not None:
        if len(expected) != target.size or not all(expected):
            raise DataError(
                f"There are {target.size} samples and {sum(map(bool, expected))} expected answers. "
                "Give one for each sample, in the same order."
            )
        expected = [without_padding(outputs) for outputs in expected]

    async def main() -> T:
        timeout, statistics = method.timeout_ms / 1000, None
        async with AsyncExitStack() as stack:
            sender = await stack.enter_async_context(target._connect(timeout))
            await _check_it_answers(target, sender)
            if target._triton:
                control = await stack.enter_async_context(aclosing(ControlClient(*target._triton)))
                statistics = partial(read_totals, control, timeout)
                # The first call sets gRPC up, which under load would count as latency.
                await statistics()
            return await work(_Session(sender, statistics, method, expected, progress))

    # A collection of the caller's whole heap would pause the generator and count as latency.
    gc.freeze()
    try:
        return uvloop.run(main())
    finally:
        gc.unfreeze()


async def _check_it_answers(target: Target, sender: Sender) -> None:
    for attempt in range(_FIRST_TRIES):
        outcome = await _ask(sender, attempt % len(sender.samples), decode=False)
        if not isinstance(outcome, RequestFailure):
            return
    raise ServingError(
        f"{target.name} answered none of the first requests ({outcome}). Check that the server "
        "is running at this address, and that the input data suits it."
    )


async def _ask(sender: Sender, request: int, decode: bool) -> Sequence[Outputs] | RequestFailure:
    replies: asyncio.Queue[bytes | RequestFailure] = asyncio.Queue()
    sender.send(request, replies.put_nowait)
    reply = await replies.get()
    reading = sender.read(reply, decode) if isinstance(reply, bytes) else reply
    return reading if isinstance(reading, RequestFailure) else reading[1]
