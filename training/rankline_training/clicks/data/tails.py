"""Finds where an earlier run's file ends within a later one, which then repeats learned rows.

A run keeps no rows, so it keeps one hash of its file's last rows, in their order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankline_contract.keys import Keys, mix

TAIL_ROWS = 128
_STRETCH_ROWS = 16


def row_hashes(records: NDArray[Any], numeric: list[int], slots: list[int]) -> Keys:
    columns = (
        *records["keys"][:, slots].T,
        *np.ascontiguousarray(records["numbers"][:, numeric].T).view(np.uint32),
    )
    hashes = (records["labels"][:, 0] != 0).astype(np.uint64)
    for column in columns:
        hashes = mix(hashes) ^ column
    return mix(hashes)


def tail(hashes: Keys) -> int | None:
    """None if the last rows repeat themselves, as other rows might then do by chance."""
    last = hashes[-TAIL_ROWS:]
    stretches = _windows(last, _STRETCH_ROWS)
    if len(last) < TAIL_ROWS or len(np.unique(stretches)) < 0.9 * len(stretches):
        return None
    return int(_windows(last, TAIL_ROWS)[0])


def rows_through(tails: Sequence[int], segments: Iterable[Keys]) -> int:
    """How many rows there are up to the end of the last of these tails."""
    found, rows, carried = 0, 0, np.empty(0, np.uint64)
    for segment in segments:
        hashes, rows = np.concatenate((carried, segment)), rows + len(segment)
        matches = np.isin(_windows(hashes, TAIL_ROWS), np.array(tails, np.uint64))
        if matches.any():
            found = rows - int(matches[::-1].argmax())
        carried = hashes[1 - TAIL_ROWS :]
    return found


def _windows(hashes: Keys, size: int) -> Keys:
    """A hash of each `size` rows in a row. `size` is a power of two."""
    for step in 2 ** np.arange(size.bit_length() - 1):
        hashes = mix(mix(hashes[:-step].copy()) ^ hashes[step:])
    return hashes
