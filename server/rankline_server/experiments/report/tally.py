"""Joins events to lists, and keeps three sums for each user. No list stays in memory."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from rankline_contract.recommender.event_types import usual_targets
from rankline_contract.recommender.history import Erased, digest_hash, session_digest
from rankline_releases.erasure.impressions import ERASED

from ..impression_log import BY_HASH, TrafficSplit
from .reading import Echo, Impression


@dataclass(frozen=True)
class Question:
    """Times are in seconds."""

    event_types: tuple[str, ...] = ()
    """Those that are conversions. By default all are."""
    routes: tuple[str, ...] = ()
    placements: tuple[str, ...] = ()
    since: float = -math.inf
    until: float = math.inf
    window: float = 86_400
    """How long after a list an event still counts for it."""
    any_item: bool = False
    per_user: bool = False
    confidence: float = 0.95
    split: str | None = None
    """By default the latest that had variants."""


@dataclass(slots=True)
class Unit:
    """A user or a session."""

    lists: int = 0
    converted: int = 0
    value: float = 0


Units = dict[str, dict[str, Unit]]
"""By variant, and by user or session."""


def _no_units() -> Units:
    return defaultdict(dict)


@dataclass
class Period:
    """What was shown under one split."""

    split: TrafficSplit
    first: float = math.inf
    last: float = -math.inf
    units: Units = field(default_factory=_no_units)
    placements: dict[str, Units] = field(default_factory=lambda: defaultdict(_no_units))
    releases: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    left_out: Counter[str] = field(default_factory=Counter)
    """Lists, by the reason."""
    events: Counter[str] = field(default_factory=Counter)
    """By what became of them."""
    credited_types: Counter[str] = field(default_factory=Counter)


class ConversionTally:
    """It takes all the events, then all the lists."""

    def __init__(self, question: Question, usual_type: str | None = None) -> None:
        """`usual_type` is that of an event that names none."""
        self.question, self._usual_type = question, usual_type
        self.periods: dict[str | None, Period] = {}
        self.unmatched: dict[str, dict[Echo | str, Echo]] = {}
        """By request, and by identity, since both the store and the log may have an event."""
        self._valued_types: set[str] = set()
        self.types_seen: set[str] = set()
        self.logged_in: set[str] = set()
        """Sessions."""

    def add_events(self, echoes: Iterable[Echo]) -> None:
        wanted = self.question.event_types
        for echo in echoes:
            if echo.type is None:
                echo = echo._replace(type=self._usual_type)
            if echo.type is not None:
                self.types_seen.add(echo.type)
            if not wanted or echo.type in wanted:
                self.unmatched.setdefault(echo.request_id, {})[echo.event_id or echo] = echo
                if echo.value is not None and echo.type is not None:
                    self._valued_types.add(echo.type)

    @cached_property
    def value_types(self) -> list[str]:
        """A cart's value is not revenue, so purchases alone count where they have values."""
        types = sorted(self._valued_types)
        return types if self.question.event_types else usual_targets(types)

    def add_lists(self, lists: Iterable[Impression], erased: Erased) -> None:
        question = self.question
        erased_until = {digest_hash(digest): until for digest, until in erased.items()}
        sessions_of_erased: set[str] = set()
        # A later line may show that a session is an erased user's, so its release is noted last.
        served: set[tuple[str | None, str, str, str | None]] = set()
        for shown in lists:
            echoes = self.unmatched.pop(shown.request_id, {})
            if shown.session and not shown.user:
                is_erased = shown.time <= erased.get(session_digest(shown.session), -math.inf)
            else:
                is_erased = shown.time <= erased_until.get(shown.user or "", -math.inf)
            if shown.user and shown.session:
                (sessions_of_erased if is_erased else self.logged_in).add(shown.session)
            if not question.since <= shown.time < question.until:
                continue
            if question.routes and shown.route not in question.routes:
                continue
            if question.placements and shown.placement not in question.placements:
                continue
            period = self._period_of(shown)
            if is_erased or shown.chosen != BY_HASH:
                period.left_out[ERASED if is_erased else shown.chosen] += 1
                continue
            # A session is not merged into its user, whom the hash may have dealt another variant.
            unit = shown.user or shown.session or ""
            credited = self._credited(shown, echoes.values(), period) if echoes else ()
            parts = [
                period.units,
                *([period.placements[shown.placement]] if shown.placement else ()),
            ]
            for units in parts:
                sums = units[shown.variant].setdefault(unit, Unit())
                sums.lists += 1
                if credited:
                    sums.converted += 1
                    sums.value += self._value_of(credited)
            session = None if shown.user else shown.session
            served.add((shown.split, shown.variant, shown.release, session))
        for split, variant, release, session in served:
            if session not in sessions_of_erased:
                self.periods[split].releases[variant].add(release)
        for period in self.periods.values():
            for own in period.units.values():
                for session in sessions_of_erased & own.keys():
                    period.left_out[ERASED] += own.pop(session).lists
            for own in (own for units in period.placements.values() for own in units.values()):
                for session in sessions_of_erased & own.keys():
                    del own[session]

    def _value_of(self, echoes: Iterable[Echo]) -> float:
        return sum(e.value or 0 for e in echoes if e.type is None or e.type in self.value_types)

    def _period_of(self, shown: Impression) -> Period:
        period = self.periods.get(shown.split)
        if period is None:
            period = self.periods[shown.split] = Period(
                TrafficSplit(shown.split, shown.salt, shown.shares)
            )
        period.first, period.last = min(period.first, shown.time), max(period.last, shown.time)
        return period

    def _credited(self, shown: Impression, echoes: Iterable[Echo], period: Period) -> list[Echo]:
        """An event that knows the id came after the list, whatever its sender's clock says."""
        credited, items = [], None if self.question.any_item else shown.items
        for echo in echoes:
            if echo.time > shown.time + self.question.window:
                period.events["late"] += 1
            elif items is not None and echo.item_id is not None and echo.item_id not in items:
                period.events["other_item"] += 1
            else:
                period.events["credited"] += 1
                period.credited_types[echo.type or ""] += 1
                credited.append(echo)
        return credited
