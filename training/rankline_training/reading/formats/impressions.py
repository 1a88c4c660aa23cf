"""The file that `rankline impressions dump` writes: a labelled row for each item that was shown.

Its columns are LEADING, a label for each type of event, POSITION, and then features.
"""

from __future__ import annotations

import polars as pl

from rankline_releases.erasure.tables import IMPRESSION_COLUMNS as LEADING

POSITION = "position"
ROLES = {"user": "user_id", "item": "item_id", "time": "time"}
BOOKKEEPING = tuple(name for name in LEADING if name not in ROLES.values())


def outcomes_in(names: list[str]) -> list[str]:
    """Its labels, and none for any other file."""
    if tuple(names[: len(LEADING)]) != LEADING or POSITION not in names:
        return []
    return names[len(LEADING) : names.index(POSITION)]


def as_logged(frame: pl.DataFrame) -> pl.DataFrame:
    """Without the apostrophe that keeps a spreadsheet from running a text in CSV."""
    return frame.with_columns(pl.col(pl.String).str.replace(r"^'(\s*[=+\-@]|[\t\r])", "$1"))
