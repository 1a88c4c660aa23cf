"""Items and histories, as the page shows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from rankline_contract.catalogue.items import Catalogue
from rankline_contract.recommender.history import Erased, History, Snapshot, user_digest
from rankline_contract.recommender.mapping import StoredEvent
from rankline_contract.recommender.query import Answer
from rankline_contract.recommender.settings import Settings

EVENTS_SHOWN = 500
_TITLE_LENGTH = 300
_CUSTOMERS_READ = 400
# By length of history, among the customers who were read.
_EXAMPLE_QUANTILES = (0.7, 0.5, 0.9, 0.25, 0.05)


def title_of(catalogue: Catalogue, item: int) -> str | None:
    title = catalogue.attributes.title_of(item)
    return title and title[:_TITLE_LENGTH]


def described(catalogue: Catalogue, item_ids: Iterable[str]) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    for item_id in item_ids:
        if (item := catalogue.index.get(item_id)) is None:
            items.append({"id": item_id, "title": None, "unknown": True})
        else:
            title, available = title_of(catalogue, item), bool(catalogue.available[item])
            items.append({"id": item_id, "title": title, "available": available})
    return items


def listed(catalogue: Catalogue, answer: Answer) -> list[dict[str, Any]]:
    """With scores, and any reasons."""
    items = described(catalogue, answer.item_ids)
    for place, item in enumerate(items):
        item["score"] = answer.scores[place]
        if answer.reasons is not None:
            reason = answer.reasons[place]
            others = described(catalogue, filter(None, [reason.get("item_id")]))
            item["reason"] = {"kind": reason["kind"], "item": others[0] if others else None}
    return items


def shown_history(
    catalogue: Catalogue,
    settings: Settings,
    history: History,
    logged: History,
    stored: Sequence[StoredEvent],
) -> dict[str, Any]:
    """The latest events, newest first. Those that `logged` lacks were posted to the gateway."""
    count = len(history.items)
    latest = range(count - 1, max(count - EVENTS_SHOWN, 0) - 1, -1)
    events = described(catalogue, (catalogue.ids[history.items.item(place)] for place in latest))
    posted = _posted(history, logged)
    kinds = settings.event_types
    for event, place in zip(events, latest, strict=True):
        event["time"] = None if history.times is None else history.times.item(place)
        event["type"] = None
        if kinds is not None and history.types is not None:
            event["type"] = kinds.names[history.types.item(place)]
        event["posted"] = place in posted
    # The models do without an item that the release lacks, and the customer had it all the same.
    unknown = [
        described(catalogue, [item_id])[0] | {"time": time, "type": kind, "posted": True}
        for time, _, item_id, kind, _ in stored
        if item_id not in catalogue.index
    ]
    events = sorted([*unknown[::-1], *events], key=lambda event: -(event["time"] or 0))
    return {
        "events": events[:EVENTS_SHOWN],
        "count": count + len(unknown),
        "posted": count + len(unknown) - len(logged.items),
        "read": min(count, settings.max_length),
    }


def _posted(history: History, logged: History) -> set[int]:
    count, known = len(history.items), len(logged.items)
    if count == known or history.times is None or logged.times is None:
        return set(range(known, count))
    # A posted event may be older than the log's last. Of two that are alike, the log's is first.
    unmatched = Counter(zip(logged.items.tolist(), logged.times.tolist(), strict=True))
    posted = set()
    for place, event in enumerate(zip(history.items.tolist(), history.times.tolist(), strict=True)):
        unmatched[event] -= 1
        if unmatched[event] < 0:
            posted.add(place)
    return posted


def example_customers(snapshot: Snapshot, erased: Erased) -> list[dict[str, Any]]:
    """A few with long and short histories. Never one who was erased."""
    first = enumerate(islice(snapshot.user_ids(), _CUSTOMERS_READ))
    sized = sorted(
        (len(snapshot.at(user).items), user_id)
        for user, user_id in first
        if user_digest(user_id) not in erased
    )
    chosen = dict.fromkeys(sized[int(share * len(sized))] for share in _EXAMPLE_QUANTILES if sized)
    return [{"id": user_id, "events": events} for events, user_id in chosen]
