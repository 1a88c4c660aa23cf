"""Drops the events that are older than `events.days`, so that a log of years stays bounded."""

from __future__ import annotations

import polars as pl

from rankline_contract.errors import ConfigError
from rankline_contract.recommender.matching import DAY
from rankline_training.fit.progress import Progress
from rankline_training.reading.strays import span


def retained(
    frame: pl.DataFrame, days: int | None, start: int | None, progress: Progress
) -> tuple[pl.DataFrame, int | None]:
    """The events that stay, and the time before which any were dropped, which is `start` or later.

    Age counts from the end of the log's span, so the same files give the same run on any day.
    """
    if days is not None and "time" not in frame:
        raise ConfigError("events.days needs a log with times. Name them with --time-column.")
    if days is not None and frame.height:
        times = frame["time"].to_numpy()
        if (cut := span(times)[1] - days * DAY) > times.min():
            start = cut if start is None else max(start, cut)
    if start is None:
        return frame, None
    kept = frame.filter(pl.col("time") >= start)
    if dropped := frame.height - kept.height:
        day = pl.select(pl.from_epoch(pl.lit(start)).dt.to_string("%F %R")).item()
        progress.say(f"Left out {dropped:,} events from before {day} UTC (events.days)")
    return kept, start
