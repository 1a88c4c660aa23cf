"""Starts, watches and stops one Triton server."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from rankline_contract.errors import ServingError
from rankline_server.common.devices import CPU
from rankline_server.common.ports import LOOPBACK, bracketed, free_port, reachable, require_free

from . import install, keeper

_START_SECONDS = 600.0
_DRAIN_SECONDS = 5.0
_LAST_BATCH_SECONDS = 0.1
_POLL_SECONDS = 0.01
_PORT_ATTEMPTS = 3
_LOG_BYTES = 1 << 16

# Triton puts paths into a shell command unquoted.
# The whole path of a Unix socket has at most 107 bytes.
_PLAIN_PATH = re.compile(r"[\w./-]{1,75}", re.ASCII)

_LISTENING = "Started Metrics Service"
_PORT_LOST = re.compile(r"failed to start \w+ service")
_DRAINED = "All models are stopped, unloading models"
_LOAD_FAILED = re.compile(r"^E\d{4} .*\] \"?(failed to load |Poll failed )", re.MULTILINE)
_ERROR_LINE = re.compile(
    r"^(?:(?:E\d{4}|\[libprotobuf ERROR) .*?\] |error: )\"?(.*?)\"?$", re.MULTILINE
)
_WARMUP_FAILED = re.compile(r"The warmup of '.*' failed: .*")
# Triton takes a key only on its command line, which every user can read. So it is told to expect
# a header that no client can send: HTTP/2 forbids capitals in a header's name.
_CLOSED_CONTROLS = "model-repository,shared-memory,trace,logging:CLOSED=always"
_NO_GPU = re.compile("cuda|pinned", re.IGNORECASE)


class TritonProcess:
    """The pip build of Triton, serving exactly `models` from `repository`.

    gRPC listens on `host`, and cannot change the server. Metrics take a free port on loopback.
    Python models import from the virtual environment `environment`, by default this process's.
    The server ends when this process does, and the terminal's signals do not reach it.
    """

    def __init__(
        self,
        repository: Path,
        models: Sequence[str],
        *,
        host: str = LOOPBACK,
        grpc_port: int | None = None,
        environment: Path | None = None,
        device: str = CPU,
    ) -> None:
        self._repository = repository.absolute()
        self._models = list(dict.fromkeys(models))
        self._host = host
        self._wanted_port = grpc_port
        self._environment, self._device = environment, device
        self._keeper: subprocess.Popen[bytes] | None = None
        self._workspace: Path | None = None
        self._log: IO[bytes] | None = None
        self._last_log = ""
        self._grpc_port = self._metrics_port = 0
        self.pid: int | None = None
        """The id of the `tritonserver` process, between `start` and `stop`."""

    @property
    def running(self) -> bool:
        return self._keeper is not None and self._keeper.poll() is None

    @property
    def grpc_url(self) -> str:
        """`host:port`, as gRPC clients take it."""
        return f"{reachable(self._host)}:{self._grpc_port}"

    @property
    def http_socket(self) -> Path | None:
        """Triton's whole HTTP API, in a folder that only this user can enter. None when stopped."""
        workspace = self._workspace
        return None if workspace is None else workspace / "http"

    @property
    def metrics_url(self) -> str:
        return f"http://{LOOPBACK}:{self._metrics_port}/metrics"

    def __enter__(self) -> TritonProcess:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Return once the models have loaded and it listens. A failure leaves nothing running."""
        if self.running:
            raise ServingError("This Triton server is running already.")
        self._clear_up()
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            self._choose_ports()
            try:
                self._launch()
                self._wait_until_ready()
                return
            except BaseException as error:
                self._clear_up()
                # Triton binds its ports last, and another program can take one meanwhile.
                lost_port = isinstance(error, ServingError) and _PORT_LOST.search(str(error))
                if not (lost_port and attempts_left):
                    raise

    def stop(self) -> None:
        """Answer the queued requests, then end Triton and remove all that it made."""
        try:
            self._drain()
        finally:
            self._clear_up()

    def kill(self) -> None:
        """End Triton at once, frozen or not, and remove all that it made."""
        self._clear_up()

    def log_tail(self, lines: int = 30) -> str:
        """The end of Triton's log, also after it has stopped."""
        return "\n".join(self._read_log().splitlines()[-lines:])

    def _drain(self) -> None:
        """Begin Triton's own shutdown, up to where it would spend seconds unloading models."""
        if not self.running or self.pid is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.running and time.monotonic() < deadline and _DRAINED not in self._read_log():
            time.sleep(_POLL_SECONDS)
        # Triton reports empty queues without counting a batch that is being computed.
        time.sleep(_LAST_BATCH_SECONDS)

    def _choose_ports(self) -> None:
        require_free(self._host, self._wanted_port or 0, "--triton-grpc-port")
        ports = [self._wanted_port] if self._wanted_port else []
        while len(ports) < 2:
            ports = list(dict.fromkeys([*ports, free_port()]))
        self._grpc_port, self._metrics_port = ports

    def _launch(self) -> None:
        parent = tempfile.gettempdir() if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
        workspace = self._workspace = Path(tempfile.mkdtemp(prefix="rankline-triton-", dir=parent))
        binary, variables = install.prepare(workspace, self._environment, self._device)
        (workspace / "models").symlink_to(self._repository)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as Triton)
        watch = [sys.executable, "-I", "-S", keeper.__file__, str(os.getpid()), str(workspace)]
        self._keeper = subprocess.Popen(
            [*watch, str(binary), *self._options(workspace)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=variables,
            start_new_session=True,
        )
        assert self._keeper.stdout is not None
        with self._keeper.stdout as announcement:
            pid = announcement.readline()
        if not pid:
            raise ServingError(f"{binary} cannot be run:\n{self.log_tail(1)}")
        self.pid = int(pid)

    def _options(self, workspace: Path) -> list[str]:
        return [
            f"--model-repository={workspace / 'models'}",
            "--model-control-mode=explicit",
            *(f"--load-model={model}" for model in self._models),
            # Completing a config would start every model's interpreter twice.
            "--disable-auto-complete-config",
            f"--backend-directory={workspace / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={workspace.name}",
            f"--grpc-address={bracketed(self._host)}",
            f"--grpc-port={self._grpc_port}",
            f"--grpc-restricted-protocol={_CLOSED_CONTROLS}",
            f"--http-address=unix:{self.http_socket}",
            # It opens no such port, but checks that the number differs from the others.
            "--http-port=0",
            # A load holds its thread, and the live release must not wait for the variants'.
            "--http-thread-count=32",
            f"--metrics-address={LOOPBACK}",
            f"--metrics-port={self._metrics_port}",
            "--allow-gpu-metrics=false",
            "--pinned-memory-pool-byte-size=0",
        ]

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while _LISTENING not in (log := self._read_log()):
            # After a failed load Triton would take seconds to exit.
            if not self.running or _LOAD_FAILED.search(log):
                raise self._failure("Triton could not start")
            if time.monotonic() > deadline:
                raise self._failure(f"Triton was not ready after {_START_SECONDS:.0f} seconds")
            time.sleep(_POLL_SECONDS)

    def _failure(self, summary: str) -> ServingError:
        log = self._read_log()
        errors = [line for line in _ERROR_LINE.findall(log) if not _NO_GPU.match(line)]
        errors = errors or _WARMUP_FAILED.findall(log)
        # The log escapes line breaks, and a Python traceback follows "At:".
        causes = [line.partition(r"\n\nAt:")[0].replace(r"\n", "\n") for line in errors]
        detail = "\n".join(dict.fromkeys(causes)) or self.log_tail(10)
        if self._workspace is not None:
            detail = detail.replace(str(self._workspace / "models"), str(self._repository))
        if self._keeper is not None and (code := self._keeper.poll() or 0) > keeper.SIGNALLED:
            summary += f" ({signal.strsignal(code - keeper.SIGNALLED)})"
        return ServingError(f"{summary}:\n{detail}")

    def _read_log(self) -> str:
        if self._log is None:
            return self._last_log
        file = self._log.fileno()
        start = max(0, os.fstat(file).st_size - _LOG_BYTES)
        return os.pread(file, _LOG_BYTES, start).decode(errors="replace")

    def _clear_up(self) -> None:
        if self._keeper is not None:
            assert self._keeper.stdin is not None
            self._keeper.terminate()
            self._keeper.stdin.close()
            self._keeper.wait()
        if self._workspace is not None:
            keeper.remove_files(self._workspace)
        if self._log is not None:
            self._last_log = self._read_log()
            self._log.close()
        self._keeper = self._workspace = self._log = self.pid = None
