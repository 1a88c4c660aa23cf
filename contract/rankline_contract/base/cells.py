"""What one raw value of a labelled row means. Files and requests both go through these rules.

The rules for categories are part of the hash: a change to them needs a new `keys.HASH_VERSION`.
"""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any

import numpy as np

from . import grammar

SPACES = " \t\n\r\v\f\xa0"
WORDS = dict.fromkeys(grammar.MISSING_CATEGORIES, "") | {
    case(word): str(truth)
    for word, truth in grammar.TRUTHS.items()
    for case in (str.lower, str.title, str.upper)
}

_LOST_DIGITS = (
    "an id stored as a floating-point number, which may have lost digits. Write it as text"
)
# Stored keys hash a longer one as the text that it is.
_LONGEST_WHOLE = 31


class BadCell(ValueError):
    """A value that cannot be read. The message continues "Column x holds y, ..."."""

    def __init__(self, problem: str, index: int = 0) -> None:
        super().__init__(problem)
        self.index = index


def shown(value: Any) -> str:
    """A caller's value for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def category(text: str) -> str:
    """The one spelling of a category, and "" for a missing one."""
    text = unicodedata.normalize("NFC", text).strip(SPACES)
    if formula := re.fullmatch(grammar.AS_FORMULA, text):
        text = formula[1].strip(SPACES)
    whole = re.fullmatch(grammar.WHOLE_WITH_POINT, text)
    if whole and len(whole[1].lstrip("-")) <= _LONGEST_WHOLE:
        if abs(value := int(whole[1])) >= grammar.EXACT_INTEGERS:
            raise BadCell(_LOST_DIGITS)
        return str(value)
    if exponent := re.fullmatch(grammar.WITH_EXPONENT, text):
        if exponent[1] == "+":
            raise BadCell(_LOST_DIGITS)
        return as_text(float(text.replace(",", ".")))
    return WORDS.get(text, text)


def as_text(value: Any) -> str:
    """A JSON value as the text that a file would hold."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    if not isinstance(value, float | np.floating):
        raise BadCell("where one string or number is expected")
    if not math.isfinite(value):
        return str(value)
    if math.fabs(value) >= grammar.EXACT_INTEGERS:
        raise BadCell(_LOST_DIGITS)
    return str(int(value)) if value == int(value) else np.format_float_positional(value)


def members(value: Any, delimiter: str) -> list[str]:
    """The values of a list, of `a|b`, or of `["a", "b"]` as JSON, Python and PostgreSQL print."""
    if isinstance(value, list | tuple | np.ndarray):
        return [member if type(member) is str else as_text(member) for member in value]
    text = as_text(value).strip(SPACES)
    if text[:1] + text[-1:] in ("[]", "{}"):
        inside = text[1:-1]
        if '"' in inside or "'" in inside:
            return [_unescaped("".join(found)) for found in re.findall(grammar.LIST_MEMBER, inside)]
        return inside.split("," if "," in inside else delimiter)
    return text.split() if delimiter == " " else text.split(delimiter)


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    try:
        escaped = text.replace("\\/", "/").encode("latin-1", "backslashreplace")
        halves = escaped.decode("unicode_escape").encode("utf-16", "surrogatepass")
        return halves.decode("utf-16")
    except UnicodeError:
        return text


def written_number(text: str, decimal_comma: bool) -> float | None:
    """A number as people write it: NaN if it is missing, and None if it is no number."""
    if not (decimal_comma and "." in text):
        try:
            return float(text)
        except ValueError:
            pass
    text = unicodedata.normalize("NFKC", text).strip()
    if (word := WORDS.get(text)) is not None or re.fullmatch(grammar.NO_NUMBER, text):
        return float(word) if word else math.nan
    for pattern, replacement in grammar.TIDYING:
        text = re.sub(pattern, replacement, text)
    if not re.fullmatch(grammar.WITH_COMMA if decimal_comma else grammar.WITH_POINT, text):
        return None
    return float(
        text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", "")
    )


def number(value: Any, decimal_comma: bool) -> float:
    """A request's value as a number, NaN if it is missing."""
    if value is None:
        return math.nan
    if isinstance(value, int):
        return float(max(-(10**300), min(value, 10**300)))
    if isinstance(value, float | np.number | np.bool_):
        return float(value)
    if not isinstance(value, str):
        raise BadCell("where one number is expected")
    found = written_number(value, decimal_comma)
    if decimal_comma and "," not in value:
        # Clients format floats with a point, whatever the training file did.
        with_point = written_number(value, False)
        if found is not None and with_point is not None and abs(found - with_point) > 0:
            raise BadCell("where the point could mark decimals or thousands. Write a comma or none")
        found = with_point if found is None else found
    if found is None:
        raise BadCell("where a number is expected")
    return found
