"""The files of a run that hold personal data, and how a run stays checkable when they change.

An erasure never rewrites run.json, whose checksum names the run. A log that it has rewritten
carries its own checksum, the seal, so that replacing that one file is the whole commit.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np

from rankline_contract.base.arrays import Arrays, map_arrays
from rankline_contract.base.files import checksum, tighten, verify
from rankline_contract.errors import StorageError

FORMAT_VERSION = 5
REPORT_FILE = "report.html"
RUN_FILE, UNFINISHED_FILE = "run.json", "unfinished.json"
LOG_FILE, HISTORY_FILE = "log.safetensors", "history.safetensors"
SAMPLE_FILE, USERS_FILE = "sample.json", "users.safetensors"
CHECKPOINTS, ENCODED_ROWS = "checkpoints", "encoded-rows"
NIGHTLY_FILE = "nightly.txt"
"""Marks a run that was trained for one repository and has gone to no other."""
LOCK_FILE = ".lock"
"""Held by a training."""
PERSONAL_FILES = (HISTORY_FILE, LOG_FILE, SAMPLE_FILE, USERS_FILE)
_PRIVATE = (*PERSONAL_FILES, "user_codes.json", CHECKPOINTS, ENCODED_ROWS)
_SEAL = "seal"


def tighten_run(folder: Path) -> None:
    tighten(*(folder / name for name in _PRIVATE))


def verify_run(folder: Path, checksums: dict[str, str]) -> None:
    verify(folder, {name: value for name, value in checksums.items() if name != LOG_FILE})
    if LOG_FILE in checksums:
        verify_log(folder / LOG_FILE, checksums[LOG_FILE])


def verify_log(path: Path, recorded: str) -> None:
    if path.is_file() and checksum(path) == recorded:
        return
    arrays = map_arrays(path)
    if not np.array_equal(arrays.get(_SEAL, ()), sealed(arrays, recorded)[_SEAL]):
        raise StorageError(f"{path} is damaged: its checksum differs from the recorded one.")


def sealed(arrays: Arrays, recorded: str) -> Arrays:
    """The seal covers the checksum `recorded` in run.json too, so no other run's log can pass."""
    digest = hashlib.sha256(recorded.encode())
    for name in sorted(arrays.keys() - {_SEAL}):
        array = np.ascontiguousarray(arrays[name])
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return arrays | {_SEAL: np.frombuffer(digest.digest(), np.uint8)}
