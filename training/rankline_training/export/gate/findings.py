"""The promotion gate's rules: which differences from the live release are a clear fall."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

import numpy as np

from rankline_contract.recommender.matching import DAY
from rankline_releases.verdict import Finding
from rankline_training.runs.provenance import LEAST_CASES, OwnTest

from .figures import ITEMS, Figures, Trail, is_recent

# The falls that are tolerated, as shares of the live release's figure.
VOLUME, WARM_INPUT, CATALOGUE, VARIETY, AGREEMENT = 0.1, 2 / 3, 0.25, 0.5, 0.5
QUALITY, UNLIKE_QUALITY = 0.1, 1 / 3
# Over several releases, this many times as much is tolerated.
SLIDE = 1.5
# In standard errors. Chance alone gives such a fall once in a hundred times.
_CLEAR = 2.33
_INCOMPLETE = "Is the input file complete?"


@dataclass(frozen=True)
class Answers:
    """How a published release and the new one answered the same requests."""

    lists: int
    distinct: tuple[int, int]
    live: np.ndarray
    """The NDCG on each case that the published release has not learned."""
    new: np.ndarray
    commonest: float
    """The share of those cases' targets that are one and the same item."""

    @property
    def better(self) -> bool:
        """A log that is stuck on one item is easy to predict, and proves nothing."""
        return self.commonest <= 0.5 and _clearly_below(self.live, self.new, QUALITY)

    @property
    def narrowed(self) -> bool:
        return self.distinct[1] < self.distinct[0] * (1 - VARIETY)


def against(found: Iterable[Finding], number: int, live: int | None) -> Iterator[Finding]:
    """Names the release that was compared with, unless that is the live one."""
    for finding in found:
        name = finding.name if number == live else f"{finding.name} (against release {number})"
        fall = finding.fall and finding.fall.replace(finding.name, name, 1)
        yield replace(finding, name=name, fall=fall)


def counted(name: str, live: int, new: int, tolerated: float, advice: str) -> Finding:
    fall = None
    if new < live * (1 - tolerated):
        fall = f"{name} fell by {1 - new / live:.0%}, from {live:,} to {new:,}. {advice}"
    return Finding(name, f"{live:,}", f"{new:,}", fall)


def volume(trail: Trail, new: Figures, live: int) -> Iterator[Finding]:
    for name in new.counts:
        yield from _count(name, [each for each in trail if name in each.counts], new, live)
    last = trail[-1]
    if last.read is not None and new.read is not None:
        read = counted("The warm start's input", last.read, new.read, WARM_INPUT, _INCOMPLETE)
        # A file that merely goes back less far brings as many new events.
        as_many_new = last.new and new.new and new.new >= last.new * (1 - WARM_INPUT)
        yield replace(read, fall=None) if as_many_new else read
    if last.newest is not None and new.newest is not None:
        before, now = _date(last.newest), _date(new.newest)
        fall = f"The log ends on {now}, and the live release's on {before}. {_INCOMPLETE}"
        yield Finding("Newest event", before, now, fall if new.newest < last.newest - DAY else None)


def _count(name: str, trail: Trail, new: Figures, live: int) -> Iterator[Finding]:
    """Against the last release that has this count, and then against the highest recent one."""
    tolerated, advice = VOLUME, _INCOMPLETE
    if name == ITEMS:
        tolerated, advice = CATALOGUE, "Are the log and the item file complete?"

    def compared(old: Figures, times: float) -> Finding:
        counts = old.counts[name], new.counts[name]
        found = counted(name.capitalize(), *counts, tolerated * times, advice)
        return next(against([found], old.number, live))

    if trail:
        yield (nightly := compared(trail[-1], 1))
        recent = [each for each in trail if is_recent(each, new)] or trail[-1:]
        slide = compared(max(recent, key=lambda each: each.counts[name]), SLIDE)
        if slide.fall and not nightly.fall:
            yield slide


