"""Heavy requests take turns, and leave most of a worker's time to the ordinary ones."""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from ..common.background import in_thread
from .engine import short_turns
from .shedding import LoadShedder, Overloaded

# A history of a thousand events, with times and types, is below both.
HEAVY_BYTES, HEAVY_VALUES = 128 << 10, 3_500
LONGEST_LINE = 128
# After a turn the lane rests this many times as long, so heavy requests get a fifth of the time.
REST_FACTOR = 4
# So short a turn is no worse than a batch of ordinary requests.
FREE_SECONDS = 0.002
# A turn that sat through a time-out must not close the lane for long.
LONGEST_REST = 2.0
# With no ordinary request for this long, there is nobody to leave time to.
QUIET_SECONDS = 1.0
# One is prepared while Triton or the store works on the other.
_AT_ONCE_WHEN_QUIET = 2
_VALUES_OF_HALF_HANDICAP = 20_000

Result = TypeVar("Result")


def values_in(body: bytes) -> int:
    """About how much work a body is, told without parsing it."""
    return max(body.count(b","), len(body) * HEAVY_VALUES // HEAVY_BYTES)


class Lane:
    """A request may pass a heavier one that came a little earlier, so that none waits for ever."""

    def __init__(self, shedder: LoadShedder, last_ordinary: Callable[[], float]) -> None:
        self._shedder, self._last_ordinary = shedder, last_ordinary
        self._deadline = shedder.deadline_seconds
        self._line: list[tuple[float, int, asyncio.Future[None]]] = []
        self._tickets = itertools.count()
        self._running = 0
        self._resting: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self._line)

    @property
    def is_quiet(self) -> bool:
        return monotonic() - self._last_ordinary() > QUIET_SECONDS

    async def enter(self, values: int) -> None:
        """For a request that the shedder counts. `leave` must follow, unless this raises."""
        if len(self._line) >= LONGEST_LINE:
            raise Overloaded("too many heavy requests are waiting")
        admitted = asyncio.get_running_loop().create_future()
        handicap = self._deadline / 2 * values / (values + _VALUES_OF_HALF_HANDICAP)
        entry = monotonic() + handicap, next(self._tickets), admitted
        heapq.heappush(self._line, entry)
        self._admit()
        if admitted.done():
            return
        # It keeps no ordinary request waiting, so none may be refused on its account.
        self._shedder.inside -= 1
        try:
            await asyncio.wait([admitted], timeout=self._deadline)
        except asyncio.CancelledError:
            if admitted.done():
                self.leave(0.0)
            raise
        finally:
            self._shedder.inside += 1
            if not admitted.done():
                self._line.remove(entry)
                heapq.heapify(self._line)
        if not admitted.done():
            raise Overloaded("this heavy request waited past its deadline")

    def leave(self, seconds: float) -> None:
        """`seconds` is how long the turn took."""
        self._running -= 1
        if monotonic() - seconds - self._last_ordinary() <= QUIET_SECONDS:
            rest = min(REST_FACTOR * max(seconds - FREE_SECONDS, 0), LONGEST_REST)
            if self._resting is not None:
                self._resting.cancel()
            self._resting = asyncio.get_running_loop().call_later(rest, self._wake)
        self._admit()

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """For a step of a turn that changes nothing shared. Ordinary requests go on meanwhile."""
        return function(*arguments) if self.is_quiet else await aside(function, *arguments)

    def _wake(self) -> None:
        self._resting = None
        self._admit()

    def _admit(self) -> None:
        room = _AT_ONCE_WHEN_QUIET if self.is_quiet else 1
        while self._line and self._running < room and self._resting is None:
            self._running += 1
            heapq.heappop(self._line)[2].set_result(None)


async def aside(function: Callable[..., Result], *arguments: Any) -> Result:
    """Run it in a thread, which gives the interpreter back soon whenever the loop wants it."""
    with short_turns():
        return await in_thread(function, *arguments)
