"""How an earlier run read its log, from its record."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rankline_contract.errors import StorageError
from rankline_training.reading.formats import dumps
from rankline_training.reading.logs.remembered import LOG, NO_EARLIER_RUN, Earlier
from rankline_training.reading.logs.roles import NO_TIME_COLUMN
from rankline_training.reading.options import ROLES
from rankline_training.runs.record import RunRecord, read_record

from ..run import Run


def earlier_reading(parent: Run | None) -> Earlier:
    if parent is None:
        return NO_EARLIER_RUN
    data = cache(lambda: parent.log().data)
    reading = parent.record.data.reading or _pieced_together(parent.record)
    return Earlier(reading, lambda role: getattr(data(), f"{role}_ids"))


def _pieced_together(record: RunRecord) -> dict[str, Any]:
    """A run that recorded no options has its columns, and the reasons why it skipped rows."""
    options: dict[str, Any] = {}
    for each in reversed(list(_lineage(record))):
        columns, skipped = each.data.columns, each.data.skipped
        if each.data.warm_start and columns.items() <= dumps.ROLES.items():
            continue
        options |= {role: name for role, name in columns.items() if role in ROLES}
        if "time_of_day" in columns:
            # The two are joined only when both are inferred.
            del options["time"]
        if "time" not in columns and NO_TIME_COLUMN not in each.data.notes:
            options["time"] = "none"
        if "quantity" in columns:
            options["positive_quantity"] = True
        if "missing time" in skipped:
            options["drop_missing_times"] = True
        if "rating too low" in skipped:
            options["min_rating"] = None
        if "other event type" in skipped and "keep_events" not in options:
            options["keep_events"] = each.settings["event_types"]["names"]
    return {LOG: {"options": options, "columns": {}}}


def _lineage(record: RunRecord) -> Iterator[RunRecord]:
    """The run, then those that it continued, as far as they are still there."""
    seen = set()
    yield record
    with suppress(StorageError):
        while (warm := record.data.warm_start) and warm.run not in seen:
            seen.add(warm.run)
            yield (record := read_record(Path(warm.run)))
