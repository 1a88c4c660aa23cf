"""Stands between Triton and its owner, to clear up after either one ends in any way.

Run as `keeper.py OWNER_PID WORKSPACE COMMAND...`, with the standard library alone. It prints
Triton's pid, then waits until Triton exits or standard input closes, as it does when the owner
dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

SIGNALLED = 128
"""If a signal ends Triton, the keeper exits with this plus the signal's number."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LOOK_SECONDS = 0.25


def remove_files(workspace: Path) -> None:
    """Remove the workspace, and the shared memory regions that are named after it."""
    for region in Path("/dev/shm").glob(f"{workspace.name}*"):
        if region.is_file():
            region.unlink(missing_ok=True)
    shutil.rmtree(workspace, ignore_errors=True)


def _hide_regions(workspace: Path) -> None:
    """Requests pass through shared memory, which Triton opens to all whatever the umask."""
    for region in Path("/dev/shm").glob(f"{workspace.name}*"):
        # Anyone can put a link or a pipe there.
        with contextlib.suppress(OSError):
            file = os.open(region, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                os.fchmod(file, 0o600)
            finally:
                os.close(file)


def keep(owner: int, workspace: Path, command: list[str]) -> int:
    """Run Triton and return its exit code once it and all its stub processes are gone."""
    prctl = ctypes.CDLL(None).prctl
    # Orphaned stubs become our children, so we can wait for them.
    prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def detach() -> None:
        os.setpgid(0, 0)
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    triton = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=sys.stderr, preexec_fn=detach
    )
    try:
        print(triton.pid, flush=True)
        # A forked child of the owner can hold standard input open, hence the check of the parent.
        while os.getppid() == owner and not _has_exited(triton.pid):
            _hide_regions(workspace)
            readable, _, _ = select.select([sys.stdin, woken], [], [], _LOOK_SECONDS)
            if sys.stdin in readable or (readable and os.read(woken, 1)[0] != signal.SIGCHLD):
                break
    finally:
        os.killpg(triton.pid, signal.SIGKILL)
        triton.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-triton.pid, 0)
    return triton.returncode


def _has_exited(pid: int) -> bool:
    # Leaves it unreaped, so that the id of its process group cannot be reused before the kill.
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


if __name__ == "__main__":
    try:
        code = keep(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
    finally:
        remove_files(Path(sys.argv[2]))
    sys.exit(code if code >= 0 else SIGNALLED - code)
