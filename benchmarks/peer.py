"""Runs rectools_peer.py in the environment that `make build/rectools/installed` makes."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PYTHON = Path("build/rectools/bin/python")
# What Rankline's trainer sets for itself, so that the allocator favours neither.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@contextmanager
def rectools(**job: Any) -> Iterator[subprocess.Popen[str]]:
    if not _PYTHON.exists():
        raise SystemExit("RecTools is not installed. Run `make build/rectools/installed`.")
    script = Path(__file__).with_name("rectools_peer.py")
    command = [str(_PYTHON), "-W", "ignore", str(script), json.dumps(job, default=str)]
    environment = os.environ | _KEEP_FREED_MEMORY
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as peer:
        try:
            yield peer
        finally:
            peer.terminate()


def next_result(peer: subprocess.Popen[str]) -> Any:
    line = peer.stdout.readline() if peer.stdout else ""
    if not line:
        raise SystemExit("RecTools stopped early. Its error is above.")
    return json.loads(line)
