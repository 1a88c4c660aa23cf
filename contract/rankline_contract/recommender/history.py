"""A user's past, and the snapshot that holds every user's."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..base.arrays import Arrays, map_arrays
from ..base.files import read_versioned_json
from ..catalogue.items import NO_ITEMS
from ..errors import StorageError
from .event_types import EventTypes

FORMAT_VERSION = 2
ERASED_FILE = "erased.json"
ERASED_FORMAT_VERSION = 1
PSEUDONYM = "hash:"

Erased = Mapping[int, int]
"""For the digest of each erased user's id, the epoch second up to which events are erased."""

# Where an event's time comes from: the user's log, with or without a zone, or the gateway.
LOGGED, LOCAL, POSTED = range(3)
# No local time is further from UTC.
ZONE_REACH = 14 * 3_600

_EVENT_FIELDS = ("items", "times", "types", "browsed", "ids", "origins")


@dataclass(slots=True)
class History:
    """Item indices, oldest first, with their times in epoch seconds and types where known."""

    items: np.ndarray
    times: np.ndarray | None = None
    types: np.ndarray | None = None
    user_attributes: np.ndarray | None = None
    unknown_items: Sequence[str] = ()
    disliked: np.ndarray = field(default_factory=lambda: NO_ITEMS)
    """Items that no list of this user may hold."""
    browsed: np.ndarray | None = None
    """For a release without types: whether each event is unlike its log's, and so is not seen."""
    ids: np.ndarray | None = None
    """The identity of each event that was ever posted, and 0 for the others."""
    origins: np.ndarray | None = None

    def part(self, events: np.ndarray | slice) -> History:
        own = {name: getattr(self, name) for name in _EVENT_FIELDS}
        return replace(self, **{name: a[events] for name, a in own.items() if a is not None})

    def positive(self, event_types: EventTypes | None) -> History:
        """As the models read it: without removals and dislikes, the latter kept as `disliked`."""
        if event_types is None or event_types.negative is None or self.types is None:
            return self
        history = self.part(~event_types.negative[self.types])
        history.disliked = self.items[event_types.dislikes[self.types]]
        return history


NO_HISTORY = History(NO_ITEMS)


def _digest(user_id: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(user_id, digest_size=8).digest(), "little", signed=True)


def user_digest(user_id: str) -> int:
    return _digest(user_id.encode(errors="surrogatepass"))


def digest_hash(digest: int) -> str:
    """A user is logged by the digest that a tombstone holds, so a report can tell the erased."""
    return digest.to_bytes(8, "little", signed=True).hex()


def digest_of(hashed: str) -> int:
    return int.from_bytes(bytes.fromhex(hashed), "little", signed=True)


def pseudonym(digest: int) -> str:
    """Stands for a user whose id is not known."""
    return PSEUDONYM + digest_hash(digest)


def session_digest(session_hash: str) -> int:
    """What a session's tombstone names, from the hex of the session's fingerprint."""
    return user_digest(session_user(session_hash))


