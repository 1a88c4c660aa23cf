"""Joins events to lists, and keeps two counts for each user. No list stays in memory."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankline_contract.recommender.history import Erased, session_digest
from rankline_releases.erasure.impressions import ERASED

from ..impression_log import BY_HASH, TrafficSplit, digest_hash
from .reading import Echo, Impression


@dataclass(frozen=True)
class Question:
    """Times are in seconds."""

    event_types: tuple[str, ...] = ()
    """Those that are conversions. By default all are."""
    routes: tuple[str, ...] = ()
    since: float = -math.inf
    until: float = math.inf
    window: float = 86_400
    """How long after a list an event still counts for it."""
    any_item: bool = False
    per_user: bool = False
    confidence: float = 0.95
    split: str | None = None
    """By default the latest that had variants."""


@dataclass
class Period:
    """What was shown under one split."""

    split: TrafficSplit
    first: float = math.inf
    last: float = -math.inf
    units: dict[str, dict[str, list[int]]] = field(default_factory=lambda: defaultdict(dict))
    """By variant, and by user or session: the lists shown, and those that converted."""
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
        self.unmatched: dict[str, set[Echo]] = {}
        """A set, since both the store and the log may have an event."""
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
                self.unmatched.setdefault(echo.request_id, set()).add(echo)

    def add_lists(self, lists: Iterable[Impression], erased: Erased) -> None:
        question = self.question
        erased_until = {digest_hash(digest): until for digest, until in erased.items()}
        sessions_of_erased: set[str] = set()
        # A later line may show that a session is an erased user's, so its release is noted last.
        served: set[tuple[str | None, str, str, str | None]] = set()
        for shown in lists:
            echoes = self.unmatched.pop(shown.request_id, ())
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
            period = self._period_of(shown)
            if is_erased or shown.chosen != BY_HASH:
                period.left_out[ERASED if is_erased else shown.chosen] += 1
                continue
            # A session is not merged into its user, whom the hash may have dealt another variant.
            unit = shown.user or shown.session or ""
            counts = period.units[shown.variant].setdefault(unit, [0, 0])
            counts[0] += 1
            counts[1] += bool(echoes) and self._converts(shown, echoes, period)
            session = None if shown.user else shown.session
            served.add((shown.split, shown.variant, shown.release, session))
        for split, variant, release, session in served:
            if session not in sessions_of_erased:
                self.periods[split].releases[variant].add(release)
        for period in self.periods.values():
            for units in period.units.values():
                for session in sessions_of_erased & units.keys():
                    period.left_out[ERASED] += units.pop(session)[0]

    def _period_of(self, shown: Impression) -> Period:
        period = self.periods.get(shown.split)
        if period is None:
            period = self.periods[shown.split] = Period(
                TrafficSplit(shown.split, shown.salt, shown.shares)
            )
        period.first, period.last = min(period.first, shown.time), max(period.last, shown.time)
        return period

    def _converts(self, shown: Impression, echoes: Iterable[Echo], period: Period) -> bool:
        """An event that knows the id came after the list, whatever its sender's clock says."""
        converted, items = False, None if self.question.any_item else shown.items
        for echo in echoes:
            if echo.time > shown.time + self.question.window:
                period.events["late"] += 1
            elif items is not None and echo.item_id is not None and echo.item_id not in items:
                period.events["other_item"] += 1
            else:
                period.events["credited"] += 1
                period.credited_types[echo.type or ""] += 1
                converted = True
        return converted
