"""Reads the times in requests and in the impression log."""

from __future__ import annotations

import re
from datetime import datetime, timezone

from pydantic import TypeAdapter, ValidationError

from rankline_contract.errors import RequestError
from rankline_contract.recommender.query import check_time

_read_datetime = TypeAdapter(datetime).validator.validate_python
_EPOCH, _NAIVE_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc), datetime(1970, 1, 1)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def seconds(time: float | str | None) -> int | None:
    if not isinstance(time, str):
        return None if time is None else check_time(time)
    try:
        moment = _read_datetime(time if _ISO_DATE.match(time) else "")
    except ValidationError:
        raise RequestError(
            f"{time[:40]!r} is not a time. Use epoch seconds as a number, or ISO 8601 such as "
            "2011-12-09T12:50:00Z."
        ) from None
    return check_time((moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)).total_seconds())
