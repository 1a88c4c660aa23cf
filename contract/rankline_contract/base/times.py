"""ISO 8601 times. What `datetime.fromisoformat` accepts depends on the version of Python."""

from __future__ import annotations

import re
from datetime import date

# A client's clock may run this far ahead, so a tombstone reaches as far past its erasure.
CLOCK_SKEW_SECONDS = 300

# It means the same to `re.fullmatch` and to Polars. Eight digits alone are a number, not a date.
ISO_TIME = (
    r"^(?:(?P<date>[0-9]{4}-[0-9]{2}-[0-9]{2})$|(?P<day>[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt _]|[0-9]{8}T)"
    r"(?P<hour>[01][0-9]|2[0-4])"
    r"(?::?(?P<minute>[0-5][0-9])(?::?(?P<second>[0-5][0-9]|60)(?:[.,](?P<fraction>[0-9]+))?)?)?"
    r"(?:(?P<utc>[Zz])|(?P<sign>[-+])(?P<hours>[01][0-9]|2[0-3])(?::?(?P<minutes>[0-5][0-9]))?)?$)"
)

_matching = re.compile(ISO_TIME).fullmatch
_EPOCH = date(1970, 1, 1).toordinal()


def iso_seconds(text: str) -> float:
    """Epoch seconds, to the microsecond, in UTC unless `text` has an offset. Raises ValueError."""
    if not (found := _matching(text)):
        raise ValueError(f"{text[:40]!r} is not an ISO 8601 time")
    alone, day, hour, minute, second, fraction, _, sign, hours, minutes = found.groups("0")
    clock = 60 * int(hour) + int(minute)
    if clock > 24 * 60:
        raise ValueError(f"{text[:40]!r} is past the end of its day")
    if sign != "0":
        clock -= int(sign + hours) * 60 + int(sign + minutes)
    digits = (day if alone == "0" else alone).replace("-", "")
    days = date(int(digits[:4]), int(digits[4:6]), int(digits[6:8])).toordinal() - _EPOCH
    return days * 86_400 + clock * 60 + int(second) + float("." + fraction[:6])
