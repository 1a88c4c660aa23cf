"""How many processes this machine has cores for."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

# Each takes 100 MB and more, so a default must not grow with the largest machines.
_MOST = 8
# A container's quota and its period, in versions 2 and 1 of cgroups.
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for files in _QUOTAS:
        # No limit is spelled "max", or -1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def default_workers() -> int:
    return min(usable_cores(), _MOST)


def default_instances() -> int:
    """Of each model in Triton, which has about half as much to do as the workers."""
    return max(default_workers() // 2, 1)
