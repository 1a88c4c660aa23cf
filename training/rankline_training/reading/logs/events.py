"""Read an event log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

import polars as pl

from rankline_contract.errors import DataError
from rankline_contract.recommender.history import session_user

from ..columns import dates, times, values
from ..formats import dumps
from ..formats.table import Source
from ..names import candidates
from ..options import INFERRED, Columns
from ..report import quoted
from . import filters, histories, overlap
from .log import OpenLog
from .remembered import NO_EARLIER_RUN, Earlier
from .roles import sample


@dataclass(frozen=True)
class EventTable:
    """A log in file order.

    `frame` has String `user` and `item`; Int64 `time`, in epoch seconds, if the log has times;
    String `event` with an event column; and Boolean `anonymous` with a session column. A dump also
    has Int64 `id`, which is 0 in version 1, and its `event` is null where it names no type.
    """

    frame: pl.DataFrame
    columns: dict[str, str]
    skipped: dict[str, int]
    notes: list[str]
    erased: Mapping[int, int] = field(default_factory=dict)
    """A dump's tombstones, which `frame` honours already, for the events of an earlier run."""
    is_dump: bool = False
    local: bool = False
    """The times are as a clock showed them, in a zone that is not known."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The reading options, for a run to remember."""


def read_events(
    source: Source, columns: Columns = INFERRED, earlier: Earlier = NO_EARLIER_RUN
) -> EventTable:
    """Read a log of events from a path or a DataFrame, or raise DataError with cause and fix."""
    log = OpenLog(source, columns, earlier)
    if label := log.roles.get("label"):
        name = quoted(label)
        raise DataError(
            f"{log.first.origin} holds labelled rows for a click model (column {name}), not a log "
            f"of events. Train it with --recipe dlrm. To learn from the clicks alone, give "
            f"--event-column {name} --keep-event 1; to count every row as an event, give "
            "--label-column none."
        )
    return _events(log)


def describe_events(log: OpenLog) -> dict[str, Any]:
    """How a log of events is read, as the JSON of `rankline inspect`."""
    frame = _events(log).frame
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
        kinds = frame.group_by(pl.col("event").fill_null("unknown")).len()
        kinds = kinds.sort("len", "event", descending=[True, False])
        counts["events"] = dict(kinds.head(50).iter_rows())
    return log.report.summary("events", frame.height, log.roles, counts)


def _events(log: OpenLog) -> EventTable:
    options, report = log.options, log.report
    frame = log.rows()
    if log.is_dump:
        frame = dumps.with_ids(_without_empty_roles(log, frame))
    if "history" in frame.columns:
        frame = histories.unroll(frame, log.cells, options.history_delimiter, report)
    log.require_single_values(frame)
    frame = _identified(log, frame)
    log.require_rows(frame)
    if "event" in frame.columns:
        kinds = frame["event"]
        if not log.first.exact:
            kinds = values.codes(values.present(kinds, words=True))
        if kinds.null_count() and not log.is_dump:
            report.note(f"{kinds.null_count():,} row(s) have no event type, and got 'unknown'.")
            kinds = kinds.fill_null("unknown")
        frame = frame.with_columns(event=kinds)
    if log.given.keep_events:
        filters.require_types(frame, log.given.keep_events)
    frame = filters.by_value(frame, log.cells, options, report)
    local = False
    if "time" in frame.columns:
        frame, local = _timed(log, frame)
    erased: Mapping[int, int] = {}
    if log.is_dump:
        frame = report.drop(frame, overlap.repeated(frame), "already in another dump")
        frame = frame.drop(dumps.WRITTEN_TIME).rename({dumps.ID: "id"})
        erased, later = dumps.tombstones(log.source, report)
        frame = report.drop(frame, dumps.erased_rows(frame, later), "erased user")
    frame = filters.by_count(frame, options, report, log.earlier.ids)
    log.require_rows(frame)
    if not log.is_dump:
        _suggest_options(log, frame)
    kept = [name for name in ("user", "item", "time", "event", "anonymous", "id") if name in frame]
    return EventTable(
        frame.select(kept),
        log.roles,
        report.skipped,
        report.notes,
        erased,
        log.is_dump,
        local,
        log.reading(),
    )


def _without_empty_roles(log: OpenLog, frame: pl.DataFrame) -> pl.DataFrame:
    """A dump always has columns for types and sessions, which count only if a row has one."""
    if not log.first.exact:
        log.report.note("Another program has rewritten this dump, and may have changed its ids.")
    for role in ("event", "session"):
        given = role in log.options.named() or (role == "event" and log.options.keep_events)
        if not given and role in frame.columns and not (frame[role] != "").any():
            frame = frame.drop(role)
            del log.roles[role]
    return frame


def _identified(log: OpenLog, frame: pl.DataFrame) -> pl.DataFrame:
    for role in ("user", "session", "item"):
        if role in frame.columns and not log.first.exact:
            frame = frame.with_columns(values.ids(log.cells(frame, role)).alias(role))
    reason = "missing user"
    if "session" in frame.columns:
        if "user" not in frame.columns:
            frame = frame.with_columns(user=pl.lit(None, pl.String))
        users, prefix = frame["user"].unique(), session_user("")
        # An erasure knows a dump's session by this very name, which has a hash that no user has.
        while not log.is_dump and users.str.starts_with(prefix).any():
            prefix = "_" + prefix
        frame = frame.with_columns(
            anonymous=pl.col("user").is_null(),
            user=pl.coalesce("user", pl.lit(prefix) + pl.col("session")),
        )
        reason = "missing user and session"
    frame = log.report.drop(frame, frame["user"].is_null(), reason)
    return log.report.drop(frame, frame["item"].is_null(), "missing item")


def _timed(log: OpenLog, frame: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """With times in epoch seconds and no strays, and whether they are local."""
    exact = dates.plain_seconds(frame["time"]) if log.first.exact else None
    if exact is not None and not exact.null_count():
        return _without_strays(log, frame, times.without_strays(exact)), False
    written = times.written(frame["time"], frame.get_column("time_of_day", default=None))
    frame = frame.with_columns(time=written)
    if log.options.drop_missing_times:
        frame = log.report.drop(frame, written.is_null(), "missing time")
    log.require_rows(frame)
    cells = log.cells(frame, "time")
    cells.refuse(
        cells.values.is_null(),
        "but every event needs a time. Give --drop-missing-times to leave such rows out, or "
        "--time-column none to use the order of the rows.",
    )
    seconds, local = log.seconds(cells)
    return _without_strays(log, frame, seconds), local


def _without_strays(log: OpenLog, frame: pl.DataFrame, seconds: pl.Series) -> pl.DataFrame:
    stray = seconds.is_null()
    if stray.any():
        log.report.note(f"{log.cells(frame, 'time').place(stray)} holds the first stray date.")
    return log.report.drop(frame.with_columns(time=seconds), stray, "stray date")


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
        and frame["user"].is_unique().all()
    ):
        note("No user has two events. Check --user-column, or give --history-column for lists.")
