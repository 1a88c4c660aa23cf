"""The A/B report, from a process of its own, since it reads the whole log and store."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterable

from starlette.exceptions import HTTPException

from rankline_server.common.background import in_thread
from rankline_server.common.options import WorkerSetup
from rankline_server.store import NO_STORE

_MOST_SECONDS = 120


async def report(setup: WorkerSetup, options: Iterable[str]) -> bytes:
    """As `rankline variants report --json` prints it."""
    if (log := setup.options.impression_log) is None:
        raise HTTPException(409, "This gateway keeps no impression log. Start it with --shown-log.")
    command = [sys.executable, "-m", "rankline", "variants", "report", "--json", *options]
    command += [f"--repository={setup.repository.absolute()}", f"--shown-log={log}"]
    # A store's URL may hold a password, and `ps` shows arguments.
    variables = {"RANKLINE_STORE": setup.options.store or NO_STORE}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    pipes = subprocess.PIPE
    # With -m, modules in the working folder would come first.
    process = subprocess.Popen(
        command, stdout=pipes, stderr=pipes, cwd=os.sep, env=os.environ | variables
    )
    try:
        found, errors = await in_thread(process.communicate, None, _MOST_SECONDS)
    except subprocess.TimeoutExpired:
        detail = "The log is too long for the console. Run `rankline variants report`."
        raise HTTPException(409, detail) from None
    finally:
        process.kill()
    if process.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise HTTPException(409, cause.removeprefix("Error: ") or "The report failed.")
    return found
