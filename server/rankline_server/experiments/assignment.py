"""Which variant answers a request. It depends on the salt and the id alone, so replicas agree."""

from __future__ import annotations

import hashlib
from typing import Protocol

from rankline_contract.errors import RequestError
from rankline_contract.manifest.live import LIVE, SLOTS

from ..common.worker_protocol import Routing


class Visitor(Protocol):
    """What a request says about whose it is. An empty id is none."""

    user_id: str | int | None
    session_id: str | int | None
    variant: str | None


def text_of(id_: str | int | None) -> str:
    return "" if id_ is None else str(id_)


def slot_of(salt: str, unit: str) -> int:
    """SHA-256, since a warehouse's SQL has it too. A change here would move every user."""
    digest = hashlib.sha256(f"{salt}:{unit}".encode()).digest()
    return int.from_bytes(digest[:4], "big") % SLOTS


def variant_of(routing: Routing, user_id: str | int | None, session_id: str | int | None) -> str:
    """The variant that the hash gives, whether or not its release is loaded."""
    if unit := text_of(user_id) or text_of(session_id):
        slot = slot_of(routing.salt, unit)
        for name, ranges in routing.slots.items():
            for start, end in ranges:
                if start <= slot < end:
                    return name
    return LIVE


def wanted_by(visitor: Visitor, routing: Routing) -> str:
    name = visitor.variant
    if name is None:
        return variant_of(routing, visitor.user_id, visitor.session_id)
    if name != LIVE and name not in routing.slots:
        known = ", ".join([LIVE, *routing.slots])
        raise RequestError(f"There is no variant {name[:80]!r}. The variants are: {known}.")
    return name
