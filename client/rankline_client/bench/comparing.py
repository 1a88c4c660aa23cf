"""Decides whether an answer is the expected one.

A request's batch mates change the order of floating-point sums. So scores may differ in their last
digits, and items whose scores are that close may trade places.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .target import Outputs

TOLERANCE = 1e-4
# Outputs that `scores` puts in order: the entry model's, and the retrieval model's.
_RANKED = ("item_ids", "items")


def difference(expected: Outputs, actual: Outputs) -> str | None:
    """Describe the first expected output that differs, if one does."""
    for name, wanted in expected.items():
        found = actual.get(name)
        if found == wanted:
            continue
        if found is None:
            return f"the reply has no {name}"
        if len(found) == len(wanted):
            if all(map(_close, wanted, found)):
                continue
            if name in _RANKED and _reordered_by_rounding(wanted, found, expected, actual):
                continue
        return f"{name} is {_shown(found)}, not {_shown(wanted)}"
    return None


def without_padding(outputs: Outputs) -> Outputs:
    """Cut gRPC's empty ids from the end of a short list, so that it equals HTTP's."""
    ids = outputs.get("item_ids", ())
    length = ids.index("") if "" in ids else None
    return {
        name: list(values[:length] if name in ("item_ids", "scores") else values)
        for name, values in outputs.items()
    }


def _reordered_by_rounding(
    wanted: Sequence[Any], found: Sequence[Any], expected: Outputs, actual: Outputs
) -> bool:
    scores = expected.get("scores", ())
    # With identical scores nothing was rounded, and ties break the same way every time.
    if len(scores) != len(wanted) or scores == actual.get("scores"):
        return False
    score_of = dict(zip(wanted, scores, strict=True))
    # An item from outside the list can only have been level with the last one.
    return len(set(found)) == len(score_of) and all(
        _close(score, score_of.get(item, scores[-1]))
        for item, score in zip(found, scores, strict=True)
    )


def _close(wanted: Any, found: Any) -> bool:
    if isinstance(found, float) and isinstance(wanted, int | float):
        return math.isclose(wanted, found, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(wanted == found)


def _shown(values: Sequence[Any]) -> str:
    return f"{list(values[:10])}" + (f" and {len(values) - 10} more" if len(values) > 10 else "")
