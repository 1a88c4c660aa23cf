"""Maps the raw events of a request to a history in a release's terms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .catalogue import Catalogue
from .errors import RequestError
from .history import History
from .settings import EventTypes


def map_history(
    catalogue: Catalogue,
    event_types: EventTypes | None,
    item_ids: Sequence[str],
    times: Sequence[int | None] | None = None,
    types: Sequence[str | None] | None = None,
) -> History:
    """An event without a time takes its predecessor's, and times settle the order."""
    items, unknown = catalogue.look_up(item_ids)
    seconds = None if times is None else _fill_times(times)
    kinds = None if types is None or event_types is None else _type_codes(types, event_types)
    if not unknown and seconds is None:
        return History(items, None, kinds)
    kept = (items >= 0).nonzero()[0]
    if seconds is not None:
        kept = kept[seconds[kept].argsort(kind="stable")]
        seconds = seconds[kept]
    return History(items[kept], seconds, None if kinds is None else kinds[kept], None, unknown)


def _fill_times(times: Sequence[int | None]) -> np.ndarray | None:
    latest = next((time for time in times if time is not None), None)
    if latest is None:
        return None
    return np.array([latest if time is None else (latest := time) for time in times], np.int64)


def _type_codes(types: Sequence[str | None], event_types: EventTypes) -> np.ndarray:
    codes: dict[str | None, int] = {name: code for code, name in enumerate(event_types.names)}
    codes[None] = 0
    try:
        return np.array([codes[name] for name in types], np.uint8)
    except KeyError as error:
        raise RequestError(
            f"{error.args[0]!r} is not an event type of this release, which knows "
            f"{', '.join(event_types.names)}."
        ) from None
