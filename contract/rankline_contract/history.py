"""A user's past, and the snapshot that holds every user's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .arrays import Arrays, map_arrays
from .errors import StorageError

FORMAT_VERSION = 1


@dataclass(slots=True)
class History:
    """Item indices, oldest first, with their times in epoch seconds and types where known."""

    items: np.ndarray
    times: np.ndarray | None = None
    types: np.ndarray | None = None
    user_attributes: np.ndarray | None = None
    unknown_items: Sequence[str] = ()


NO_HISTORY = History(np.empty(0, np.int32))


def _digest(user_id: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(user_id, digest_size=8).digest(), "little", signed=True)


class Snapshot:
    """Histories from the training log. Ids are found by digest, so opening builds no table."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @classmethod
    def build(
        cls,
        user_ids: Sequence[str],
        offsets: np.ndarray,
        items: np.ndarray,
        times: np.ndarray | None,
        types: np.ndarray | None,
        attributes: np.ndarray,
    ) -> Snapshot:
        encoded = [user_id.encode() for user_id in user_ids]
        digests = np.array([_digest(user_id) for user_id in encoded], np.int64)
        by_digest = np.argsort(digests, kind="stable").astype(np.int64)
        arrays: Arrays = {
            "format_version": np.array([FORMAT_VERSION], np.int32),
            "id_bytes": np.frombuffer(b"".join(encoded), np.uint8),
            "id_offsets": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
            "digests": digests[by_digest],
            "digest_users": by_digest,
            "offsets": offsets.astype(np.int64),
            "items": items.astype(np.int32),
            "attributes": attributes.astype(np.int32),
        }
        if times is not None:
            arrays["times"] = times.astype(np.int64)
        if types is not None:
            arrays["types"] = types.astype(np.uint8)
        return cls(arrays)

    @classmethod
    def open(cls, path: Path) -> Snapshot:
        arrays = map_arrays(path)
        if "format_version" not in arrays or arrays["format_version"][0] > FORMAT_VERSION:
            raise StorageError(f"{path} is not a history snapshot that this Rankline can read.")
        return cls(arrays)

    def __len__(self) -> int:
        return len(self.arrays["digests"])

    def user_ids(self) -> Iterator[str]:
        return (self._id_bytes(user).decode() for user in range(len(self)))

    def find(self, user_id: str) -> History:
        """The user's history; an empty one if the user is unknown."""
        wanted = user_id.encode(errors="surrogatepass")
        digest = _digest(wanted)
        digests = self.arrays["digests"]
        place = int(digests.searchsorted(digest))
        while place < len(digests) and digests[place] == digest:
            user = int(self.arrays["digest_users"][place])
            if self._id_bytes(user) == wanted:
                return self.at(user)
            place += 1
        return NO_HISTORY

    def at(self, user: int) -> History:
        arrays = self.arrays
        events = slice(*arrays["offsets"][user : user + 2].tolist())
        times = arrays["times"][events] if "times" in arrays else None
        types = arrays["types"][events] if "types" in arrays else None
        return History(arrays["items"][events], times, types, arrays["attributes"][user])

    def _id_bytes(self, user: int) -> bytes:
        start, end = self.arrays["id_offsets"][user : user + 2].tolist()
        return self.arrays["id_bytes"][start:end].tobytes()
