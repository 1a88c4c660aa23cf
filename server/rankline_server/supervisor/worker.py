"""One gateway process. It accepts on the supervisor's socket and ends when the supervisor does."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import socket
import threading
from contextlib import suppress
from importlib import import_module

from rankline_contract.errors import RanklineError

from ..common.options import WorkerSetup
from ..common.worker_protocol import WorkerState, encode
from ..engines.runners import import_runtime
from ..loading.release import DRAIN_SECONDS

# With the default, the objects of the requests under way would start a collection in each batch.
_NEW_OBJECTS_A_COLLECTION = 5_000


def work(setup: WorkerSetup, listener: socket.socket, supervisor: socket.socket) -> None:
    """Serve until told to stop."""
    # Ctrl-C reaches the whole process group, and the supervisor decides the order of stopping.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _serve(setup, listener, supervisor)
    except RanklineError as error:
        with suppress(OSError):
            supervisor.sendall(encode(WorkerState(fatal=str(error))))


def _serve(setup: WorkerSetup, listener: socket.socket, supervisor: socket.socket) -> None:
    import uvicorn
    from threadpoolctl import threadpool_limits

    from ..http.app import Gateway

    # The pipeline's products are small, and BLAS threads would spin on the other workers' cores.
    threadpool_limits(1)
    app = Gateway(setup, supervisor.dup())
    config = uvicorn.Config(
        app,
        http=app.runtime.connections.protocol,
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    config.load()
    if setup.triton_url:
        import_module("rankline_server.engines.triton.client")
    if setup.model_format == "onnx" or not setup.triton_url:
        import_runtime(setup.model_format)
    # A full collection over the imported libraries would stall requests for milliseconds. No
    # release is loaded yet: what is frozen is never collected.
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS_A_COLLECTION)
    try:
        uvicorn.Server(config).run([listener])
    finally:
        if app.startup_error is not None:
            raise app.startup_error


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
