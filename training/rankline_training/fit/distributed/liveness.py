"""Tells a lost rank from a slow one."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torch import distributed

from rankline_contract.errors import ConfigError, RanklineError

TIMEOUT_VARIABLE = "RANKLINE_RANK_TIMEOUT"
_DEFAULT_SECONDS, _MOST_SECONDS = 600, 7 * 86_400
# Silence is counted in beats, so that time for which the whole job was paused does not count.
_BEATS_IN_A_TIMEOUT = 20
_FINISHED = -(2**40)
# Long enough for the rank at fault to say why, and for torchrun then to end this one.
_LAST_WORDS_SECONDS = 10
# gloo raises plain RuntimeErrors, and so does NCCL once it has given up on a communicator.
_TRANSPORTS = ("gloo/transport", "NCCL")
_EXIT_CODE = 2


def timeout() -> timedelta:
    """How long any process group waits for a rank, and how long a rank may show no sign of life."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
    with suppress(ValueError):
        if 1 <= float(text) <= _MOST_SECONDS:
            return timedelta(seconds=float(text))
    raise ConfigError(f"{TIMEOUT_VARIABLE} takes seconds from 1 to {_MOST_SECONDS}, not {text!r}.")


@contextmanager
def explaining_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        from_transport = any(name in str(error) for name in _TRANSPORTS)
        if not (from_transport or isinstance(error, distributed.DistError)):
            raise
        time.sleep(_LAST_WORDS_SECONDS)
        raise RanklineError(_lost("another rank", str(error))) from error


@contextmanager
def heartbeat(store: distributed.Store, place: int, size: int) -> Iterator[None]:
    """Beat in the store, and end this process if the next rank stops. The others then follow."""
    stop, watched, seconds = threading.Event(), (place + 1) % size, timeout().total_seconds()

    def beat() -> None:
        last, missed, reason = 0, 0, f"no sign of life for {seconds:g} seconds"
        while missed < _BEATS_IN_A_TIMEOUT and not stop.wait(seconds / _BEATS_IN_A_TIMEOUT):
            try:
                store.add(f"beats/{place}", 1)
                beats = store.add(f"beats/{watched}", 0)
            except RuntimeError as error:
                missed, reason = missed + 1, str(error)
            else:
                last, missed = beats, missed + 1 if beats == last >= 0 else 0
        if not stop.is_set():
            # No exception reaches a thread that waits in a collective.
            print(f"Error: {_lost(f'rank {watched}', reason)}", file=sys.stderr, flush=True)
            os._exit(_EXIT_CODE)

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(1)
    # The store's host may have finished first.
    with suppress(RuntimeError):
        store.add(f"beats/{place}", _FINISHED)


def _lost(other: str, reason: str) -> str:
    first_line = reason.partition("\n")[0]
    return (
        f"Rank {os.environ['RANK']} has lost {other} ({first_line}). Look at that rank's output, "
        f"then repeat the command with --resume. If it was only slow, raise {TIMEOUT_VARIABLE}."
    )
