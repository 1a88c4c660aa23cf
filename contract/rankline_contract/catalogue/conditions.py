"""Business rules as a caller states them: a request's filter, and a change to an item."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..base.cells import shown
from ..base.grammar import DECIMAL, EXACT_INTEGERS, TRUTHS, plain_number
from ..base.times import iso_seconds
from ..errors import RequestError

MAX_ATTRIBUTES = 64
"""In one filter or one change."""
MAX_FILTER_VALUES = 10_000
MAX_ITEM_VALUES = 256
"""In one attribute of a changed item."""
MAX_NAME_LENGTH = 256
MAX_TEXT_LENGTH = 4_096

Scalar = str | int | float | bool
Value = Scalar | list[Scalar]

_FORMS = 'a list of allowed values, {"not": [...]} or {"min": ..., "max": ...}'
_DECIMAL = re.compile(DECIMAL)


@dataclass(frozen=True)
class Values:
    """Text matches the same text. Where either side is a number, both are read as numbers."""

    texts: frozenset[str]
    numbers: frozenset[float]
    spelled: frozenset[float]
    """The numbers that `texts` spell."""
    missing: bool

    @classmethod
    def of(cls, values: Sequence[Scalar | None]) -> Values:
        forms = [(as_text(value), value) for value in values if value is not None]
        texts = frozenset(text for text, _ in forms if text is not None)
        numbers = frozenset(float(value) for text, value in forms if text is None)
        spelled = frozenset(number for number in map(as_number, texts) if not math.isnan(number))
        return cls(texts, numbers, spelled, None in values)


@dataclass(frozen=True)
class Condition:
    attribute: str
    allowed: Values | None = None
    refused: Values | None = None
    bounds: tuple[float, float] | None = None


Conditions = tuple[Condition, ...]
"""An item must meet every condition. Equal filters give equal tuples, so they can key a cache."""


@dataclass(frozen=True)
class ItemChange:
    """Attributes that are not named stay as they are, and None removes one."""

    item_id: str
    attributes: dict[str, Any] | None = None
    available: bool | None = None
    time: float = math.inf
    """In epoch microseconds. An item file that changes one of the attributes later overrides it."""
    by_visitors: bool = False
    """It only says that several visitors have come to the item."""


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_number(value: Scalar) -> float:
    """A decimal, true or false as 1 or 0, or an ISO date as epoch seconds. NaN for other text."""
    if not isinstance(value, str):
        return float(value)
    if _DECIMAL.fullmatch(value):
        number = float(value)
        return number if math.isfinite(number) else math.nan
    try:
        return iso_seconds(value)
    except ValueError:
        return TRUTHS.get(value.lower(), math.nan)


def as_text(value: Scalar) -> str | None:
    """The form in which text is compared; None for a number. A huge integer is a code."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return str(value) if isinstance(value, int) and abs(value) >= EXACT_INTEGERS else None


@lru_cache(4_096)
def as_key(value: Scalar) -> str:
    """Equal for equal values, whether they were stored as text or as numbers."""
    text = as_text(value)
    return str(plain_number(float(value))) if text is None else text


def parse_filter(raw: dict[str, Any] | None, field: str = "filter") -> Conditions | None:
    """None for a filter with no conditions. `Catalogue.check_filter` checks the names."""
    if raw is None:
        return None
    _check_names(raw, field)
    lists = (part.get("not") if isinstance(part, dict) else part for part in raw.values())
    if sum(len(part) for part in lists if isinstance(part, list)) > MAX_FILTER_VALUES:
        raise RequestError(f"A filter may list at most {MAX_FILTER_VALUES:,} values in all.")
    return tuple(_condition(name, raw[name], field) for name in sorted(raw)) or None


def check_change(change: ItemChange) -> None:
    if not isinstance(change.item_id, str) or not change.item_id:
        raise RequestError("An item's id must be text that is not empty.")
    where = f"item {shown(change.item_id)}"
    _check_unicode(change.item_id, where)
    if not isinstance(change.available, bool | None):
        raise RequestError(f"{where}: available is true or false, not {shown(change.available)}.")
    if change.attributes is None:
        return
    _check_names(change.attributes, f"{where}: attributes")
    for name, value in change.attributes.items():
        place = f"{where}: attribute {name!r}"
        values = as_list(value)
        if len(values) > MAX_ITEM_VALUES:
            raise RequestError(f"{place} may hold at most {MAX_ITEM_VALUES} values.")
        for each in values:
            _check_scalar(each, place)


def _condition(name: str, raw: Any, field: str) -> Condition:
    where = f"{field}: {name!r}"
    if isinstance(raw, list):
        return Condition(name, allowed=_values(raw, where))
    if not isinstance(raw, dict) or raw.keys() - {"not", "min", "max"}:
        raise RequestError(f"{where} takes {_FORMS}, not {shown(raw)}.")
    refused, low, high = raw.get("not"), raw.get("min"), raw.get("max")
    bounds = None
    if low is not None or high is not None:
        bounds = _bound(low, -math.inf, where), _bound(high, math.inf, where)
        if bounds[0] > bounds[1]:
            raise RequestError(f"{where} has min {shown(low)} above max {shown(high)}.")
    elif refused is None:
        raise RequestError(f"{where} states no condition. It takes {_FORMS}.")
    if refused is not None and not isinstance(refused, list):
        raise RequestError(f'{where}: "not" takes a list of values, not {shown(refused)}.')
    return Condition(name, None, None if refused is None else _values(refused, where), bounds)


def _values(raw: list[Any], where: str) -> Values:
    for value in raw:
        if value is not None:
            _check_scalar(value, where)
    return Values.of(raw)


def _bound(raw: Any, default: float, where: str) -> float:
    if raw is None:
        return default
    _check_scalar(raw, where)
    number = as_number(raw)
    if math.isnan(number):
        raise RequestError(
            f"{where}: min and max take a number or a date such as 2024-01-31, not {shown(raw)}."
        )
    return number


def _check_names(raw: Any, where: str) -> None:
    if not isinstance(raw, dict):
        raise RequestError(f"{where} must be an object keyed by attribute, not {shown(raw)}.")
    if len(raw) > MAX_ATTRIBUTES:
        raise RequestError(f"{where} may name at most {MAX_ATTRIBUTES} attributes.")
    for name in raw:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise RequestError(
                f"{where}: a name has 1 to {MAX_NAME_LENGTH} characters, unlike {shown(name)}."
            )
        _check_unicode(name, where)


def _check_scalar(value: Any, where: str) -> None:
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            raise RequestError(f"{where}: a value has at most {MAX_TEXT_LENGTH:,} characters.")
        _check_unicode(value, where)
    elif not isinstance(value, int | float):
        raise RequestError(f"{where}: a value is text, a number or a boolean, not {shown(value)}.")
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"{where}: a number must be finite, not {value}.")
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise RequestError(f"{where}: an integer must fit 64 bits. Send a longer one as text.")


def _check_unicode(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{where}: {shown(text)} is not valid Unicode.") from None
