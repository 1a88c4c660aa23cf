"""The promotion gate's rules: which differences from the live release are a clear fall."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

import numpy as np

from rankline_contract.mapping import DAY

from .provenance import LEAST_CASES, OwnTest, Provenance

# The falls that are tolerated, as shares of the live release's figure.
VOLUME, WARM_INPUT, CATALOGUE, VARIETY, AGREEMENT = 0.1, 2 / 3, 0.25, 0.5, 0.5
QUALITY, UNLIKE_QUALITY = 0.1, 1 / 3
# In standard errors. Chance alone gives such a fall once in a hundred times.
_CLEAR = 2.33


@dataclass(frozen=True)
class Finding:
    name: str
    live: str
    new: str
    fall: str | None = None
    """Why this stands in the way of promotion, if it does."""


def counted(name: str, live: int, new: int, tolerated: float, advice: str) -> Finding:
    fall = None
    if new < live * (1 - tolerated):
        fall = f"{name} fell by {1 - new / live:.0%}, from {live:,} to {new:,}. {advice}"
    return Finding(name, f"{live:,}", f"{new:,}", fall)


def volume(live: Provenance, new: Provenance) -> Iterator[Finding]:
    advice = "Is the input file complete?"
    for name in (name for name in new.volume if name in live.volume):
        yield counted(name.capitalize(), live.volume[name], new.volume[name], VOLUME, advice)
    if live.warm and new.warm:
        read = counted("The warm start's input", live.read, new.read, WARM_INPUT, advice)
        # A file that merely goes back less far brings as much news.
        as_much_news = live.new and new.new and new.new >= live.new * (1 - WARM_INPUT)
        yield replace(read, fall=None) if as_much_news else read
    if live.newest is not None and new.newest is not None:
        before, now = _date(live.newest), _date(new.newest)
        fall = f"The log ends on {now}, and the live release's on {before}. {advice}"
        yield Finding("Newest event", before, now, fall if new.newest < live.newest - DAY else None)


def paired_quality(name: str, live: np.ndarray, new: np.ndarray) -> Finding:
    """From each model's NDCG on the same cases."""
    fall, before, now = None, float(live.mean()), float(new.mean())
    if len(live) >= LEAST_CASES and now < before * (1 - QUALITY):
        error = (live - new).std(ddof=1) / math.sqrt(len(live))
        if before - now > _CLEAR * error:
            fall = f"{name} fell by {1 - now / before:.0%}, from {before:.4f} to {now:.4f}."
    return Finding(name, f"{before:.4f}", f"{now:.4f}", fall)


def own_tests(metric: str, live: OwnTest, new: OwnTest, alike: bool, floor: float = 0) -> Finding:
    """Tests on other events differ by more than chance, so unless `alike` only a collapse counts.

    Falls are shares of what lies above `floor`.
    """
    name, fall = f"{metric} in each run's own test", None
    lost = live.score - new.score
    if lost > _CLEAR * math.hypot(live.error, new.error):
        figures = f"{name} fell from {live.score:.4f} to {new.score:.4f}"
        if alike and live.conditions == new.conditions and lost > QUALITY * (live.score - floor):
            fall = f"{figures}."
        elif lost > UNLIKE_QUALITY * live.score and new.score - new.trivial < _CLEAR * new.error:
            fall = f"{figures}, which popular items alone would match. Are the item ids right?"
    return Finding(name, f"{live.score:.4f}", f"{new.score:.4f}", fall)


def agreement(share: float) -> Finding:
    fall = (
        f"Over the time and the users that both logs cover, the new one has only {share:.0%} of "
        "the live release's events. Were its columns or ids mixed up?"
    )
    name = "The live release's events that the log has"
    return Finding(name, "", f"{share:.0%}", fall if share < AGREEMENT else None)


def _date(seconds: int) -> str:
    moment = datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(seconds=seconds)
    return moment.date().isoformat()
