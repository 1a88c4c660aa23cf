"""Turns a validated request into a query on one release."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankline_contract.base.times import iso_seconds
from rankline_contract.catalogue.conditions import parse_filter
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.history import ERASED_FILE, NO_HISTORY, History, read_erased
from rankline_contract.recommender.mapping import (
    StoredEvent,
    add_stored,
    map_history,
    stored_dislikes,
)
from rankline_contract.recommender.query import Query
from rankline_releases.files.watching import Watch

from ..http.schemas import Context, ListRequest, RankRequest, Rules, SimilarRequest, Who, seconds
from ..store.changes import Changes


class QueryMaker:
    def __init__(self, release: Release, changes: Changes | None = None) -> None:
        """Without a gateway's `changes`, it goes by what the repository records."""
        self.snapshot = release.open_snapshot()
        self._offer = release.follow_offer(changes is not None and changes.has_store)
        self._changes, self._repository = changes, release.repository
        self._erased_file = Watch()
        self._erased = self._read_erased() if changes is None else changes.erased
        self._catalogue = release.pipeline.catalogue
        self._event_types = release.pipeline.settings.event_types
        self._exported = iso_seconds(release.manifest.created)

    def refresh(self) -> None:
        """Call it before each request. The other methods change nothing, and suit any thread."""
        self._offer.refresh()
        if self._changes is None and self._erased_file.changed():
            self._erased = self._read_erased()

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

    def for_similar(self, request: SimilarRequest, stored: Sequence[StoredEvent] = ()) -> Query:
        history = self._with_dislikes(NO_HISTORY, self._logged(request), stored)
        return self._ruled(Query(history, request.k), request)

    @property
    def _posted_types(self) -> frozenset[str]:
        return frozenset() if self._changes is None else self._changes.posted_types

    def _read_erased(self) -> dict[int, int]:
        self._erased_file.add([self._repository / ERASED_FILE])
        return read_erased(self._repository)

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
        past = self._logged(request)
        if request.history is not None:
            history = self._mapped(request.history)
            history.user_attributes = past.user_attributes
            return self._with_dislikes(history, past, stored)
        if not stored:
            return past
        known = self._catalogue, self._event_types
        return add_stored(*known, past, stored, self._exported, self._posted_types)

    def _logged(self, request: Who | Context) -> History:
        if request.user_id is None:
            return NO_HISTORY
        return self.snapshot.find(str(request.user_id), self._erased)

    def _with_dislikes(
        self, history: History, past: History, stored: Sequence[StoredEvent]
    ) -> History:
        """They hold for a user whatever history the request brings."""
        if not stored and not len(past.disliked):
            return history
        disliked = history.disliked, past.disliked, stored_dislikes(self._catalogue, stored)
        return replace(history, disliked=np.concatenate(disliked))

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
            [event.get("type") for event in events],
            self._posted_types,
        )
