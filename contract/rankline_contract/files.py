"""Writes that either happen whole or leave the old content in place."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import StorageError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds."""
    scratch = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StorageError(f"{path} is missing.") from None
    except (OSError, ValueError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON object whose `format_version` is at most `newest`."""
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise StorageError(f"{path} is damaged: it has no format_version.")
    if version > newest:
        raise StorageError(
            f"{path} has format version {version}, and this Rankline reads up to {newest}. "
            "Upgrade Rankline."
        )
    return content


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def verify(folder: Path, checksums: dict[str, str]) -> None:
    for name, expected in checksums.items():
        path = folder / name
        if not path.is_file():
            raise StorageError(f"{path} is missing.")
        if checksum(path) != expected:
            raise StorageError(f"{path} is damaged: its checksum differs from the recorded one.")
