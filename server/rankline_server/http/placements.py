"""Named sets of a list's fields. They live in the store, among its changes."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from rankline_contract.errors import RequestError, ServingError

from ..store.changes import Changes
from .schemas import Placement

MOST_PLACEMENTS = 100


def apply_placement(request: Any, changes: Changes) -> None:
    """Fill in the fields that the request leaves out, or gives as null."""
    if not changes.ever_read:
        raise ServingError("The store cannot be read, and the request needs a placement.")
    if (stored := changes.placements.get(request.placement)) is None:
        raise RequestError(no_such_placement(request.placement, changes))
    own, given = vars(request), request.model_fields_set
    for name, value in _fields_of(stored).items():
        if name in own and (name not in given or own[name] is None):
            setattr(request, name, value)


def no_such_placement(name: str, changes: Changes) -> str:
    if changes.store is None:
        return (
            f"There is no placement {name[:80]!r}. Placements are in the store, and there is none."
        )
    known = ", ".join(sorted(changes.placements)) or "none"
    return f"There is no placement {name[:80]!r}. The placements are: {known}."


@lru_cache(2 * MOST_PLACEMENTS)
def _fields_of(stored: str) -> dict[str, Any]:
    return Placement.model_validate_json(stored).model_dump(exclude_unset=True)
