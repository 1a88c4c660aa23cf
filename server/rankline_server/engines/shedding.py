"""Load shedding: decides, before a request is parsed, whether there is room for it."""

from __future__ import annotations

import asyncio

from rankline_contract.errors import ServingError

# So short a queue is never refused, or one slow batch would turn a few clients away.
ALWAYS_ROOM_FOR = 32
LONGEST_QUEUE = 2_048
_WEIGHT_OF_LATEST = 0.1
_ACCEPTING_TURNS = 100


class Overloaded(ServingError):
    def __init__(self, cause: str = "its queue is full") -> None:
        super().__init__(f"The gateway is overloaded: {cause}. Try again shortly.")


class LoadShedder:
    """Counts the requests under way, and learns how long each one keeps the others waiting."""

    def __init__(self, longest_wait: float, deadline_seconds: float) -> None:
        self._longest_wait, self.deadline_seconds = longest_wait, deadline_seconds
        self.connections_arriving = False
        self.inside = 0
        self.seconds_each = 0.0

    def check(self) -> None:
        inside = self.inside
        if inside >= ALWAYS_ROOM_FOR and (
            inside >= LONGEST_QUEUE or inside * self.seconds_each > self._longest_wait
        ):
            raise Overloaded

    def learn(self, seconds_each: float) -> None:
        weight = _WEIGHT_OF_LATEST if self.seconds_each else 1.0
        self.seconds_each += weight * (seconds_each - self.seconds_each)

    async def accept_backlog(self) -> None:
        """Let the loop accept all connections that wait.

        libuv accepts one a turn. With a batch in every turn, an overload would pile up in the
        kernel, where it can be neither seen nor refused.
        """
        for _ in range(_ACCEPTING_TURNS):
            if not self.connections_arriving:
                return
            self.connections_arriving = False
            await asyncio.sleep(0)
            await asyncio.sleep(0)
