"""Turns a validated request into a query on one release."""

from __future__ import annotations

from typing import Any

from rankline_contract.history import NO_HISTORY, History
from rankline_contract.mapping import map_history
from rankline_contract.query import Query
from rankline_contract.release import Release

from .schemas import Context, ListRequest, RankRequest, seconds


class QueryMaker:
    def __init__(self, release: Release) -> None:
        self.snapshot = release.open_snapshot()
        self._catalogue = release.pipeline.catalogue
        self._event_types = release.pipeline.settings.event_types

    def for_list(self, request: ListRequest) -> Query:
        exclude = list(map(str, request.exclude)) if request.exclude else ()
        history, time = self._history(request), seconds(request.time)
        return Query(history, request.k, exclude, request.exclude_seen, time)

    def for_ranking(self, request: RankRequest) -> Query:
        candidates = list(map(str, request.candidates))
        return Query(self._history(request), time=seconds(request.time), candidates=candidates)

    def _history(self, request: Context) -> History:
        stored = NO_HISTORY if request.user_id is None else self.snapshot.find(str(request.user_id))
        if request.history is None:
            return stored
        history = self._mapped(request.history)
        history.user_attributes = stored.user_attributes
        return history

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
