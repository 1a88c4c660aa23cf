"""Which rank takes which part of a training batch, or of an evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from . import ranks

Input = TypeVar("Input")
Output = TypeVar("Output")


def balanced_share(costs: np.ndarray, rank: int, count: int) -> np.ndarray:
    """The places of one rank's entries. The dearest are dealt first, back and forth."""
    if count == 1:
        return np.arange(len(costs))
    laps, seats = np.divmod(np.arange(len(costs)), count)
    owners = np.where(laps % 2 == 0, seats, count - 1 - seats)
    return np.sort(np.argsort(-costs, kind="stable")[owners == rank])


def strided(
    work: Callable[[Sequence[Input]], Sequence[Output]], inputs: Sequence[Input]
) -> list[Output]:
    """An output for each input, on every rank. Rank r works on r, r + ranks and so on.

    Nothing is padded, so `work` may get no inputs, and must not talk to other ranks.
    """
    shares = ranks.gather(work(inputs[ranks.rank() :: ranks.count()]))
    return [shares[place % len(shares)][place // len(shares)] for place in range(len(inputs))]


@dataclass(frozen=True)
class Consecutive:
    """One run of rows for each rank, in equally many batches, for work that ranks do in step."""

    rows: int
    batch_size: int
    rank: int
    count: int

    def __iter__(self) -> Iterator[tuple[int, int, bool]]:
        """Each batch's start and stop, and whether it is real. Padding repeats the first row."""
        share = -(-self.rows // self.count)
        first = self.rank * share
        end = min(first + share, self.rows)
        for start in range(first, first + share, self.batch_size):
            yield (start, min(start + self.batch_size, end), True) if start < end else (0, 1, False)


def consecutive(
    work: Callable[[int, int], np.ndarray], rows: int, batch_size: int, finish: Callable[[], None]
) -> np.ndarray:
    """`work(start, stop)` for all rows, joined in their order on every rank, without padding.

    `finish` comes before the ranks exchange their results.
    """
    parts = []
    for start, stop, real in Consecutive(rows, batch_size, ranks.rank(), ranks.count()):
        values = work(start, stop)
        parts.append(values if real else values[:0])
    finish()
    return np.concatenate(ranks.gather(np.concatenate(parts)))
