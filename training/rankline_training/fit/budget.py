"""The time that a whole training may take. Each phase gets a share of what is left at its start."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from .distributed import ranks

# For writing the run, and for the interpreter to end.
_CLOSING_SECONDS = 3.0
_LEAST_COUNT = 200


@dataclass
class Budget:
    ends: float = math.inf
    """On the monotonic clock."""
    reserve: float = _CLOSING_SECONDS
    """Seconds for later work that cannot be cut."""
    has_cut: bool = False

    @property
    def is_limited(self) -> bool:
        return self.ends < math.inf

    def left(self) -> float:
        return self.ends - time.monotonic()

    def seconds(self, share: float) -> float:
        """Every rank has to ask, and all get the same."""
        return share * max(ranks.decide(self.left() - self.reserve), 0)

    def count(self, share: float, seconds_each: float, most: int) -> int:
        """How many of something fit. A few always do, since less would measure nothing."""
        if not self.is_limited:
            return most
        affordable = int(ranks.decide(self.seconds(share) / seconds_each))
        self.has_cut |= max(affordable, _LEAST_COUNT) < most
        return min(max(affordable, _LEAST_COUNT), most)

    def note(self) -> str | None:
        if (late := -self.left()) > 0:
            return (
                f"Warning: this took {math.ceil(late)} s more than --minutes allows. Reading, "
                "counting and a small test cannot be cut, and left the models almost no time."
            )
        return (
            "--minutes cut this run short, so a longer one may do better." if self.has_cut else None
        )
