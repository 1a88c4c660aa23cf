"""The user file's rows, encoded. They are personal data."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..base.arrays import Arrays, map_arrays
from ..base.files import file_stamp
from ..errors import StorageError
from ..keys import Keys
from ..recommender.history import Erased
from .rows import Encoded

FORMAT_VERSION = 1
_FIELDS = ("ids", "digests", "numbers", "keys")


def pack_users(ids: Keys, digests: np.ndarray, rows: Encoded) -> Arrays:
    """A request finds a row by its id's key, and an erasure by the id's digest."""
    order = ids.argsort()
    fields: list[np.ndarray] = [ids, digests, rows.numbers.astype(np.float32), rows.keys]
    arrays = {name: values[order] for name, values in zip(_FIELDS, fields, strict=True)}
    return arrays | {"format_version": np.array([FORMAT_VERSION], np.int32)}


def read_users(path: Path) -> Arrays:
    arrays = map_arrays(path)
    if arrays.keys() != {*_FIELDS, "format_version"} or arrays["format_version"] > FORMAT_VERSION:
        raise StorageError(f"{path} does not hold user rows that this Rankline can read.")
    return arrays


def without_users(arrays: Arrays, erased: Erased) -> Arrays:
    """The same object if it holds none of them."""
    kept = ~np.isin(arrays["digests"], np.fromiter(erased, np.int64, len(erased)))
    return arrays if kept.all() else arrays | {name: arrays[name][kept] for name in _FIELDS}


class UserRows:
    def __init__(self, source: Arrays | Path | None) -> None:
        """A file is opened when it is first needed, and again when an erasure has replaced it."""
        self._path = str(source) if isinstance(source, Path) else None
        self._arrays = source if isinstance(source, dict) else None
        self._stamp: object = ()
        self.erased: Erased = {}
        """Those whom the file may still hold."""

    def refresh(self) -> None:
        if self._path is not None and (stamp := file_stamp(self._path)) != self._stamp:
            self._arrays, self._stamp = read_users(Path(self._path)), stamp

    def find(self, ids: Keys) -> Encoded | None:
        """An unknown user has no values. None if nobody has any."""
        if not ids.any():
            return None
        self.refresh()
        if (arrays := self._arrays) is None or not len(arrays["ids"]):
            return None
        places = arrays["ids"].searchsorted(ids).clip(max=len(arrays["ids"]) - 1)
        known = (arrays["ids"][places] == ids) & (ids != 0)
        if self.erased:
            known &= [digest not in self.erased for digest in arrays["digests"][places].tolist()]
        numbers = np.where(known[:, None], arrays["numbers"][places], np.nan)
        return Encoded(numbers, arrays["keys"][places] * known[:, None])
