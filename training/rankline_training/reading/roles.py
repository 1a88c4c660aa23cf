"""Decide which column plays which role."""

from __future__ import annotations

import re
from dataclasses import dataclass

_NAMES = {
    "user": {"user", "userid", "customerid"},
    "item": {"item", "itemid", "stockcode", "movieid"},
    "time": {"time", "timestamp", "invoicedate"},
}


@dataclass(frozen=True)
class Columns:
    user: str | None = None
    item: str | None = None
    time: str | None = None
    label: str | None = None
    event: str | None = None
    session: str | None = None
    time_format: str | None = None


def find(names: list[str], role: str) -> str | None:
    return next((n for n in names if re.sub(r"[\W_]", "", n.lower()) in _NAMES[role]), None)
