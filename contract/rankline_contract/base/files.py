"""Writes that either happen whole or leave the old content in place."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import StorageError

# Personal data is for its owner and group, and the umask may narrow that.
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o660, 0o770


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds.

    A `private` one exists already, empty, so that others can read it at no time.
    """
    scratch = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        access = _create_private(scratch, path) if private else None
        yield scratch
        if access is not None:
            # Some writers put a file of their own in its place.
            _give_access(scratch, access)
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def _create_private(scratch: Path, path: Path) -> os.stat_result:
    """Returns whose the file is to be: a rewrite must not lock out those who read `path`."""
    scratch.touch(_PRIVATE_FILE, exist_ok=False)
    access = (path if path.is_file() else scratch).stat()
    _give_access(scratch, access)
    return access


def _give_access(path: Path, access: os.stat_result) -> None:
    # Only root may give a file away, and some file systems have no owners or modes.
    for owner, group in ((-1, access.st_gid), (access.st_uid, -1)):
        with suppress(OSError):
            os.chown(path, owner, group)
    with suppress(PermissionError):
        path.chmod(access.st_mode & _PRIVATE_FILE | stat.S_IRUSR | stat.S_IWUSR)


def private_opener(path: str, flags: int) -> int:
    """For `open(..., opener=)`, where a file with personal data is written in place."""
    descriptor = os.open(path, flags, _PRIVATE_FILE)
    tighten(Path(path))
    return descriptor


def make_private_folder(path: Path) -> None:
    """Any parents that it lacks are made as usual."""
    path.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    tighten(path)


def tighten(*paths: Path) -> None:
    """Take all rights from others, on each of these that exists and that this user may change."""
    for path in paths:
        with suppress(OSError):
            if (mode := path.stat().st_mode) & stat.S_IRWXO:
                path.chmod(stat.S_IMODE(mode) & ~stat.S_IRWXO)


@contextmanager
def flocked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Lock a folder, or a file that is made if need be. Without `wait`, raises BlockingIOError."""
    # NFS gives an exclusive lock only to a writer, and a local disk to anyone.
    reading = path.is_dir() or (path.exists() and not os.access(path, os.W_OK))
    descriptor = os.open(path, os.O_RDONLY if reading else os.O_RDWR | os.O_CREAT, _PRIVATE_FILE)
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with replacing(path, private=private) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, *, private: bool = False) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n", private=private)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StorageError(f"{path} is missing.") from None
    except (OSError, ValueError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def read_versioned_json(path: Path, newest: int, oldest: int = 1) -> dict[str, Any]:
    """Read a JSON object whose `format_version` is from `oldest` to `newest`."""
    return check_version(read_json(path), path, newest, oldest)


def check_version(content: Any, path: Path, newest: int, oldest: int = 1) -> dict[str, Any]:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise StorageError(f"{path} is damaged: it has no format_version.")
    if version < oldest:
        raise StorageError(f"{path} has format version {version}, which no Rankline release wrote.")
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


def file_stamp(path: str) -> tuple[int, ...] | None:
    """It changes when the file is replaced, and is quick enough to take for each request."""
    try:
        found = os.stat(path)  # noqa: PTH116  (a Path takes twice as long)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
