"""Reads the files that a recommender trains on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from rankline_contract.recommender.event_types import UNTYPED
from rankline_contract.recommender.history import LOCAL, LOGGED, POSTED
from rankline_training.fit.progress import Progress
from rankline_training.reading import AttributeTable, EventTable, Source, read_events
from rankline_training.reading.keyed import KeyedFile
from rankline_training.reading.logs.remembered import Earlier
from rankline_training.reading.report import ReadReport, skipped_notes
from rankline_training.runs.life_cycle import TrainingJob
from rankline_training.runs.record import DataFacts

from .dataset import Dataset
from .event_types import describe_types


def events_of(log: EventTable) -> pl.DataFrame:
    """Its frame, with an `id` and an `origin` for each event, and no missing type."""
    origin = POSTED if log.is_dump else LOCAL if log.local else LOGGED
    frame = log.coded.with_columns(origin=pl.lit(origin, pl.UInt8))
    if "event" in frame:
        frame = frame.with_columns(pl.col("event").fill_null(UNTYPED))
    return frame if "id" in frame else frame.with_columns(id=pl.lit(0, pl.Int64))


@dataclass(frozen=True)
class Inputs:
    log: EventTable
    items: AttributeTable | None
    users: AttributeTable | None
    progress: Progress

    @classmethod
    def read(cls, job: TrainingJob, earlier: Earlier) -> Inputs:
        def opened(source: Source | None, role: str, name: str | None) -> KeyedFile | None:
            if source is None:
                return None
            report = ReadReport(bad_share=job.columns.bad_share)
            return KeyedFile(source, role, name, earlier.encoding(job.columns), report)

        items = opened(job.items, "item", job.columns.item)
        log = read_events(job.source, job.columns, earlier, items.ids_for if items else None)
        files = items, opened(job.users, "user", log.columns.get("user"))
        item_table, user_table = (log.attributes(file) if file else None for file in files)
        return cls(log, item_table, user_table, job.progress)

    def describe(self, data: Dataset, start: int | None, lead: str = "Read") -> DataFacts:
        """Say what the files came to, and return what a run records of it."""
        log, progress = self.log, self.progress
        counts: dict[str, Any] = {
            "events": len(data.items),
            "users": len(data.user_ids),
            "items": len(data.item_ids),
        }
        progress.say(f"{lead} " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))
        if data.event_types is not None:
            progress.say(describe_types(data.event_types))
        notes = [f"The log is known as an export of {log.export}."] if log.export else []
        notes += skipped_notes(log.skipped)
        tables = [table for table in (log, self.items, self.users) if table]
        notes += [note for table in tables for note in table.notes]
        faults = [fault for table in tables for fault in table.bad_rows]
        for note in (*notes, *(f"Bad row: {fault}" for fault in faults)):
            progress.say(note)
        newest = None if data.times is None else int(data.times.max())
        return DataFacts(
            **counts,
            newest=newest,
            start=start,
            resume_at=log.resume_at,
            columns=log.columns,
            reading=log.reading,
            skipped=log.skipped,
            notes=notes,
        )
