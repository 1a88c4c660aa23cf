"""The two kinds of load, and the record of what came back."""

from __future__ import annotations

import asyncio
import itertools
import random
from array import array
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic

from ..rpc.connection import NEVER_SENT
from .alarm import Alarm
from .comparing import difference
from .method import Method
from .target import Outputs, RequestFailure, Sender

LATE_SECONDS = 0.001
# Sending yields to reading after this many, even when it is behind the schedule.
_LONGEST_BURST = 64
_WAITED_OUT = RequestFailure(NEVER_SENT, "it waited out the timeout behind the requests in flight")


class Load:
    """Sends the requests in turn, and records each outcome."""

    def __init__(self, sender: Sender, expected: Sequence[Outputs] | None) -> None:
        # For each right answer from the model: when it was due, and when it came.
        self.due = array("d")
        self.answered = array("d")
        self.finished = self.fallbacks = self.wrong = 0
        self.scheduled = self.late = self.held_back = 0
        self.errors: Counter[str] = Counter()
        self.examples: dict[str, RequestFailure] = {}
        self.first_difference = ""
        self._sender = sender
        self._expected = expected
        self._turns = itertools.cycle(range(len(sender.samples)))
        self._in_flight = 0
        self._running = True
        self._drained = asyncio.Event()

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        self._running = False

    async def drain(self) -> None:
        """Wait for the requests still out: the slowest must not escape the figures."""
        if self._in_flight:
            await self._drained.wait()

    def _after_reply(self, now: float) -> None:
        raise NotImplementedError

    def _send(self, due: float) -> None:
        request = next(self._turns)
        self._in_flight += 1
        self._sender.send(request, partial(self._receive, request, due))

    def _receive(self, request: int, due: float, reply: bytes | RequestFailure) -> None:
        now = monotonic()
        self._in_flight -= 1
        self._after_reply(now)
        if not self._running and not self._in_flight:
            self._drained.set()
        if not isinstance(reply, bytes):
            self._fail(reply)
            return
        reading = self._sender.read(reply, self._expected is not None)
        if isinstance(reading, RequestFailure):
            self._fail(reading)
            return
        self.finished += 1
        fallback, rows = reading
        if fallback:
            self.fallbacks += 1
        elif self._expected is not None and self._differs(request, rows, self._expected):
            self.wrong += 1
        else:
            self.due.append(due)
            self.answered.append(now)

    def _fail(self, failure: RequestFailure) -> None:
        self.finished += 1
        self.errors[failure.reason] += 1
        self.examples.setdefault(failure.reason, failure)

    def _differs(self, request: int, rows: Sequence[Outputs], expected: Sequence[Outputs]) -> bool:
        for sample, outputs in zip(self._sender.samples[request], rows, strict=True):
            if found := difference(expected[sample], outputs):
                self.first_difference = self.first_difference or f"sample {sample + 1}: {found}"
                return True
        return False


class ClosedLoop(Load):
    """Keeps `concurrency` requests in flight."""

    def __init__(
        self, sender: Sender, expected: Sequence[Outputs] | None, concurrency: int
    ) -> None:
        super().__init__(sender, expected)
        self._concurrency = concurrency

    def start(self) -> None:
        for _ in range(self._concurrency):
            self._send(monotonic())

    def _after_reply(self, now: float) -> None:
        if self._running:
            self._send(now)


class OpenLoop(Load):
    """Follows a schedule whatever the server does. Latency counts from the scheduled time."""

    def __init__(
        self, sender: Sender, expected: Sequence[Outputs] | None, rate: float, method: Method
    ) -> None:
        super().__init__(sender, expected)
        self._schedule = schedule(rate, method.request_distribution, method.seed)
        self._max_in_flight = method.max_in_flight
        self._timeout = method.timeout_ms / 1000
        self._waiting: deque[float] = deque()
        self._alarm = Alarm(self._send_due)
        self._origin = self._next = 0.0

    def start(self) -> None:
        self._origin = monotonic()
        self._next = self._origin + next(self._schedule)
        self._send_due()

    def stop(self) -> None:
        super().stop()
        self._alarm.close()

    def _send_due(self) -> None:
        for _ in range(_LONGEST_BURST):
            lateness = monotonic() - self._next
            if lateness < 0:
                break
            self.scheduled += 1
            self.late += lateness > LATE_SECONDS
            if self._in_flight < self._max_in_flight:
                self._send(self._next)
            else:
                self.held_back += 1
                self._waiting.append(self._next)
            self._next = self._origin + next(self._schedule)
        self._alarm.set(self._next)

    def _after_reply(self, now: float) -> None:
        while self._waiting:
            due = self._waiting.popleft()
            if now - due < self._timeout:
                self._send(due)
                return
            self._fail(_WAITED_OUT)


def schedule(rate: float, distribution: str, seed: int) -> Iterator[float]:
    """Seconds from the start at which requests are due."""
    if distribution == "constant":
        return (number / rate for number in itertools.count())
    draw = random.Random(seed).expovariate
    return itertools.accumulate(map(draw, itertools.repeat(rate)), initial=0.0)