def session_user(session: str) -> str:
    """The user id under which an anonymous session's events enter a run."""
    return f"session:{session}"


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

    def __init__(self, arrays: Arrays, event_types: EventTypes | None = None) -> None:
        self.arrays, self._event_types = arrays, event_types
        self.per_event = {name: arrays[name] for name in _EVENT_FIELDS if name in arrays}
        if arrays["format_version"][0] == 1:
            # It did not record whether its times have a zone.
            self.per_event["origins"] = np.broadcast_to(np.uint8(LOCAL), len(arrays["items"]))

    @classmethod
    def build(
        cls,
        user_ids: Sequence[str],
        offsets: np.ndarray,
        items: np.ndarray,
        times: np.ndarray | None,
        types: np.ndarray | None,
        attributes: np.ndarray,
        ids: np.ndarray | None = None,
        origins: np.ndarray | None = None,
    ) -> Snapshot:
        digests = np.fromiter(map(user_digest, user_ids), np.int64, len(user_ids))
        lengths = np.fromiter(map(len, map(str.encode, user_ids)), np.int64, len(user_ids))
        by_digest = np.argsort(digests, kind="stable").astype(np.int64)
        arrays: Arrays = {
            "format_version": np.array([FORMAT_VERSION], np.int32),
            "id_bytes": np.frombuffer("".join(user_ids).encode(), np.uint8),
            "id_offsets": np.append(0, lengths.cumsum()),
            "digests": digests[by_digest],
            "digest_users": by_digest,
            "offsets": offsets.astype(np.int64),
            "items": items.astype(np.int32, copy=False),
            "attributes": attributes.astype(np.int32),
        }
        if times is not None:
            arrays["times"] = times.astype(np.int64, copy=False)
        if types is not None:
            arrays["types"] = types.astype(np.uint8, copy=False)
        if ids is not None and ids.any():
            arrays["ids"] = ids.astype(np.int64, copy=False)
        if origins is not None and (origins != LOGGED).any():
            arrays["origins"] = origins.astype(np.uint8)
        return cls(arrays)

    @classmethod
    def open(cls, path: Path, event_types: EventTypes | None = None) -> Snapshot:
        arrays = map_arrays(path)
        if "format_version" not in arrays or arrays["format_version"][0] > FORMAT_VERSION:
            raise StorageError(f"{path} is not a history snapshot that this Rankline can read.")
        return cls(arrays, event_types)

    def __len__(self) -> int:
        return len(self.arrays["digests"])

    def user_ids(self) -> Iterator[str]:
        text, bounds = self.arrays["id_bytes"].data, self.arrays["id_offsets"].data.cast("B")
        return (str(text[start:end], "utf-8") for start, end in pairwise(bounds.cast("q")))

    def find(self, user_id: str, erased: Erased | None = None) -> History:
        """The history to serve, less what is `erased`; an empty one if the user is unknown."""
        wanted = user_id.encode(errors="surrogatepass")
        digest = _digest(wanted)
        digests = self.arrays["digests"]
        place = int(digests.searchsorted(digest))
        while place < len(digests) and digests[place] == digest:
            user = int(self.arrays["digest_users"][place])
            if self._id_bytes(user) == wanted:
                history = self.at(user)
                if erased and digest in erased:
                    history = _after(history, erased[digest])
                return history.positive(self._event_types)
            place += 1
        return NO_HISTORY

    def at(self, user: int) -> History:
        """All of the user's events, as they are stored."""
        events = slice(*self.arrays["offsets"][user : user + 2].tolist())
        parts: dict[str, Any] = {name: array[events] for name, array in self.per_event.items()}
        return History(**parts, user_attributes=self.arrays["attributes"][user])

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
        """A user with events after the erasure keeps those. Any other goes, id and all.

        It serves for a run's log too, which has more arrays.
        """
        arrays, changed = self.arrays, self.to_erase(erased)
        if not changed:
            return self
        offsets, attributes = arrays["offsets"], arrays["attributes"].copy()
        users, events = np.ones(len(self), np.bool_), np.ones(len(arrays["items"]), np.bool_)
        for user, kept in changed.items():
            events[offsets[user] : offsets[user + 1] - kept] = False
            users[user], attributes[user] = kept > 0, 0
        rest = Snapshot(arrays | {"attributes": attributes}).only(users, events).arrays
        if "log_version" in arrays:
            rest |= _rest_of_log(arrays, users, events, changed, erased)
        return Snapshot(rest, self._event_types)

    def only(self, users: np.ndarray, events: np.ndarray) -> Snapshot:
        """Both are masks, and no event of another user is marked."""
        arrays = self.arrays
        id_lengths, by_digest = np.diff(arrays["id_offsets"]), users[arrays["digest_users"]]
        rest = {
            "id_bytes": arrays["id_bytes"][users.repeat(id_lengths)],
            "id_offsets": np.append(0, id_lengths[users].cumsum()),
            "digests": arrays["digests"][by_digest],
            "digest_users": (users.cumsum() - 1)[arrays["digest_users"][by_digest]],
            "offsets": _renumbered(events)(arrays["offsets"][np.append(users, True)]),
            "attributes": arrays["attributes"][users],
        }
        rest |= {n: arrays[n][events] for n in (*_EVENT_FIELDS, "clock") if n in arrays}
        return Snapshot(arrays | rest, self._event_types)

    def _id_bytes(self, user: int) -> bytes:
        start, end = self.arrays["id_offsets"][user : user + 2].tolist()
        return self.arrays["id_bytes"][start:end].tobytes()


def _renumbered(kept: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From places among all the events to places among those that are kept."""
    gone = (~kept).nonzero()[0]
    return lambda places: places - gone.searchsorted(places)


def _rest_of_log(
    log: Arrays, users: np.ndarray, events: np.ndarray, changed: Iterable[int], erased: Erased
) -> Arrays:
    """What a run's log holds besides histories, renumbered for the users and events that stay."""
    place = _renumbered(events)
    cases = ~np.isin(log["test.users"], list(changed))
    tombstones = dict(sorted([*map(tuple, log["erased"].tolist()), *erased.items()]))
    return {
        "anonymous": log["anonymous"][users],
        "learned_ends": place(log["learned_ends"][users]),
        "erased": np.array(list(tombstones.items()), np.int64),
        "test.ends": place(log["test.ends"][users]),
        "test.users": (users.cumsum() - 1)[log["test.users"][cases]],
        "test.target_starts": place(log["test.target_starts"][cases]),
        "test.target_ends": place(log["test.target_ends"][cases]),
        "test.scores": log["test.scores"][cases],
    }


def _after(history: History, time: int) -> History:
    """Without times, nothing shows that an event came later. A local time may be ahead of UTC."""
    if history.times is None:
        return NO_HISTORY
    ahead = 0 if history.origins is None else ZONE_REACH * (history.origins == LOCAL)
    start = int((history.times <= time + ahead).nonzero()[0].max(initial=-1)) + 1
    if start == len(history.items):
        return NO_HISTORY
    return replace(history.part(slice(start, None)), user_attributes=None)
