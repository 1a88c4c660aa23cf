"""A user's past, and the snapshot that holds every user's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .arrays import Arrays, map_arrays
from .errors import StorageError
from .files import read_versioned_json

FORMAT_VERSION = 1
ERASED_FILE = "erased.json"
ERASED_FORMAT_VERSION = 1

Erased = Mapping[int, int]
"""For the digest of each erased user's id, the epoch second up to which events are erased."""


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


def user_digest(user_id: str) -> int:
    return _digest(user_id.encode(errors="surrogatepass"))


def read_erased(repository: Path) -> dict[int, int]:
    path = repository / ERASED_FILE
    return read_erased_file(path) if path.exists() else {}


def read_erased_file(path: Path) -> dict[int, int]:
    content = read_versioned_json(path, ERASED_FORMAT_VERSION)
    try:
        pairs = np.array(content["users"], np.int64).reshape(len(content["users"]), 2)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise StorageError(f"{path} is damaged: {error!r}") from error
    return dict(pairs.tolist())


def erased_to_json(erased: Erased) -> dict[str, object]:
    return {"format_version": ERASED_FORMAT_VERSION, "users": sorted(erased.items())}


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

    def find(self, user_id: str, erased: Erased | None = None) -> History:
        """The user's history, less what is `erased`; an empty one if the user is unknown."""
        wanted = user_id.encode(errors="surrogatepass")
        digest = _digest(wanted)
        digests = self.arrays["digests"]
        place = int(digests.searchsorted(digest))
        while place < len(digests) and digests[place] == digest:
            user = int(self.arrays["digest_users"][place])
            if self._id_bytes(user) == wanted:
                history = self.at(user)
                return _after(history, erased[digest]) if erased and digest in erased else history
            place += 1
        return NO_HISTORY

    def at(self, user: int) -> History:
        arrays = self.arrays
        events = slice(*arrays["offsets"][user : user + 2].tolist())
        times = arrays["times"][events] if "times" in arrays else None
        types = arrays["types"][events] if "types" in arrays else None
        return History(arrays["items"][events], times, types, arrays["attributes"][user])

    def to_erase(self, erased: Erased) -> dict[int, int]:
        """The users that still have erased data here, and how many events each may keep."""
        digests, found = self.arrays["digests"], {}
        wanted = np.fromiter(erased, np.int64, len(erased))
        starts, ends = digests.searchsorted(wanted), digests.searchsorted(wanted, "right")
        for hit in (starts < ends).nonzero()[0]:
            for user in self.arrays["digest_users"][starts[hit] : ends[hit]].tolist():
                history = self.at(user)
                kept = len(_after(history, erased[int(wanted[hit])]).items)
                if not kept or kept < len(history.items) or self.arrays["attributes"][user].any():
                    found[user] = kept
        return found

    def without(self, erased: Erased) -> Snapshot:
        """A user with events after the erasure keeps those. Any other goes, id and all."""
        arrays, changed = self.arrays, self.to_erase(erased)
        if not changed:
            return self
        offsets, attributes = arrays["offsets"], arrays["attributes"].copy()
        lengths, id_lengths = np.diff(offsets), np.diff(arrays["id_offsets"])
        users, events = np.ones(len(self), np.bool_), np.ones(len(arrays["items"]), np.bool_)
        for user, kept in changed.items():
            events[offsets[user] : offsets[user + 1] - kept] = False
            users[user], lengths[user], attributes[user] = kept > 0, kept, 0
        by_digest = users[arrays["digest_users"]]
        return Snapshot(
            {
                "format_version": arrays["format_version"],
                "id_bytes": arrays["id_bytes"][users.repeat(id_lengths)],
                "id_offsets": np.append(0, id_lengths[users].cumsum()),
                "digests": arrays["digests"][by_digest],
                "digest_users": (users.cumsum() - 1)[arrays["digest_users"][by_digest]],
                "offsets": np.append(0, lengths[users].cumsum()),
                "attributes": attributes[users],
            }
            | {name: arrays[name][events] for name in ("items", "times", "types") if name in arrays}
        )

    def _id_bytes(self, user: int) -> bytes:
        start, end = self.arrays["id_offsets"][user : user + 2].tolist()
        return self.arrays["id_bytes"][start:end].tobytes()


def _after(history: History, time: int) -> History:
    """Without times, nothing shows that an event came after an erasure."""
    if history.times is None or not len(history.times) or history.times[-1] <= time:
        return NO_HISTORY
    later = slice(int(history.times.searchsorted(time, "right")), None)
    types = None if history.types is None else history.types[later]
    return History(history.items[later], history.times[later], types)
