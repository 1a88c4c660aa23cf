"""One gateway process. It accepts on the supervisor's socket and ends when the supervisor does."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import socket
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from rankline_contract.errors import RanklineError

DRAIN_SECONDS = 10


@dataclass(frozen=True)
class Assignment:
    repository: Path
    entry_model: str
    release: int
    triton_url: str | None
    """None for the local engine."""


def work(assignment: Assignment, listener: socket.socket, report: Connection) -> None:
    """Serve until told to stop. `report` gets None once loaded, or the error that prevented it."""
    # Ctrl-C reaches the whole process group, and the supervisor decides the order of stopping.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    import uvicorn
    from threadpoolctl import threadpool_limits

    from rankline_contract.release import Release

    from .engines import LocalEngine, TritonEngine
    from .gateway import create_gateway

    # The pipeline's products are small, and BLAS threads would spin on the other workers' cores.
    threadpool_limits(1)
    try:
        release = Release(assignment.repository, assignment.entry_model, assignment.release)
        url = assignment.triton_url
        app = create_gateway(release, TritonEngine(release, url) if url else LocalEngine(release))
    except RanklineError as error:
        report.send(error)
        return
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    config.load()
    # A full collection over the imported libraries would stall requests for milliseconds.
    gc.freeze()
    report.send(None)
    uvicorn.Server(config).run([listener])


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
