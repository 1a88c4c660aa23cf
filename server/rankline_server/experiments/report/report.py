"""Gathers what a report needs from the repository, the store and the logs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rankline_contract.base.times import CLOCK_SKEW_SECONDS
from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import read_live
from rankline_contract.manifest.release import CLICK, Manifest
from rankline_contract.recommender.history import digest_hash, read_erased
from rankline_server.store import NO_STORE, open_scan
from rankline_server.store.base import NewEvent

from .reading import Echo, LogFiles
from .summary import summarise
from .tally import ConversionTally, Question


def compare(
    repository: Path, logs: Iterable[Path], store: str | None, question: Question
) -> dict[str, Any]:
    if (live := read_live(repository)) is None:
        raise StorageError(f"{repository} has no live release. Give --repository as for `serve`.")
    manifest = Manifest.read(repository / live.entry_model / str(live.number))
    types = None if manifest.kind == CLICK else manifest.settings.event_types
    files, tally = (
        LogFiles(logs),
        ConversionTally(question, None if types is None else types.names[0]),
    )
    tally.add_events(files.echoes())
    if manifest.kind == CLICK or store == NO_STORE:
        erased = read_erased(repository)
    else:
        scan = open_scan(store, repository)
        # The store has years of events. Each was received after its list, whatever its own time.
        start = (max(question.since, files.first_time) - CLOCK_SKEW_SECONDS) * 1e6
        for page in scan.pages(None):
            recent = (event for event in page if event.received >= start)
            tally.add_events(echo_of(event) for event in recent if event.request_id)
        erased = scan.erased
    tally.add_lists(files.lists(), erased)
    return summarise(tally) | {"lines_skipped": files.skipped}


def echo_of(event: NewEvent) -> Echo:
    identity = None if event.value is None else digest_hash(event.id)
    return Echo(str(event.request_id), event.time, event.item_id, event.type, event.value, identity)