def answers(found: Answers, times: float = 1) -> Iterator[Finding]:
    name, advice = (
        f"Distinct items in {found.lists:,} top-ten lists",
        "Most users would see the same items.",
    )
    variety = counted(name, *found.distinct, VARIETY * times, advice)
    # When everyone wants the same few things, as with news, the better model shows those.
    yield replace(variety, fall=None) if found.better else variety
    if len(found.new):
        name = f"NDCG@10 on {len(found.new):,} users' newest events"
        yield paired_quality(name, found.live, found.new, QUALITY * times)


def paired_quality(
    name: str, live: np.ndarray, new: np.ndarray, tolerated: float = QUALITY
) -> Finding:
    """From each model's NDCG on the same cases."""
    fall, before, now = None, float(live.mean()), float(new.mean())
    if _clearly_below(new, live, tolerated):
        fall = f"{name} fell by {1 - now / before:.0%}, from {before:.4f} to {now:.4f}."
    return Finding(name, f"{before:.4f}", f"{now:.4f}", fall)


def _clearly_below(low: np.ndarray, high: np.ndarray, share: float) -> bool:
    if len(low) < LEAST_CASES or low.mean() >= high.mean() * (1 - share):
        return False
    lead = high - low
    return bool(lead.mean() > _CLEAR * lead.std(ddof=1) / math.sqrt(len(lead)))


def tests(trail: Trail, new: Figures, live: int, found: Answers | None) -> Iterator[Finding]:
    """Against the last own test, then the best recent one that is alike, then the oldest."""
    tested: list[tuple[int, OwnTest, bool]] = []
    alike = new.alike
    for each in reversed(trail):
        if each.test and (not tested or is_recent(each, new)):
            tested.append((each.number, each.test, alike))
        alike = alike and each.alike
    if not tested or new.test is None:
        return
    # A shuffled log can give a small gain too, as popular items beat a model that it misleads.
    gain = float(found.new.mean() - found.live.mean()) if found and found.better else 0
    best = max(tested, key=lambda each: (each[2], each[1].score))
    for place, (number, test, alike) in enumerate([tested[0], best if best[2] else tested[-1]]):
        finding = own_tests(test, new.test, alike, gain, SLIDE if place else 1)
        if finding.fall or not place:
            yield from against([finding], number, live)
        if finding.fall:
            return


def own_tests(
    live: OwnTest, new: OwnTest, alike: bool, gain: float = 0, times: float = 1
) -> Finding:
    """Tests on other events differ by more than chance, so unless `alike` only a collapse counts.

    `gain` is the new release's clear lead on the newest events. As large, it disproves a collapse.
    """
    # Only a click model's test has no conditions. Its falls are shares of the lead on guessing.
    metric, floor = ("NDCG@10", 0.0) if new.conditions else ("AUC", new.trivial)
    name, fall = f"{metric} in each run's own test", None
    lost = live.score - new.score
    if lost > _CLEAR * math.hypot(live.error, new.error):
        figures = f"{name} fell from {live.score:.4f} to {new.score:.4f}"
        is_trivial = new.score - new.trivial < _CLEAR * new.error
        if (
            alike
            and live.conditions == new.conditions
            and lost > QUALITY * times * (live.score - floor)
        ):
            fall = f"{figures}."
        elif is_trivial and lost > UNLIKE_QUALITY * live.score >= gain:
            fall = f"{figures}, which popular items alone would match. Are the item ids right?"
    return Finding(name, f"{live.score:.4f}", f"{new.score:.4f}", fall)


def ranker_tests(live: OwnTest, new: OwnTest) -> Finding:
    name, lost = "The ranker's AUC in each run's own test", live.score - new.score
    is_clear = lost > _CLEAR * math.hypot(live.error, new.error)
    fall = f"{name} fell from {live.score:.4f} to {new.score:.4f}. Are the labels right?"
    collapsed = is_clear and lost > (live.score - live.trivial) * (1 - UNLIKE_QUALITY)
    return Finding(name, f"{live.score:.4f}", f"{new.score:.4f}", fall if collapsed else None)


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
