"""How a second stage weighs its predictions into one score."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base.cells import shown
from ..errors import RequestError

_MOST_WEIGHT = 1e12
_FORM = 'a number, or {"weight": 1, "times": "ATTRIBUTE"}'


class Term(NamedTuple):
    label: int
    weight: float
    times: str | None
    """The attribute that multiplies it."""


def parse_objective(given: Any, labels: Sequence[str]) -> list[Term]:
    if not isinstance(given, dict) or not given:
        raise RequestError(f"objective needs a weight for some of: {', '.join(labels)}.")
    terms = [_term(name, value, labels) for name, value in given.items()]
    if not (terms := [term for term in terms if term.weight]):
        raise RequestError("Every weight of the objective is 0, so it would give no order.")
    return terms


def _term(name: str, value: Any, labels: Sequence[str]) -> Term:
    if name not in labels:
        close = difflib.get_close_matches(str(name)[:100], labels, 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(labels)}."
        raise RequestError(f"The ranker has no label {shown(name)} for the objective. {advice}")
    parts = value if isinstance(value, dict) else {"weight": value}
    weight, times = parts.get("weight", 1), parts.get("times")
    is_sound = type(weight) in (int, float) and isinstance(times, str | None)
    if not is_sound or parts.keys() - {"weight", "times"}:
        raise RequestError(f"The objective's {name!r} must be {_FORM}, not {shown(value)}.")
    if not abs(weight) <= _MOST_WEIGHT:
        raise RequestError(f"The objective's weights lie within ±{_MOST_WEIGHT:g}.")
    return Term(labels.index(name), float(weight), times)
