"""Turns a validated request into a query on one release."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rankline_contract.history import NO_HISTORY, Erased, History, read_erased
from rankline_contract.mapping import StoredEvent, add_stored, map_history
from rankline_contract.query import Query
from rankline_contract.release import Release
from rankline_contract.rules import parse_filter

from .schemas import Context, ListRequest, RankRequest, Rules, SimilarRequest, seconds


class QueryMaker:
    def __init__(self, release: Release, erased: Erased | None = None) -> None:
        """`erased` may grow later. By default it is what the repository records."""
        self.snapshot = release.open_snapshot()
        self._erased = read_erased(release.repository) if erased is None else erased
        self._catalogue = release.pipeline.catalogue
        self._event_types = release.pipeline.settings.event_types
        self._exported = datetime.fromisoformat(release.manifest.created).timestamp()

    def for_list(self, request: ListRequest, stored: Sequence[StoredEvent] = ()) -> Query:
        history, time = self._history(request, stored), seconds(request.time)
        return self._ruled(Query(history, request.k, (), request.exclude_seen, time), request)

    def for_ranking(self, request: RankRequest, stored: Sequence[StoredEvent] = ()) -> Query:
        query = Query(
            self._history(request, stored),
            exclude_seen=request.exclude_seen,
            time=seconds(request.time),
            candidates=list(map(str, request.candidates)),
        )
        return self._ruled(query, request)

    def for_similar(self, request: SimilarRequest) -> Query:
        return self._ruled(Query(NO_HISTORY, request.k), request)

    def _ruled(self, query: Query, request: Rules) -> Query:
        if request.exclude:
            query.exclude = list(map(str, request.exclude))
        if request.filter:
            query.rules = parse_filter(request.filter)
            self._catalogue.check_rules(query.rules)
        if isinstance(request.attributes, list):
            self._catalogue.attributes.check(request.attributes)
        return query

    def _history(self, request: Context, stored: Sequence[StoredEvent]) -> History:
        past = NO_HISTORY
        if request.user_id is not None:
            past = self.snapshot.find(str(request.user_id), self._erased)
        if request.history is not None:
            history = self._mapped(request.history)
            history.user_attributes = past.user_attributes
            return history
        if not stored:
            return past
        return add_stored(self._catalogue, self._event_types, past, stored, self._exported)

    def _mapped(self, entries: list[Any]) -> History:
        kinds = set(map(type, entries))
        if dict not in kinds:
            ids = list(map(str, entries)) if int in kinds else entries
            return map_history(self._catalogue, self._event_types, ids)
        events = [entry if isinstance(entry, dict) else {"item_id": entry} for entry in entries]
        return map_history(
            self._catalogue,
            self._event_types,
            [str(event["item_id"]) for event in events],
            [seconds(event.get("time")) for event in events],
            [event.get("type") for event in events] if self._event_types else None,
        )
