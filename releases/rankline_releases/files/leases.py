"""How a server tells `releases prune` which releases it still uses.

The system ends a lease with its process, so none is ever stale, and taking one needs no right to
write. Both the folder and the manifest are locked: a manifest may be replaced, and NFS does not
share a folder's lock between machines.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from rankline_contract.manifest.release import MANIFEST_FILE


def lease(folder: Path) -> ExitStack:
    """Keep a release from being pruned until the result is closed."""
    held = ExitStack()
    for path in (folder, folder / MANIFEST_FILE):
        # Loading reports a missing file, and where locks do not work, neither does pruning.
        with suppress(OSError):
            _lock(path, os.O_RDONLY, fcntl.LOCK_SH, held)
    return held


def is_leased(folder: Path) -> bool:
    manifest = folder / MANIFEST_FILE
    # NFS gives an exclusive lock only to a writer.
    mode = os.O_RDWR if os.access(manifest, os.W_OK) else os.O_RDONLY
    with ExitStack() as held:
        try:
            for path, flags in ((folder, os.O_RDONLY), (manifest, mode)):
                with suppress(FileNotFoundError, NotADirectoryError):
                    _lock(path, flags, fcntl.LOCK_EX | fcntl.LOCK_NB, held)
        except BlockingIOError:
            return True
    return False


def _lock(path: Path, flags: int, kind: int, held: ExitStack) -> None:
    descriptor = os.open(path, flags)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, kind)
