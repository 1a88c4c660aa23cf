"""`--nproc`: torchrun's agent for one machine, run in this process."""

from __future__ import annotations

import logging
import os
import signal
import sys
import uuid

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from .ranks import LAUNCHER_VARIABLE

_SIGNALLED = 128


def launch(processes: int, arguments: list[str]) -> int:
    """Run `python -m rankline ARGUMENTS` on each rank, and return an exit code."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // processes, 1)))
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # A rank explains its own failure.
    for part in ("", ".multiprocessing.api", ".agent.server.api"):
        logging.getLogger(f"torch.distributed.elastic{part}").setLevel(logging.CRITICAL)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    try:
        elastic_launch(config, sys.executable)("-m", "rankline", *arguments)
    except ChildFailedError as failure:
        # The agent ends the other ranks by SIGTERM, and its clock cannot tell which came first.
        place, first = min(failure.failures.items(), key=lambda f: f[1].exitcode == -signal.SIGTERM)
        if first.exitcode > 0:
            return first.exitcode
        print(
            f"Rank {place} ended by {first.signal_name()}. Repeat with --resume.", file=sys.stderr
        )
        return _SIGNALLED - first.exitcode
    except SignalException as stopped:
        return _SIGNALLED + stopped.sigval
    return 0
