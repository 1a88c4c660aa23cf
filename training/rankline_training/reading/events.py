"""Read an event log."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import polars as pl

from rankline_contract.errors import DataError

from .options import Columns
from .roles import find
from .table import Source, load


@dataclass(frozen=True)
class EventTable:
    frame: pl.DataFrame
    columns: dict[str, str]
    skipped: dict[str, int]
    notes: list[str]


def read_events(source: Source, columns: Columns = Columns()) -> EventTable:
    raw = load(source)
    roles = {}
    for role in ("user", "item", "time"):
        if name := getattr(columns, role) or find(raw.columns, role):
            roles[role] = name
        elif role != "time":
            raise DataError(f"No {role} column among {raw.columns}. Use --{role}-column.")
    frame = raw.select(pl.col(name).cast(pl.String).alias(role) for role, name in roles.items())
    if "time" in roles:
        time = frame["time"].cast(pl.Int64, strict=False)
        if time.null_count() == len(time):
            time = frame["time"].str.to_datetime().dt.epoch("s")
        frame = frame.with_columns(time)
    kept = frame.drop_nulls()
    lost = frame.height - kept.height
    return EventTable(kept, roles, {"missing value": lost} if lost else {}, [])


def describe(source: Source, columns: Columns = Columns()) -> dict[str, Any]:
    log = read_events(source, columns)
    frame = log.frame
    span = [
        datetime.fromtimestamp(frame["time"].sort()[end], timezone.utc).isoformat()
        if "time" in frame
        else None
        for end in (0, -1)
    ]
    return {
        "kind": "events",
        "rows": frame.height,
        "skipped": log.skipped,
        "columns": log.columns,
        "users": frame["user"].n_unique(),
        "items": frame["item"].n_unique(),
        "first_time": span[0],
        "last_time": span[1],
        "notes": log.notes,
    }


def read_user_ids(source: Source, id_column: str | None) -> list[str]:
    raw = load(source)
    name = id_column if id_column in raw.columns else find(raw.columns, "user")
    if name is None:
        raise DataError(f"No user column among {raw.columns}.")
    return raw[name].cast(pl.String).drop_nulls().unique(maintain_order=True).to_list()
