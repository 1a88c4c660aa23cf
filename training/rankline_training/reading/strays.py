"""Finds the times that are no event's: placeholders such as 1970, and slips such as 2099.

A stray lies apart from the log, and where no event can. A late date that is not in the future is
never one, since the newest events of an old log look just so.
"""

from __future__ import annotations

import time

import numpy as np

from rankline_contract.mapping import DAY

_YEAR = 365 * DAY
YEAR_1900, YEAR_2200 = -2_208_988_800, 7_258_118_400
# A zero, as any zone shows it, and what an unset clock or a wrong unit counts up from it.
_ZERO_DATES = (-DAY, _YEAR)
_AHEAD_SLACK = 2 * DAY
_AHEAD_GAP = 30 * DAY
_LONG_GAP = 10 * _YEAR
_MOST_LONE_DATES = 5


def strays(times: np.ndarray) -> np.ndarray:
    """Whether each of these epoch seconds is a stray. docs/data.md states the rules."""
    low, high = YEAR_1900, YEAR_2200
    moments, counts = np.unique(times[(times >= low) & (times <= high)], return_counts=True)
    if len(moments):
        end = _end(moments, counts)
        low, high = moments[_start(moments[:end], counts[:end])], moments[end - 1]
    return (times < low) | (times > high)


def _end(moments: np.ndarray, counts: np.ndarray) -> int:
    """The place of the first stray in the future."""
    ahead = moments > time.time() + _AHEAD_SLACK
    gaps = np.diff(moments, prepend=moments[0])
    if counts[~ahead].sum() >= counts.sum() / 10:
        apart = ahead & (gaps > _AHEAD_GAP)
    else:
        # The whole log is dated ahead, as an anonymised one may be.
        rest = counts[::-1].cumsum()[::-1]
        apart = (gaps > np.maximum(_LONG_GAP, moments - gaps - moments[len(moments) // 4])) & (
            rest <= counts.sum() / 10
        )
    return int(apart.argmax()) if apart.any() else len(moments)


def _start(moments: np.ndarray, counts: np.ndarray) -> int:
    """The place of the first time that is not a stray in the past."""
    start, total = 0, int(counts.sum())
    for after in (np.diff(moments) > _LONG_GAP).nonzero()[0] + 1:
        dates, rows = after - start, int(counts[start:after].sum())
        later_dates, later_rows = len(moments) - after, total - int(counts[:after].sum())
        if moments[start] >= _ZERO_DATES[0] and moments[after - 1] < _ZERO_DATES[1]:
            # A placeholder may fill most rows, but a count from zero also has most of the dates.
            is_stray = rows <= later_rows or (dates <= later_dates and rows <= 9 * later_rows)
        else:
            later = moments[after:][moments[after:] >= _ZERO_DATES[1]]
            span = np.ptp(np.quantile(later, [0.05, 0.95])) if len(later) else np.inf
            gap = np.median(moments[after:]) - moments[after - 1]
            is_stray = dates <= _MOST_LONE_DATES and rows <= later_rows / 50 and gap > 2 * span
        if not is_stray:
            break
        start = int(after)
    return start
