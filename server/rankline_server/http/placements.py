"""Named sets of a list's fields. They live in the store, among its changes."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from rankline_contract.errors import RequestError, ServingError

from ..loading.release import LoadedRelease
from ..store.changes import Changes
from .lists import RANKED_ROUTES, check_objective
from .schemas import Placement

MOST_PLACEMENTS = 100


def apply_placement(request: Any, loaded: LoadedRelease, route: str) -> list[str]:
    """Fill in the fields that the request leaves out, or gives as null.

    Returns what the answer must do without: a placement outlives the release that it was made for.
    """
    changes = loaded.changes
    if not changes.ever_read:
        raise ServingError("The store cannot be read, and the request needs a placement.")
    if (stored := changes.placements.get(request.placement)) is None:
        raise RequestError(no_such_placement(request.placement, changes))
    own, given = vars(request), request.model_fields_set
    fields, missed = _fields_of(stored), []
    if "objective" in fields and route in RANKED_ROUTES and request.objective is None:
        try:
            check_objective(fields["objective"], loaded)
            request.objective = fields["objective"]
        except RequestError:
            missed.append("objective")
    for name, value in fields.items():
        if name != "objective" and name in own and (name not in given or own[name] is None):
            setattr(request, name, value)
    return missed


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
