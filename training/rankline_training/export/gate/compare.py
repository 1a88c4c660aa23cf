"""The promotion gate: measures a staged release beside the live one, and those before it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rankline_releases.verdict import Finding

from . import findings as rules
from .figures import Figures, Trail, is_recent
from .findings import Answers
from .rival import Rival
from .trial import Trial

# With this share of the test's cases among the live release's events, the two tests are alike.
_MOSTLY = 0.8
_UNKNOWN = (
    "Nothing is left of the live release to compare with, so nothing shows that this one is sound."
)


def compare(
    rival: Callable[[int], Rival], numbers: Sequence[int], now: Figures, trial: Trial | None
) -> tuple[list[Finding], Trail]:
    """The findings, and the trail that the new release keeps.

    `numbers` are the live release's, and then of those that stand in where it is damaged.
    `trial` is None for a click model, and for the live release's own run.
    """
    trail = next(filter(None, (rival(number).trail for number in numbers)), [])
    if not trail:
        return [Finding("Any figure", "lost", "", _UNKNOWN)], [now]
    live = rival(numbers[0])
    found, answers = list(rules.volume(trail, now, live.number)), None
    if trial is not None:
        if (share := trial.shared_events(rival(trail[-1].number))) is not None:
            found.append(rules.agreement(share))
        for number in numbers:
            if (answers := trial.against(rival(number))) is not None:
                found += rules.against(rules.answers(answers), number, live.number)
                found += _slide(trial, rival, [f for f in trail if f.number < number], now, answers)
                break
        now = replace(now, alike=now.read is None and _is_alike(trial, rival(trail[-1].number)))
    found += rules.tests(trail, now, live.number, answers)
    # Whoever promotes it all the same accepts the change, and later releases are judged from there.
    changed = any(finding.fall for finding in found) or (answers and answers.narrowed)
    return found, [now] if changed else [*trail, now]


def _is_alike(trial: Trial, live: Rival) -> bool:
    by_time = trial.log.data.times is not None and live.trail[-1].newest is not None
    can_tell = by_time or (live.snapshot is not None and live.catalogue is not None)
    return can_tell and len(trial.unseen(live)) <= (1 - _MOSTLY) * len(trial.log.scores)


def _slide(
    trial: Trial, rival: Callable[[int], Rival], trail: Trail, now: Figures, nightly: Answers
) -> Iterator[Finding]:
    """Against the oldest recent release that pruning has left."""
    for older in (rival(figures.number) for figures in trail if is_recent(figures, now)):
        if older.repository.folder(older.number).exists() and (answers := trial.against(older)):
            if not nightly.better:
                falls = (each for each in rules.answers(answers, rules.SLIDE) if each.fall)
                yield from rules.against(falls, older.number, None)
            return
