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
class IssuedId:
    id: str
    sent: bool = False


class IdSource:
    """The ids of one `Event` object, which a call may list several times."""

    def __init__(self) -> None:
        self._stem = secrets.token_hex(16)
        self._made: dict[int, IssuedId] = {}

    def nth(self, copy: int) -> IssuedId:
        return self._made.setdefault(copy, IssuedId(f"{self._stem}-{copy}"))


class InDoubt:
    """The events of calls that failed, which the gateway may or may not have stored.

    A retry often builds its events anew, so an equal event takes over the id of one in doubt.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_age: OrderedDict[IssuedId, tuple[Hashable, float]] = OrderedDict()
        self._by_content: dict[Hashable, OrderedDict[IssuedId, None]] = {}

    @contextmanager
    def sending(self, events: Sequence[tuple[IdSource, Hashable]]) -> Iterator[list[str]]:
        """Yield an id for each event, which is given as its source of ids and its content."""
        copies: Counter[IdSource] = Counter()
        batch = []
        with self._lock:
            self._expire()
            for source, content in events:
                batch.append((source.nth(copies[source]), content))
                copies[source] += 1
                self._forget(batch[-1][0])
            for issued, content in batch:
                if not issued.sent and content in self._by_content:
                    earlier = next(iter(self._by_content[content]))
                    self._forget(earlier)
                    # If the earlier object comes again too, there were two events, with two ids.
                    issued.id, earlier.id = earlier.id, issued.id
                issued.sent = True
            ids = [issued.id for issued, _ in batch]
        try:
            yield ids
        except BaseException:
            # A caller's own time limit arrives as a cancellation.
            with self._lock:
                for issued, content in batch:
                    self._forget(issued)
                    self._by_age[issued] = content, time.monotonic()
                    self._by_content.setdefault(content, OrderedDict())[issued] = None
            raise

    def _forget(self, issued: IssuedId) -> None:
        if issued in self._by_age:
            content, _ = self._by_age.pop(issued)
            del self._by_content[content][issued]
            if not self._by_content[content]:
                del self._by_content[content]

    def _expire(self) -> None:
        earliest = time.monotonic() - RETRY_SECONDS
        while self._by_age:
            issued, (_, failed) = next(iter(self._by_age.items()))
            if failed > earliest and len(self._by_age) <= _MOST_REMEMBERED:
                return
            self._forget(issued)


# One for the process, since a retry may open a new client too.
IN_DOUBT = InDoubt()
