"""Finds posted events in a user's own log, whose events have no ids and another clock."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from .history import ZONE_REACH

# A shop's own log and the gateway stamp one event at slightly different times.
CLOCK_SLACK = 60
HOUR, DAY = 3_600, 86_400
_PART_HOURS = (-9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 8.75, 9.5, 10.5, 12.75, 13.75)
_ZONES = frozenset(int(hours * HOUR) for hours in (*range(-12, 15), *_PART_HOURS))
_QUARTER_HOUR = 900
# These bound the work for a user who repeats one item all day.
_MOST_VOTERS, _MOST_TWINS = 300, 50


class Sought(NamedTuple):
    place: int
    key: Hashable
    """What must be equal, such as the item and the type."""
    time: int
    slack: bool = True
    """Whether the log's clock may have stamped it differently."""


class Logged:
    """Each logged event pairs with one sought event at most. A midnight stands for its date."""

    def __init__(self, events: Iterable[tuple[int, Hashable, int]]) -> None:
        """Each is a place, a key and a time."""
        self._waiting: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        for place, key, time in sorted(events, key=lambda event: event[2]):
            self._waiting[key].append((time, place))
        self.pairs: dict[int, int] = {}
        """From the place of a sought event to that of the logged one."""

    def pair(self, events: Iterable[Sought], offset: int = 0) -> None:
        """`events` are in order of time, and the log is `offset` seconds ahead of them."""
        for event in events:
            if event.place not in self.pairs and (found := self._find(event, offset)) is not None:
                self.pairs[event.place] = self._waiting[event.key].pop(found)[1]

    def pair_across_zones(self, events: Sequence[Sought], least: int) -> None:
        """For a log in the local time of an unknown zone, which `least` events or more must show.

        A real repeat seldom falls a whole zone's offset after its first time, and most never do.
        """
        if (offset := self._likeliest(events, _ZONES, least)) is not None:
            self.pair(events, offset)
            summer = self._likeliest(events, {offset - HOUR, offset + HOUR}, least)
            if summer is not None:
                self.pair(events, summer)

    def _likeliest(self, events: Sequence[Sought], offsets: Set[int], least: int) -> int | None:
        events = [e for e in events if e.place not in self.pairs and e.key in self._waiting]
        ballots = [self._offsets(event) for event in events[:: len(events) // _MOST_VOTERS + 1]]
        votes = Counter(offset for ballot in ballots if ballot for offset in ballot & offsets)
        best = max(votes, key=lambda offset: (votes[offset], -abs(offset)), default=0)
        # A third, since summer and winter time may share the votes.
        return best if votes[best] >= max(least, (len(ballots) - ballots.count(None)) / 3) else None

    def _offsets(self, event: Sought) -> set[int] | None:
        """Those at which the log has the event. None if it has no such event anywhere near."""
        waiting, found = self._waiting[event.key], None
        first = bisect_left(waiting, (event.time - ZONE_REACH - DAY,))
        for time, _ in waiting[first : first + _MOST_TWINS]:
            gap = time - event.time
            if event.slack and not time % DAY:
                own = {offset for offset in _ZONES if 0 <= offset - gap < DAY} or None
            elif abs(gap) <= ZONE_REACH + CLOCK_SLACK:
                nearest = round(gap / _QUARTER_HOUR) * _QUARTER_HOUR
                own = {nearest} if abs(gap - nearest) <= CLOCK_SLACK * event.slack else set()
            else:
                own = None
            found = found if own is None else own | (found or set())
        return found

    def _find(self, event: Sought, offset: int) -> int | None:
        waiting, time = self._waiting.get(event.key, []), event.time + offset
        spans = [(time, time)]
        if event.slack:
            spans = [(time - time % DAY,) * 2, (time - CLOCK_SLACK, time + CLOCK_SLACK)]
        for earliest, latest in spans:
            found = bisect_left(waiting, (earliest,))
            if found < len(waiting) and waiting[found][0] <= latest:
                return found
        return None


def held_at_the_end(logged: np.ndarray, stored: np.ndarray) -> int:
    """With no times to go by: the length of the longest run of first keys that ends the log."""
    for count in ((stored == logged[-1]).nonzero()[0][::-1] + 1).tolist():
        # A log that covers only the latest weeks may begin after the store does.
        length = min(count, len(logged))
        if stored[count - length] == logged[-length] and np.array_equal(
            stored[count - length : count], logged[-length:]
        ):
            return count
    return 0
