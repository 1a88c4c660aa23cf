"""One base or delta of the dynamic tables, as it lies on disk.

Rows sit in the slots of a perfect hash, so a look-up is a fixed handful of NumPy calls: the top
bits of a scrambled key pick a multiplier, and the product picks the only slot that can hold it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..base.arrays import map_arrays
from ..base.files import read_versioned_json
from ..errors import StorageError

FORMAT_VERSION = 1
MANIFEST_FILE = "tables.json"
REMOVED = -1.0  # In place of `earned`, on the all-zero row that a delta serves for a removed key.

_HALF = np.uint64(32)
_FIRST, _SECOND = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


def scramble(keys: np.ndarray) -> np.ndarray:
    """One to one, so that distinct keys stay distinct. It is part of the format."""
    mixed = keys * _FIRST
    mixed ^= mixed >> _HALF
    mixed *= _SECOND
    return mixed


def read_manifest(folder: Path, *kinds: str) -> dict[str, Any]:
    path = folder / MANIFEST_FILE
    manifest = read_versioned_json(path, FORMAT_VERSION)
    for name, kind in {"kind": str, "id": str, "widths": list, "files": list}.items():
        if not isinstance(manifest.get(name), kind):
            raise StorageError(f"{path} is damaged: it has no {name}.")
    if not all(isinstance(file, dict) and _is_name(file.get("name")) for file in manifest["files"]):
        raise StorageError(f"{path} is damaged: it must list files of its own folder.")
    if kinds and manifest["kind"] not in kinds:
        raise StorageError(f"{folder} holds a {manifest['kind']}, not a {' or '.join(kinds)}.")
    return manifest


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name


class Layer:
    def __init__(self, folder: Path, kind: str) -> None:
        self.manifest = read_manifest(folder, kind)
        if self.manifest.get("packed"):
            raise StorageError(
                f"{folder} is packed for shipping. Serve what "
                "rankline_training.tables.unpack() makes of it."
            )
        try:
            self._map(folder / self.manifest["files"][0]["name"], max(self.manifest["widths"]))
        except (LookupError, TypeError, ValueError) as error:
            raise StorageError(f"{folder} is damaged: {error!r}") from error

    def _map(self, path: Path, width: int) -> None:
        arrays = map_arrays(path)
        self.keys, self.earned = arrays["keys"], arrays["earned"]
        self.first_order, self._multipliers = arrays["first_order"], arrays["multipliers"]
        self._starts, self._ends = arrays["starts"][:-1], arrays["starts"][1:]
        values = arrays["vectors"]
        slots = {len(array) for array in (self.keys, self.earned, self.first_order, self._ends)}
        if len(slots) != 1 or self._ends[-1] + width != len(values):
            raise ValueError("its arrays disagree in length")
        self._shift = np.uint64(65 - len(self._multipliers).bit_length())
        self._slots = np.uint64(len(self.keys))
        self._width, self._grid = width, None
        if min(self.manifest["widths"]) == width:
            self._grid = values.reshape(-1, width)
        # Overlapping items of the widest row's size copy a row of any width in one step.
        self._windows: np.ndarray = np.ndarray(
            len(values) - width + 1, f"V{4 * width}", values, strides=(4,)
        )

    def place(self, scrambled: np.ndarray) -> np.ndarray:
        """The slot that holds each key, if any does."""
        slots = self._multipliers.take((scrambled >> self._shift).view(np.int64))
        slots *= scrambled
        slots >>= _HALF
        slots *= self._slots
        slots >>= _HALF
        return slots.view(np.int64)

    def read(
        self, slots: np.ndarray, held: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """First-order weights, vectors and widths, which are zeros where `held` is false.

        A vector that is narrower than the widest runs on into the next.
        """
        weights, starts = self.first_order.take(slots), self._starts.take(slots)
        widths = self._ends.take(slots)
        widths -= starts
        if held is not None:
            weights *= held
            widths *= held
        starts *= widths > 0
        if self._grid is not None:
            starts //= self._width
            return weights, self._grid.take(starts, axis=0), widths
        return weights, self._windows[starts].view(np.float32).reshape(-1, self._width), widths
