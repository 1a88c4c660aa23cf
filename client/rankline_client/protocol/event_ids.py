"""Gives each event an id that a caller's retry repeats, and that an equal event does not."""

from __future__ import annotations

import secrets
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

RETRY_SECONDS = 600
_MOST_REMEMBERED = 100_000


@dataclass(eq=False)
class Ticket:
    id: str
    sent: bool = False


class Tickets:
    """Those of one `Event` object, which a call may list several times."""

    def __init__(self) -> None:
        self._stem = secrets.token_hex(16)
        self._made: dict[int, Ticket] = {}

    def nth(self, copy: int) -> Ticket:
        return self._made.setdefault(copy, Ticket(f"{self._stem}-{copy}"))


class InDoubt:
    """The events of calls that failed, which the gateway may or may not have stored.

    A retry often builds its events anew, so an equal event takes over the id of one in doubt.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_age: OrderedDict[Ticket, tuple[Hashable, float]] = OrderedDict()
        self._by_content: dict[Hashable, OrderedDict[Ticket, None]] = {}

    @contextmanager
    def sending(self, events: Sequence[tuple[Tickets, Hashable]]) -> Iterator[list[str]]:
        """Yield an id for each event, which is given as its tickets and its content."""
        copies: Counter[Tickets] = Counter()
        tickets = []
        with self._lock:
            self._expire()
            for own, content in events:
                tickets.append((own.nth(copies[own]), content))
                copies[own] += 1
                self._forget(tickets[-1][0])
            for ticket, content in tickets:
                if not ticket.sent and content in self._by_content:
                    earlier = next(iter(self._by_content[content]))
                    self._forget(earlier)
                    # If the earlier object comes again too, there were two events, with two ids.
                    ticket.id, earlier.id = earlier.id, ticket.id
                ticket.sent = True
            ids = [ticket.id for ticket, _ in tickets]
        try:
            yield ids
        except BaseException:
            # A caller's own time limit arrives as a cancellation.
            with self._lock:
                for ticket, content in tickets:
                    self._forget(ticket)
                    self._by_age[ticket] = content, time.monotonic()
                    self._by_content.setdefault(content, OrderedDict())[ticket] = None
            raise

    def _forget(self, ticket: Ticket) -> None:
        if ticket in self._by_age:
            content, _ = self._by_age.pop(ticket)
            del self._by_content[content][ticket]
            if not self._by_content[content]:
                del self._by_content[content]

    def _expire(self) -> None:
        earliest = time.monotonic() - RETRY_SECONDS
        while self._by_age:
            ticket, (_, failed) = next(iter(self._by_age.items()))
            if failed > earliest and len(self._by_age) <= _MOST_REMEMBERED:
                return
            self._forget(ticket)


# One for the process, since a retry may open a new client too.
IN_DOUBT = InDoubt()
