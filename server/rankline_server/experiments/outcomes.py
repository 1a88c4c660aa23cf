"""Joins the lists that were shown to the events that followed, item by item."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rankline_contract.clicks.second_stage import HISTORY_FEATURES
from rankline_contract.errors import StorageError
from rankline_contract.recommender.event_types import is_negative, usual_targets
from rankline_contract.recommender.history import (
    Snapshot,
    digest_of,
    pseudonym,
    read_erased,
    session_digest,
    user_digest,
)
from rankline_releases.erasure.repository import snapshot_files

from ..store.scanning import Scan
from .report.reading import Echo, Impression, LogFiles
from .report.report import echo_of
from .report.tally import Question

UNTYPED_LABEL, VALUE_LABEL = "click", "value"


class Shown(NamedTuple):
    """One item of one list."""

    list: Impression
    user_id: str | None
    item_id: str
    position: int
    labels: dict[str, float]
    history: dict[str, Any]
    attributes: dict[str, Any]


class Outcomes:
    """An event counts for the item of the list whose request_id it echoes."""

    def __init__(
        self, repository: Path, logs: LogFiles, scan: Scan | None, question: Question
    ) -> None:
        self._logs, self._question = logs, question
        self._echoes: dict[str, dict[Echo | str, Echo]] = {}
        self._ids = _logged_users(repository)
        self._add(logs.echoes())
        for page in scan.pages(None) if scan else ():
            self._ids |= {user_digest(id_): id_ for id_ in {e.user_id for e in page} if id_}
            self._add(echo_of(event) for event in page if event.request_id)
        self._erased = scan.erased if scan else read_erased(repository)
        echoes = [echo for own in self._echoes.values() for echo in own.values()]
        self._valued = usual_targets({_label(echo) for echo in echoes if echo.value is not None})
        self.counts: Counter[str] = Counter()
        """Of the rows that have each label, once they have been read."""

    def labels(self) -> list[str]:
        """The commonest sign of interest comes first."""
        names = sorted(
            self.counts, key=lambda n: (n == VALUE_LABEL, is_negative(n), -self.counts[n], n)
        )
        return names or [UNTYPED_LABEL]

    def rows(self) -> Iterator[Shown]:
        for shown in filter(self._is_wanted, self._logs.lists()):
            labels, record = self._labels_by_item(shown), shown.record
            user = None if shown.user is None else digest_of(shown.user)
            # Were only the users with events named, having a name would give the label away.
            user_id = None if user is None else self._ids.get(user) or pseudonym(user)
            history, attributes = (iter(record.get(key, ())) for key in ("history", "attributes"))
            for position, item in enumerate(shown.items or (), record.get("offset", 0) + 1):
                self.counts.update((own := labels.get(item, {})).keys())
                past = dict(zip(HISTORY_FEATURES, next(history, ()), strict=False))
                yield Shown(shown, user_id, item, position, own, past, next(attributes, {}))

    def _add(self, echoes: Iterable[Echo]) -> None:
        """Both the store and the log may have an event."""
        for echo in echoes:
            self._echoes.setdefault(echo.request_id, {})[echo.event_id or echo] = echo

    def _is_wanted(self, shown: Impression) -> bool:
        question, until = self._question, -math.inf
        if shown.user:
            until = self._erased.get(digest_of(shown.user), until)
        elif shown.session:
            until = self._erased.get(session_digest(shown.session), until)
        return (
            until < shown.time
            and question.since <= shown.time < question.until
            and shown.route in (question.routes or [shown.route])
            and shown.placement in (question.placements or [shown.placement])
        )

    def _labels_by_item(self, shown: Impression) -> dict[str, dict[str, float]]:
        found: dict[str, dict[str, float]] = {}
        for echo in self._echoes.get(shown.request_id, {}).values():
            if echo.item_id is not None and echo.time <= shown.time + self._question.window:
                labels = found.setdefault(echo.item_id, {})
                labels[_label(echo)] = 1
                if echo.value is not None and _label(echo) in self._valued:
                    labels[VALUE_LABEL] = labels.get(VALUE_LABEL, 0) + echo.value
        return found


def _label(echo: Echo) -> str:
    return f"event.{echo.type}" if echo.type == VALUE_LABEL else echo.type or UNTYPED_LABEL


def _logged_users(repository: Path) -> dict[int, str]:
    """The impression log has only their digests."""
    for path in sorted(snapshot_files(repository), key=lambda path: -path.stat().st_mtime):
        with suppress(StorageError):
            return {user_digest(id_): id_ for id_ in Snapshot.open(path).user_ids()}
    return {}
