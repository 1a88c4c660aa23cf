"""Finds the times that are no event's: placeholders such as 1970, and slips such as 2099.

A stray lies apart from the log, and where no event can. A late date that is not in the future is
never one, since the newest events of an old log look just so.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np

from rankline_contract.recommender.matching import DAY

_YEAR = 365 * DAY
YEAR_1900, YEAR_2200 = -2_208_988_800, 7_258_118_400
# A zero, as any zone shows it, and what an unset clock or a wrong unit counts up from it.
_ZERO_DATES = (-DAY, _YEAR)
_AHEAD_SLACK = 2 * DAY
_AHEAD_GAP = 30 * DAY
_LONG_GAP = 10 * _YEAR
_MOST_LONE_DATES = 5
_HOUR, _BLOCK = 3_600, 1 << 20


def strays(times: np.ndarray) -> np.ndarray:
    """Whether each of these epoch seconds is a stray. docs/guides/data.md states the rules."""
    # The first day of 1900 is the zero of spreadsheets and of SQL Server.
    possible = (times >= YEAR_1900 + 2 * DAY) & (times <= YEAR_2200)
    moments, counts, grain = _tally(times, possible)
    if not len(moments):
        return ~possible
    places = np.arange(_end(moments, counts))
    places = places[~_zeros(moments[places], counts[places])]
    places = places[_start(moments[places], counts[places]) :]
    if len(places) < len(moments):
        apart = np.delete(moments, places)
        for block in _blocks(times):
            with np.errstate(invalid="ignore"):
                possible[block] &= ~np.isin(times[block] // grain * grain, apart)
    return ~possible


def _tally(times: np.ndarray, possible: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """The distinct times and their counts. A large log goes by the hour, which needs no sort."""
    if len(times) <= _BLOCK:
        moments, counts = np.unique(times[possible] // 1, return_counts=True)
        return moments, counts, 1
    counts = np.zeros((YEAR_2200 - YEAR_1900) // _HOUR + 1, np.int64)
    for block in _blocks(times):
        hours = (times[block][possible[block]].astype(np.int64) - YEAR_1900) // _HOUR
        counts += np.bincount(hours, minlength=len(counts))
    used = counts.nonzero()[0]
    return used * _HOUR + YEAR_1900, counts[used], _HOUR


def _blocks(times: np.ndarray) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, len(times), _BLOCK))


def _end(moments: np.ndarray, counts: np.ndarray) -> int:
    """The place of the first stray in the future."""
    ahead = moments > time.time() + _AHEAD_SLACK
    gaps = np.diff(moments, prepend=moments[0])
    if counts[~ahead].sum() >= counts.sum() / 10:
        apart = ahead & (gaps > _AHEAD_GAP)
    else:
        # The whole log is dated ahead, as an anonymised one may be.
        few = counts[::-1].cumsum()[::-1] <= counts.sum() / 50
        apart = few & (gaps > _LONG_GAP)
    return int(apart.argmax()) if apart.any() else len(moments)


def _zeros(moments: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Marks the dates of 1970, unless the log counts from zero or passes through that year."""
    zero = (moments >= _ZERO_DATES[0]) & (moments < _ZERO_DATES[1])
    others, rows, other_rows = moments[~zero], counts[zero].sum(), counts[~zero].sum()
    if not len(others):
        return ~zero
    step = np.median(np.diff(others)) if len(others) > 1 else 0
    apart = np.abs(others).min() > max(_LONG_GAP / 2, 1.25 * step)
    # A placeholder may fill most rows, but a count from zero also has most of the dates.
    few = rows <= other_rows or (zero.sum() <= len(others) and rows <= 9 * other_rows)
    return zero & apart & few


def _start(moments: np.ndarray, counts: np.ndarray) -> int:
    """The place of the first time after the lone dates, decades before a dense log."""
    start = 0
    for after in (np.diff(moments[: _MOST_LONE_DATES + 1]) > _LONG_GAP).nonzero()[0] + 1:
        is_few = counts[:after].sum() <= counts[after:].sum() / 50
        if is_few and moments[after] - moments[after - 1] > 2 * (moments[-1] - moments[after]):
            start = int(after)
    return start


def span(times: np.ndarray) -> tuple[int, int]:
    """The first and the last time, but for a few rows that a long silence parts from the rest.

    Such rows may be real, so they stay in the log. Time scales are taken without them.
    """
    if (step := len(times) // (4 * _BLOCK)) > 0:
        times = np.append(times[:: 8 * step], (times.min(), times.max()))
    times = np.sort(times)
    few = max(len(times) // 100, min(len(times) // 20, 20))
    body = times[few : len(times) - few]
    steps = np.diff(np.unique(body))
    usual = np.quantile(steps, 0.9) if len(steps) else 0
    silence = max((body[-1] - body[0]) / 64, 10 * usual, DAY)
    before = (np.diff(times[: few + 1]) > silence).nonzero()[0]
    after = (np.diff(times[-few - 1 :]) > silence).nonzero()[0]
    first = before[-1] + 1 if len(before) else 0
    return int(times[first]), int(times[after[0] - few - 1 if len(after) else -1])
