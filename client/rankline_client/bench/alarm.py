"""Wakes the event loop at an exact time.

The loop's own timers count in milliseconds, which is as long as a whole request may take. Linux has
a timer that the loop can watch like a socket, and that counts in nanoseconds.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import struct
import sys
import time
from collections.abc import Callable

_ABSOLUTE_TIME = 1


class Alarm:
    """Calls `ring` at the `time.monotonic()` last given to `set`. It may also ring early."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.TimerHandle | None = None
        self._descriptor = -1
        if sys.platform == "linux":
            # The standard library has these calls only from Python 3.13.
            self._libc = ctypes.PyDLL(None)
            self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._descriptor >= 0:
            self._loop.add_reader(self._descriptor, ring)

    def set(self, when: float) -> None:
        """`ring` must call this or `close`: either one silences the alarm."""
        if self._descriptor >= 0:
            setting = struct.pack("4l", 0, 0, *divmod(int(when * 1e9) + 1, 10**9))
            self._libc.timerfd_settime(self._descriptor, _ABSOLUTE_TIME, setting, None)
        else:
            self._handle = self._loop.call_later(max(when - time.monotonic(), 0), self._ring)

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1
