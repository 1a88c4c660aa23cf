"""What the pipeline is asked and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..catalogue.conditions import Rules
from ..errors import RequestError
from .history import History

DEFAULT_K = 10
MAX_K = 1_000
MAX_LIST = 10_000
# The years 1 to 9999, which keeps every difference of times far inside 64 bits.
EARLIEST_TIME = -62_135_596_800
LATEST_TIME = 253_402_300_799


@dataclass(slots=True)
class Query:
    history: History
    k: int = DEFAULT_K
    exclude: Sequence[str] = ()
    exclude_seen: bool | None = None
    time: int | None = None
    candidates: Sequence[str] = ()
    rules: Rules | None = None


@dataclass(slots=True)
class Answer:
    """Items best first. A candidate that the release does not know has no score."""

    item_ids: list[str]
    scores: list[float | None]
    source: str
    unknown_items: list[str]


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
