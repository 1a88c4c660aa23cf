"""Read an event log."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any

import polars as pl

from rankline_contract.errors import DataError

from ..attributes import AttributeTable, attributes_of
from ..columns import dates, times, values
from ..columns.coded import Distinct
from ..formats import dumps
from ..formats.locations import is_database
from ..formats.table import Source
from ..keyed import KeyedFile
from ..names import candidates
from ..options import INFERRED, Columns
from ..report import quoted
from ..strays import strays
from . import filters, overlap
from .chunks import Chunks
from .histories import Unrolling
from .identities import Identities
from .item_column import ItemIds
from .log import OpenLog
from .remembered import NO_EARLIER_RUN, Earlier
from .roles import sample


@dataclass(frozen=True)
class EventTable:
    """A log in file order.

    `coded` has Categorical `user` and `item`; Int64 `time`, in epoch seconds, if the log has times;
    Categorical `event` with an event column; and Boolean `anonymous` with a session column. A dump
    also has Int64 `id`, which is 0 in version 1, and its `event` is null where it names no type.
    """

    coded: pl.DataFrame
    columns: dict[str, str]
    skipped: dict[str, int]
    notes: list[str]
    erased: Mapping[int, int] = field(default_factory=dict)
    """A dump's tombstones, which the events honour already, for the events of an earlier run."""
    is_dump: bool = False
    local: bool = False
    """The times are as a clock showed them, in a zone that is not known."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The reading options, for a run to remember."""
    bad_rows: list[str] = field(default_factory=list)
    logins: pl.DataFrame | None = None
    """Each `guest` whose events were given to a `user`."""
    export: str | None = None
    resume_at: int | None = None
    """Where the dump that follows this one has to start."""

    @cached_property
    def frame(self) -> pl.DataFrame:
        """With the ids as text, which takes several times the memory."""
        return self.coded.cast({pl.Categorical: pl.String})

    def attributes(self, file: KeyedFile) -> AttributeTable:
        """An item or user file's, by the id that goes with this log."""
        logged = self.coded[file.role]
        if file.role == "user" and "anonymous" in self.coded:
            logged = logged.filter(~self.coded["anonymous"])
        known = set(logged.unique().cast(pl.String))
        table = attributes_of(file, self.columns.get(file.role), known)
        if absent := len(known.difference(table.ids)):
            table.notes.append(
                f"The {file.role} file lacks {absent:,} of the log's {len(known):,} {file.role}s."
            )
        return table


def read_events(
    source: Source,
    columns: Columns = INFERRED,
    earlier: Earlier = NO_EARLIER_RUN,
    item_ids: ItemIds | None = None,
) -> EventTable:
    """Read a log of events, or raise DataError with cause and fix."""
    log = OpenLog(source, columns, earlier, item_ids)
    if label := log.roles.get("label"):
        name = quoted(label)
        raise DataError(
            f"{log.first.origin} holds labelled rows for a click model (column {name}), not a log "
            f"of events. Train it with --recipe dlrm. To learn from the clicks alone, give "
            f"--event-column {name} --keep-event 1; to count every row as an event, give "
            "--label-column none."
        )
    return _Reading(log).events()


def describe_events(log: OpenLog, items: KeyedFile | None = None) -> dict[str, Any]:
    """How a log of events is read, as the JSON of `rankline inspect`."""
    events = _Reading(log).events()
    frame = events.coded
    if items is not None:
        table = events.attributes(items)
        titles = f"Titles come from {table.title}." if table.title else "None has a title."
        log.report.notes += [f"The item file has {len(table.ids):,} items. {titles}", *table.notes]
    counts: dict[str, Any] = {"users": frame["user"].n_unique()}
    if "anonymous" in frame.columns:
        counts["anonymous_sessions"] = frame["user"].filter(frame["anonymous"]).n_unique()
        counts["users"] -= counts["anonymous_sessions"]
    counts |= {"items": frame["item"].n_unique(), "first_time": None, "last_time": None}
    if "time" in frame.columns:
        start = datetime(1970, 1, 1, tzinfo=timezone.utc)
        span = frame.select(first_time=pl.min("time"), last_time=pl.max("time")).row(0, named=True)
        counts |= {key: (start + timedelta(seconds=at)).isoformat() for key, at in span.items()}
    if "event" in frame.columns:
        kinds = frame["event"].fill_null("unknown").value_counts().cast({"event": pl.String})
        kinds = kinds.sort("count", "event", descending=[True, False])
        counts["events"] = dict(kinds.head(50).iter_rows())
    return log.report.summary("events", frame.height, log.roles, counts)


