"""Turns new events into the visits that every worker counts."""

from __future__ import annotations

import sqlite3
from itertools import chain

from rankline_contract.catalogue.trends import AWAY_SECONDS, item_key
from rankline_contract.catalogue.visits import Visit

from ..base import VISIT_SECONDS, NewEvent
from .statements import insert, next_version, parts

_EARLIER = """SELECT column1, column2,
    (SELECT time FROM last_visits WHERE owner = column1 AND item = column2),
    (SELECT time || ' ' || item_id FROM events WHERE owner = column1
        ORDER BY time DESC, received DESC LIMIT 1)
    FROM (VALUES {})"""
_DROP_OLD = """DELETE FROM visits
    WHERE version IN (SELECT version FROM visits WHERE version < ? LIMIT ?)"""


def add_visits(
    database: sqlite3.Connection, new: dict[int, NewEvent], owners: dict[int, bytes]
) -> dict[int, int]:
    """Before the events themselves are stored. Returns the version of each one's visit."""
    keys = {own: item_key(event.item_id) for own, event in new.items()}
    pairs = list({(owners[own], keys[own]) for own, event in new.items() if event.is_visit})
    if not pairs:
        return {}
    came, last_event = {}, {}
    for part in parts(pairs):
        query = _EARLIER.format(",".join(["(?,?)"] * len(part)))
        for owner, key, earlier, last in database.execute(query, list(chain(*part))).fetchall():
            came[owner, key] = earlier
            if last is not None:
                at, _, item_id = last.partition(" ")
                last_event[owner] = int(at), item_key(item_id)

    first = next_version(database, "visits")
    visits: dict[int, Visit] = {}
    for own, event in sorted(new.items(), key=lambda entry: (entry[1].time, entry[1].received)):
        owner, key, now = owners[own], keys[own], event.time
        known = filter(None, (last_event.get(owner), event.logged_last))
        at, source = max(known, key=lambda each: each[0], default=(now - AWAY_SECONDS - 1, 0))
        if at <= now:
            last_event[owner] = now, key
        times = came.get((owner, key)), event.logged
        earlier = max((each for each in times if each is not None), default=None)
        if event.is_visit and (earlier is None or earlier < now):
            came[owner, key], source = now, source if at <= now and source != key else 0
            arrives = int(now - at > AWAY_SECONDS)
            visits[own] = first + len(visits), key, source, now, earlier, arrives, event.type
    insert(database, "INSERT INTO visits VALUES {}", list(visits.values()))
    latest = [(*pair, at) for pair, at in came.items() if at is not None]
    insert(database, "REPLACE INTO last_visits VALUES {}", latest)
    database.execute(_DROP_OLD, (first - VISIT_SECONDS * 1_000_000, 2 * len(visits)))
    return {own: visit[0] for own, visit in visits.items()}
