"""How a SQLite store's files are made, opened and shared between processes."""

from __future__ import annotations

import fcntl
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from rankline_contract.base.files import tighten
from rankline_contract.errors import ConfigError

from ..base import FORMAT_VERSION, missing
from .layout import upgrade, version_of

LOCK_SECONDS = 2.0
WRITE_LOCK, PURGE_LOCK = "-write.lock", "-purge.lock"

_START_SECONDS = 10.0
_POLL_SECONDS = 0.001
_PRIVATE = 0o660
_NETWORK_FILE_SYSTEMS = re.compile(
    r"(fuse\.)?(nfs4?|cifs|smb3|smbfs|afpfs|afs|davfs|webdav|sshfs|beegfs|ceph|ceph-fuse|glusterfs"
    r"|gpfs|lustre|juicefs|blobfuse2?|gcsfuse|mountpoint-s3|rclone|s3fs)"
)


def is_frozen(path: Path) -> bool:
    """No writer has it open, and a reader could not make the files that it shares with one."""
    return not os.access(path.resolve().parent, os.W_OK) and not beside(path, "-wal").exists()


def connect(path: Path, lock_seconds: float, frozen: bool = False) -> sqlite3.Connection:
    address = f"{path.resolve().as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
    database = sqlite3.connect(
        address, timeout=lock_seconds, isolation_level=None, check_same_thread=False, uri=True
    )
    # On macOS a plain fsync leaves the data in the drive's cache. Even a reader needs this: the
    # last connection to close copies the log into the file.
    database.execute("PRAGMA fullfsync = ON")
    return database


def beside(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}{suffix}")


class Writer:
    """The one way to write to a store or to checkpoint it. It belongs to one thread.

    Up to SQLite 3.51.2, a commit during another connection's checkpoint can corrupt the file
    (sqlite.org/wal.html#walresetbug). SQLite's own locks allow the two at once, and this lock does
    not. The automatic checkpoint is a part of COMMIT, and so inside it. The one on closing runs
    only when no other connection is open.
    """

    def __init__(self, path: Path, lock_seconds: float = LOCK_SECONDS) -> None:
        self.path, self._lock_seconds = path, lock_seconds
        self._database: sqlite3.Connection | None = None
        self._lock: int | None = None

    @contextmanager
    def locked(self) -> Iterator[sqlite3.Connection]:
        try:
            lock = self._take_lock()
            if self._database is None:
                self._database = connect(self.path, self._lock_seconds)
                self._database.execute("PRAGMA synchronous = FULL")
                self._database.execute("PRAGMA secure_delete = ON")
            yield self._database
        except BaseException:
            # This rolls back, whatever state the failure left.
            self.close()
            raise
        fcntl.flock(lock, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
        if self._lock is not None:
            os.close(self._lock)
        self._database = self._lock = None

    def _take_lock(self) -> int:
        if self._lock is None:
            self._lock = open_lock(self.path, WRITE_LOCK)
        deadline = time.monotonic() + self._lock_seconds
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return self._lock
            time.sleep(_POLL_SECONDS)
        raise sqlite3.OperationalError("database is locked")


def prepare_file(path: Path) -> None:
    """Create the store, or check that this file is one and can be written, and upgrade it."""
    try:
        _require_local_disk(path)
        # SQLite gives its other files this one's mode.
        with suppress(FileExistsError):
            os.close(os.open(path.resolve(), os.O_CREAT | os.O_EXCL, _PRIVATE))
        _check(path)
        if not os.access(path, os.W_OK):
            raise OSError("it is read-only")
        with closing(Writer(path, _START_SECONDS)) as writer, writer.locked() as database:
            # Also for a copy made by `VACUUM INTO`, which has left WAL mode.
            database.execute("PRAGMA journal_mode = WAL")
            if (version := version_of(database, path)) < FORMAT_VERSION:
                upgrade(database, version)
            database.execute("SELECT count(*) FROM sessions, changes WHERE 0")
    except (sqlite3.Error, OSError) as error:
        raise ConfigError(
            f"Cannot use {path} as the store: {error}. It must be a Rankline store, or a new "
            "file, in a folder that can be written. Choose another with --store."
        ) from error


def require_file(path: Path) -> None:
    """Check that a store is there, and leave its content as it is."""
    try:
        if path.exists():
            _require_local_disk(path)
            if _check(path):
                return
    except (sqlite3.Error, OSError) as error:
        raise ConfigError(f"Cannot read the store {path}: {error}. Check --store.") from error
    raise missing(path)


def _check(path: Path) -> int:
    """Returns the version. Once the file is known to be a store, it is closed to others."""
    with closing(connect(path, _START_SECONDS, is_frozen(path))) as database:
        version = version_of(database, path)
    suffixes = "", "-wal", "-shm", "-journal", WRITE_LOCK, PURGE_LOCK
    tighten(*(beside(path, suffix) for suffix in suffixes))
    return version


def open_lock(path: Path, suffix: str) -> int:
    """Whoever may write to the store must be able to open its lock, also if root made it."""
    file, store = beside(path, suffix), path.stat()
    try:
        lock = os.open(file, os.O_CREAT | os.O_EXCL, _PRIVATE)
    except FileExistsError:
        return os.open(file, os.O_RDONLY)
    with suppress(OSError):
        os.fchmod(lock, store.st_mode & _PRIVATE)
        os.fchown(lock, store.st_uid if os.geteuid() == 0 else -1, store.st_gid)
    return lock


def _require_local_disk(path: Path) -> None:
    path = path.resolve()
    # Of two mounts on one folder, the later hides the earlier.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "")
    if _NETWORK_FILE_SYSTEMS.fullmatch(kind):
        raise ConfigError(
            f"{path} is on a network file system ({kind}), where SQLite can lose or corrupt data. "
            "Give --store a file on a local disk, or a Redis URL. To keep the events of a store "
            "that is there, stop its gateway and move the file, with any -wal file beside it."
        )
