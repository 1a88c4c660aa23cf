"""What the pipeline is asked and what it answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..catalogue.conditions import Conditions
from ..errors import RequestError
from .history import History

DEFAULT_K = 10
MAX_K = 1_000
MAX_LIST = 10_000
# The years 1 to 9999, which keeps every difference of times far inside 64 bits.
EARLIEST_TIME = -62_135_596_800
LATEST_TIME = 253_402_300_799
# No place in a list counts as worse, so a larger factor puts its items before all others.
_LAST_PLACE = 100

Reason = dict[str, str]
"""Its `kind`, and any `item_id` that it names."""


@dataclass(slots=True)
class ListRules:
    boosts: list[tuple[Conditions, float]] = field(default_factory=list)
    pins: Mapping[int, int] = field(default_factory=dict)
    """The item for each position, counted from 1 across all pages."""
    max_per: Mapping[str, int] = field(default_factory=dict)
    max_seen: int | None = None
    diversity: float = 0
    cursor: np.ndarray | None = None
    """The keys of the earlier pages' items. None for a list with no pages."""

    @property
    def offset(self) -> int:
        return 0 if self.cursor is None else len(self.cursor)

    def last_place(self, k: int) -> int:
        return max(_LAST_PLACE, min(self.offset + k, MAX_K))


@dataclass(slots=True)
class Query:
    history: History
    k: int = DEFAULT_K
    exclude: Sequence[str] = ()
    exclude_seen: bool | None = None
    time: int | None = None
    candidates: Sequence[str] = ()
    filter: Conditions | None = None
    rules: ListRules | None = None
    basket: np.ndarray | None = None
    """Its items must be in `exclude` too."""
    explain: bool = False
    goal: Any = None
    """What a second stage makes of the request's user, context and objective."""

    @property
    def reach(self) -> int:
        """The length of the list that this page ends."""
        return self.k if self.rules is None else min(self.rules.offset + self.k, MAX_K)

    @property
    def depth(self) -> int:
        """How many items the last step needs in order."""
        if self.rules is None and self.basket is None:
            return self.k
        return max(self.reach, _LAST_PLACE)


@dataclass(slots=True)
class Answer:
    """Items best first. A candidate that the release does not know has no score."""

    item_ids: list[str]
    scores: list[float | None]
    source: str
    unknown_items: list[str]
    reasons: list[Reason] | None = None
    has_more: bool = False
    """For a query with pages."""
    user_vector: np.ndarray | None = None


def check_k(k: int) -> int:
    if not 1 <= k <= MAX_K:
        raise RequestError(f"k must be between 1 and {MAX_K}, not {k}.")
    return k


def check_time(seconds: float) -> int:
    if not EARLIEST_TIME <= seconds <= LATEST_TIME:
        raise RequestError(
            f"{seconds} is not a time in epoch seconds. If it counts milliseconds, divide by 1,000."
        )
    return int(seconds // 1)
