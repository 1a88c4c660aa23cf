"""Opens and replaces files that their owner may have compressed, or may delete by age."""

from __future__ import annotations

import bz2
import gzip
import json
import lzma
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rankline_contract.base.files import replacing, write_text
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import Erased, erased_to_json

from ..copies.registry import COMPRESSED

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def opened(path: Path, mode: str = "rb") -> IO[bytes]:
    if path.suffix in COMPRESSED and path.suffix not in _OPENERS:
        raise StorageError(f"{path.name} cannot be rewritten. Unpack it, or delete it.")
    return _OPENERS.get(path.suffix, open)(path, mode)


def keep_age(file: Path | int, before: os.stat_result) -> None:
    # Only the owner may set it.
    with suppress(PermissionError):
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def rewriting(path: Path) -> Iterator[Path]:
    before = path.stat()
    with replacing(path.resolve(), private=True) as scratch:
        yield scratch
        keep_age(scratch, before)


def write_erased(path: Path, erased: Erased) -> None:
    write_text(path, json.dumps(erased_to_json(erased)) + "\n", private=True)
