"""Retrieval's output for the histories that were encoded lately."""

from __future__ import annotations

import hashlib
from collections import OrderedDict

from .encoding import EncodedHistory
from .selection import Retrieved

# The key, the objects and the arrays' headers.
_BYTES_AN_ENTRY = 700


def key_of(encoded: EncodedHistory, attributes: bytes) -> bytes:
    """A digest of all that the model reads, so a hit is what it would answer again."""
    digest = hashlib.sha256(b"%d:%b" % (encoded.wanted, attributes))
    digest.update(encoded.events.data)
    return digest.digest()


class UserCache:
    """Past `most_bytes`, the least recently used go. It names no user."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.bytes = most_bytes, 0
        self._entries: OrderedDict[bytes, Retrieved] = OrderedDict()

    def get(self, key: bytes) -> Retrieved | None:
        if (found := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return Retrieved(found.items, found.scores, found.user_vector)

    def put(self, key: bytes, found: Retrieved, wanted: int) -> None:
        if key in self._entries:
            return
        # Copies, since a row would keep its whole batch alive.
        parts = found.items[:wanted], found.scores[:wanted], found.user_vector
        self._entries[key] = entry = Retrieved(parts[0].copy(), parts[1].copy(), parts[2].copy())
        self.bytes += _size(entry)
        while self.bytes > self.most_bytes:
            self.bytes -= _size(self._entries.popitem(last=False)[1])


def _size(entry: Retrieved) -> int:
    return entry.items.nbytes + entry.scores.nbytes + entry.user_vector.nbytes + _BYTES_AN_ENTRY
