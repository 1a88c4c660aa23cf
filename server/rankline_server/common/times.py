"""Reads the times in requests and in the impression log."""

from __future__ import annotations

from rankline_contract.base.times import iso_seconds
from rankline_contract.errors import RequestError
from rankline_contract.recommender.query import check_time


def seconds(time: float | str | None) -> int | None:
    if not isinstance(time, str):
        return None if time is None else check_time(time)
    try:
        return check_time(iso_seconds(time))
    except ValueError:
        raise RequestError(
            f"{time[:40]!r} is not a time. Use epoch seconds as a number, or ISO 8601 such as "
            "2011-12-09T12:50:00Z."
        ) from None
