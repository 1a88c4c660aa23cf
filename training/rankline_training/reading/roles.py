"""Decide which column plays which role."""

from __future__ import annotations

import re

_NAMES = {
    "user": {"user", "userid", "customerid"},
    "item": {"item", "itemid", "stockcode", "movieid"},
    "time": {"time", "timestamp", "invoicedate"},
}


def find(names: list[str], role: str) -> str | None:
    return next((n for n in names if re.sub(r"[\W_]", "", n.lower()) in _NAMES[role]), None)