class _Reading:
    """What a row alone decides is done chunk by chunk, so that only codes and numbers pile up."""

    def __init__(self, log: OpenLog) -> None:
        self.log, self.report, self.options = log, log.report, log.options
        self.chunks, self.unroll = Chunks(log), Unrolling(log)
        self.identities = Identities(log, self.chunks)
        self.types: set[str] = set()
        self.untyped, self.local = 0, False

    def events(self) -> EventTable:
        log, report = self.log, self.report
        self._require_an_order()
        frame = self.identities.settled(self._gathered())
        if log.given.keep_events:
            filters.require_types(self.types, log.given.keep_events)
        if "time" in frame.columns:
            if (stray := pl.Series(strays(frame["time"].to_numpy()))).any():
                report.note(f"{log.cells(frame, 'time').place(stray)} holds the first stray date.")
            frame = report.drop(frame, stray, "stray date")
        erased: Mapping[int, int] = {}
        if log.is_dump:
            frame = dumps.with_whole_ids(frame)
            frame = report.drop(frame, overlap.repeated(frame), "already in another dump")
            frame = frame.rename({dumps.ID: "id"})
            erased, later = dumps.tombstones(log.source, report)
            frame = report.drop(frame, dumps.erased_rows(frame, later), "erased user")
        kept = ("user", "item", "time", "event", "anonymous", "id")
        frame = frame.select(name for name in kept if name in frame)
        frame = filters.by_count(frame, self.options, report, log.earlier.ids)
        log.require_rows(frame)
        if not log.is_dump:
            _suggest_options(log, frame)
        return EventTable(
            frame,
            log.roles,
            report.skipped,
            report.notes,
            erased,
            log.is_dump,
            self.local,
            log.reading(),
            report.bad_rows,
            self.identities.logins,
            report.export,
            dumps.resume_at(log.source) if log.is_dump else None,
        )

    def _require_an_order(self) -> None:
        query = (self.options.query or "").lower()
        if "time" in self.log.roles or "history" in self.log.roles or self.options.time:
            return
        if (
            "join" in query.split() or is_database(self.log.source)
        ) and "order" not in query.split():
            raise DataError(
                f"{self.log.first.origin} has no time column, and its rows come in no set order. "
                "Select the time, add ORDER BY to --query, or give --time-column none."
            )

    def _gathered(self) -> pl.DataFrame:
        frames = []
        for chunk in self.chunks:
            frames.append(self._coded(chunk))
            # Dates that could be in either order wait as text, for later ones to settle that.
            with suppress(dates.UnclearOrder):
                frames[-1] = self._timed(frames[-1])
        frame = pl.concat(map(self._timed, frames))
        self.report.require_few_bad_rows()
        if self.untyped:
            self.report.note(f"{self.untyped:,} row(s) have no event type, and got 'unknown'.")
        return self._without_empty_roles(frame) if self.log.is_dump else frame

    def _coded(self, frame: pl.DataFrame) -> pl.DataFrame:
        log, report = self.log, self.report
        frame = log.require_single_values(self.unroll(self.identities.noted(frame)))
        frame = self.identities.coded(frame)
        if "event" in frame.columns:
            frame = self._typed(frame)
        frame = filters.by_value(frame, log.cells, self.options, report)
        frame = frame.drop("rating", "quantity", strict=False)
        if "event" in frame.columns:
            frame = frame.cast({"event": pl.Categorical})
        if "time" not in frame.columns or log.first.exact:
            return frame
        written = times.written(frame["time"], frame.get_column("time_of_day", default=None))
        frame = frame.with_columns(time=written).drop("time_of_day", strict=False)
        if not self.options.drop_missing_times:
            log.cells(frame, "time").reject(
                written.is_null(),
                "missing time",
                "but every event needs a time. Give --drop-missing-times to leave such rows out, "
                "or --time-column none to use the order of the rows.",
            )
            return frame.filter(written.is_not_null())
        return report.drop(frame, written.is_null(), "missing time")

    def _typed(self, frame: pl.DataFrame) -> pl.DataFrame:
        log, kinds = self.log, frame["event"]
        if not log.first.exact:
            found = Distinct(kinds)
            kinds = found.rows(values.codes(values.present(found.texts, words=True)))
        if not log.is_dump:
            self.untyped += kinds.null_count()
            kinds = kinds.fill_null("unknown")
        self.types |= set(kinds.unique().drop_nulls())
        frame = frame.with_columns(event=kinds)
        if log.export and not self.options.keep_events:
            shown = kinds.is_in(list(log.export.impressions))
            frame = self.report.drop(frame, shown, "only shown in a list")
        return frame

    def _timed(self, frame: pl.DataFrame) -> pl.DataFrame:
        """With times in epoch seconds."""
        if frame.schema.get("time") != pl.String or frame.is_empty():
            return frame.cast({"time": pl.Int64}) if "time" in frame else frame
        seconds = dates.plain_seconds(frame["time"]) if self.log.first.exact else None
        if seconds is None or seconds.null_count():
            cells = self.log.cells(frame, "time")
            seconds, local, fault = self.log.seconds(cells)
            cells.reject(seconds.is_null(), "unreadable time", fault)
            self.local |= local
        return frame.with_columns(time=seconds).filter(seconds.is_not_null())

    def _without_empty_roles(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A dump always has columns for types and sessions, which count only if a row has one."""
        if not self.log.first.exact:
            self.report.note(
                "Another program has rewritten this dump, and may have changed its ids."
            )
        for role in ("event", "session"):
            given = role in self.options.named() or (role == "event" and self.options.keep_events)
            if not given and role in frame.columns and not (frame[role] != "").any():
                frame = frame.drop(role)
                del self.log.roles[role]
        return frame


def _suggest_options(log: OpenLog, frame: pl.DataFrame) -> None:
    """Point at columns that would change the result if the user named them."""
    note = log.report.note
    unused = [name for name in log.first.names if name not in log.roles.values()]
    if "event" not in log.roles:
        for name in candidates(unused, "event"):
            note(f"Every row counts alike. For event types, give --event-column {quoted(name)}.")
    for name in candidates(unused, "outcome"):
        if not log.options.label and sample(log.first, name).n_unique() == 2:
            note(f"Rows count as events whatever {quoted(name)} says. See --label-column.")
    for name in candidates(unused, "history"):
        note(f"Column {quoted(name)} was not used. If it lists items, see --history-column.")
    if "missing user" in log.report.skipped:
        for name in candidates(unused, "session"):
            note(f"To keep the rows that have no user, give --session-column {quoted(name)}.")
    if log.options.positive_quantity is None:
        for name in candidates(unused, "quantity"):
            if sample(log.first, name).str.contains("^[-\u2212(]|-$").any():
                note(f"Column {quoted(name)} has negative values. --positive-quantity drops them.")
    if (
        frame.height > 1
        and frame["user"].head(10_000).is_unique().all()
        and frame["user"].n_unique() == frame.height
    ):
        note("No user has two events. Check --user-column, or give --history-column for lists.")
