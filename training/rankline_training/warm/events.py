"""Adds new events to an earlier run's, so that each counts once and erased users stay out."""

from __future__ import annotations

import numpy as np
import polars as pl

from rankline_contract.errors import DataError
from rankline_contract.history import Erased
from rankline_contract.mapping import CLOCK_SLACK, DAY, held_at_the_end, held_by_time

from ..reading import EventTable
from ..reading.dumps import erased_rows
from ..run_log import RunLog

_ROW = "row"


def joined(earlier: RunLog, given: EventTable, erased: Erased) -> tuple[pl.DataFrame, int]:
    """The whole log with a column `fresh`, and how many of the given events it had already."""
    old = _without_erased(_as_frame(earlier), erased)
    new = _shaped_like(old, _without_erased(given.frame, erased), earlier, given.is_dump)
    count = new.height
    if "time" in old:
        old, new = _apart_by_time(old, new, given.is_dump)
    else:
        new = _apart_by_order(old, new)
    return pl.concat((old, new)), count - int(new["fresh"].sum())


def _without_erased(frame: pl.DataFrame, erased: Erased) -> pl.DataFrame:
    return frame.filter(~erased_rows(frame, erased).fill_null(False))


def _as_frame(log: RunLog) -> pl.DataFrame:
    data = log.data
    columns = {
        "user": pl.Series(data.user_ids, dtype=pl.String).gather(data.users),
        "item": pl.Series(data.item_ids, dtype=pl.String).gather(data.items),
        "anonymous": data.anonymous[data.users],
        "fresh": np.arange(len(data.items)) >= log.learned_ends[data.users],
    }
    if data.times is not None:
        columns["time"] = data.times
    if data.event_types is not None and data.types is not None:
        columns["event"] = pl.Series(data.event_types.names).gather(data.types)
    frame = pl.DataFrame(columns)
    # Without times, the order of the rows is what tells which events are recent.
    return frame[data.clock.argsort(kind="stable")] if data.times is None else frame


def _shaped_like(old: pl.DataFrame, new: pl.DataFrame, log: RunLog, is_dump: bool) -> pl.DataFrame:
    if "time" in old and "time" not in new:
        raise DataError(
            "The earlier run's events have times, and the new ones have none. Name them with "
            "--time-column, or train without --warm-start."
        )
    if "time" in new and "time" not in old:
        new = new.sort("time", maintain_order=True)
    if (types := log.data.event_types) is not None and "event" not in new:
        if not is_dump:
            raise DataError(
                f"The earlier run's events have types ({', '.join(types.names)}), and the new ones "
                "have none. Name them with --event-column."
            )
        new = new.with_columns(event=pl.lit(types.names[0]))
    if types is None and "event" in new and not is_dump:
        raise DataError(
            "The new events have types, and the earlier run's have none. Leave out "
            "--event-column, or train without --warm-start."
        )
    if "anonymous" not in new:
        new = new.with_columns(anonymous=False)
    return new.with_columns(fresh=True).select(old.columns)


def _apart_by_time(
    old: pl.DataFrame, new: pl.DataFrame, is_dump: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Both frames, with no event in the two of them."""
    what = ["item", "event"] if "event" in old else ["item"]
    old, new = old.with_row_index(_ROW), new.with_row_index(_ROW)
    recent = old.filter(pl.col("time") >= (new.select(pl.min("time")).item() or 0) - DAY)
    unpaired_old, new = _unpaired(recent, new, ["user", *what, "time"])

    # Another clock may have stamped the same event, but only one that the earlier log reaches.
    newest = old.select(pl.max("time")).item() or 0
    reach = (DAY - 1 if newest % DAY == 0 else CLOCK_SLACK) if is_dump else 0
    early = pl.col("time") <= newest + reach
    # Sessions are named alike only in dumps, which share one clock.
    of_users = unpaired_old.filter(~pl.col("anonymous")) if is_dump else unpaired_old
    new = _less(new, _held_nearly(of_users, new.filter(early), what))
    if is_dump:
        # A session's events come back under its user after a login, or under the hash of its id.
        sessions, keys = unpaired_old.filter("anonymous"), [*what, "time"]
        renamed = new.filter(early)
        old = _less(old, _paired(sessions, renamed, keys))
        learned = _paired(renamed, sessions.filter(~pl.col("fresh")), keys)
        new = new.with_columns(fresh=~pl.col(_ROW).is_in(learned.implode()))
    return old.drop(_ROW), new.drop(_ROW)


def _unpaired(
    left: pl.DataFrame, right: pl.DataFrame, keys: list[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Equal rows pair off one to one, so that a second copy on one side remains."""
    left, right = _with_copy(left, keys), _with_copy(right, keys)

    def rest(side: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
        return side.join(other, [*keys, "copy"], "anti", maintain_order="left").drop("copy")

    return rest(left, right), rest(right, left)


def _with_copy(frame: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Numbers equal rows. A window is slow, so only those that may have a twin go through one."""
    twins = frame.select(pl.struct(keys).hash().is_duplicated()).to_series().to_numpy()
    copy = np.zeros(frame.height, np.int64)
    copy[twins] = frame.filter(twins).select(pl.int_range(pl.len()).over(keys)).to_series()
    return frame.with_columns(copy=copy)


def _paired(left: pl.DataFrame, right: pl.DataFrame, keys: list[str]) -> pl.Series:
    """The rows of `left` that pair off with one of `right`."""
    return _less(left, _unpaired(left, right, keys)[0][_ROW])[_ROW]


def _less(frame: pl.DataFrame, rows: pl.Series) -> pl.DataFrame:
    return frame.filter(~pl.col(_ROW).is_in(rows.implode()))


def _held_nearly(old: pl.DataFrame, new: pl.DataFrame, what: list[str]) -> pl.Series:
    """The rows of `new` that the gateway, too, would take for events of `old`."""
    keys = ["user", *what]
    logged = old.join(new, keys, "semi").sort("time").group_by(keys).agg(logged="time")
    pairs = new.sort("time", _ROW).group_by(keys).agg("time", _ROW).join(logged, keys)
    held = []
    for times, rows, logged_times in pairs.select("time", _ROW, "logged").iter_rows():
        events = [(0, time, True) for time in times]
        held += [rows[place] for place in held_by_time({0: logged_times}, events)]
    return pl.Series(held, dtype=new[_ROW].dtype)


def _apart_by_order(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """`new`, less each user's first events where the earlier log ends with them."""
    key = pl.struct(["item", "event"] if "event" in old else ["item"]).hash()
    new = new.with_row_index(_ROW)
    logged = old.join(new, "user", "semi", maintain_order="left").group_by("user").agg(logged=key)
    pairs = new.group_by("user").agg(_ROW, given=key).join(logged, "user")
    held, stale, from_the_start, total = [], [], 0, 0
    for rows, given, known in pairs.select(_ROW, "given", "logged").iter_rows():
        # A short history may recur later in the file, which would pass for its place there.
        if given[: len(known)] == known:
            held += rows[: len(known)]
        else:
            held += rows[: held_at_the_end(np.array(known, np.uint64), np.array(given, np.uint64))]
        shared, total = min(len(given), len(known)), total + len(given)
        if given[:shared] == known[:shared]:
            stale += rows[:shared]
            from_the_start += len(given) if shared > 1 else 0
    # One user may repeat how their history began. If most do, this is an older copy of the log.
    if from_the_start > total / 2:
        held += stale
    return _less(new, pl.Series(held, dtype=new[_ROW].dtype)).drop(_ROW)
