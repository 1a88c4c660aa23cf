"""A cursor names the items of the earlier pages, so it holds whatever has changed since."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable

import numpy as np

from ..catalogue.trends import item_key
from ..errors import RequestError

MOST_SHOWN = 5_000
"""A cursor of this many still fits a URL."""
_VERSION, _KEY_BYTES, _CHECK_BYTES = b"\1", 7, 4
MAX_CURSOR_LENGTH = 2 * _KEY_BYTES * MOST_SHOWN


def write_cursor(earlier: np.ndarray, item_ids: Iterable[str]) -> str:
    keys = np.array([*earlier.tolist(), *map(item_key, item_ids)], "<u8")
    content = _VERSION + keys.view(np.uint8).reshape(-1, 8)[:, :_KEY_BYTES].tobytes()
    return base64.urlsafe_b64encode(content + _check(content)).decode().rstrip("=")


def read_cursor(cursor: str) -> np.ndarray:
    """The items' keys."""
    if not cursor:
        return np.empty(0, np.uint64)
    try:
        content = base64.urlsafe_b64decode(cursor + "==")[1:-_CHECK_BYTES]
        rows = np.frombuffer(content, np.uint8).reshape(-1, _KEY_BYTES)
        keys = np.pad(rows, ((0, 0), (0, 8 - _KEY_BYTES))).view("<u8")[:, 0]
    except ValueError:
        keys = None
    # Decoding passes over stray characters, and this does not.
    if keys is None or write_cursor(keys, ()) != cursor:
        raise RequestError(
            'The cursor is damaged. Send a reply\'s next_cursor as it is, or "" for the first page.'
        )
    if len(keys) >= MOST_SHOWN:
        raise RequestError(f"Pages end after {MOST_SHOWN:,} items. Narrow the list with a filter.")
    return keys


def _check(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECK_BYTES, "little")
