"""Starts the servers that the benchmarks measure, each on a free loopback port."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

import rankline
from rankline_server.common.options import READ_KEYS_VARIABLE, WRITE_KEYS_VARIABLE
from rankline_server.common.ports import LOOPBACK, free_port

from .peers.models import REPOSITORY_VARIABLE

_START_SECONDS = 120
_RELEASED, _BENTOML = Path("build/released").absolute(), Path("build/bentoml").absolute()
_PARTS = ("contract", "client", "server", "training", "kernels", "")
AS_RELEASED = {"PYTHONPATH": os.pathsep.join(str(_RELEASED / part) for part in _PARTS)}
"""With these variables, and from another folder than the checkout, Python runs commit 24e68d0."""
_DATA = Path(rankline.__file__).parent / "data" / "online-retail"
_RECIPE = {"retrieval": {"epochs": 1}, "ranker": {"epochs": 1, "keep": "always"}, "refit": False}
_READ_KEY, WRITE_KEY = secrets.token_hex(16), secrets.token_hex(16)
HEADERS = {"Authorization": f"Bearer {_READ_KEY}"}
"""Rankline checks the key. The baselines are sent it too, and do not."""


@dataclass(frozen=True)
class Server:
    url: str
    triton_url: str | None
    start_seconds: float
    process: psutil.Process

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def megabytes(self) -> float:
        """Of all its processes, with shared pages split among them."""
        return sum(process.memory_full_info().pss for process in self.family()) / 2**20


def quick_release(folder: Path) -> Path:
    """A repository with both stages on the bundled purchases, trained for one epoch."""
    events, items = _DATA / "events.csv.xz", _DATA / "items.csv.xz"
    run = rankline.train(events, folder / "run", items=items, settings=_RECIPE, quiet=True)
    rankline.export(run, folder / "repository", quiet=True)
    return folder / "repository"


@contextmanager
def rankline_server(
    repository: Path, engine: str, workers: int = 1, *options: Any, released: bool = False
) -> Iterator[Server]:
    """As it would be deployed: with its store, metrics and logs, and behind a key.

    Benchmarks repeat their users, so the user cache is off unless `options` turn it on.
    """
    port, grpc_port = free_port(), free_port()
    command = [sys.executable, "-m", "rankline", "serve", "--repository", repository.absolute()]
    command += ["--engine", engine, "--port", port, "--triton-grpc-port", grpc_port]
    command += ["--workers", workers, *([] if released else ["--user-cache", 0]), *options]
    triton_url = f"{LOOPBACK}:{grpc_port}" if engine == "triton" else None
    variables = {READ_KEYS_VARIABLE: _READ_KEY, WRITE_KEYS_VARIABLE: WRITE_KEY}
    variables |= AS_RELEASED if released else {}
    folder = _RELEASED if released else None
    with _running(command, port, "/health/ready", variables, triton_url, folder=folder) as server:
        # The other workers may be a moment behind the first.
        time.sleep(workers - 1)
        yield server


@contextmanager
def fastapi_server(repository: Path, workers: int = 1) -> Iterator[Server]:
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.peers.plain:create"]
    command += ["--host", LOOPBACK, "--port", port, "--workers", workers]
    command += ["--no-access-log", "--no-proxy-headers"]
    variables = {REPOSITORY_VARIABLE: str(repository), "OMP_NUM_THREADS": "1"}
    with _running(command, port, "/pid", variables, distinct_replies=workers) as server:
        yield server


@contextmanager
def bentoml_server(repository: Path, workers: int = 1) -> Iterator[Server]:
    port = free_port()
    command = [_BENTOML / "bin" / "bentoml", "serve", "benchmarks.peers.bento:Peer"]
    command += ["--host", LOOPBACK, "--port", port]
    with tempfile.TemporaryDirectory() as home:
        variables = {
            REPOSITORY_VARIABLE: str(repository),
            "WORKERS": str(workers),
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(Path("contract").absolute()),
            "BENTOML_HOME": home,
            "BENTOML_DO_NOT_TRACK": "True",
        }
        with _running(command, port, "/readyz", variables) as server:
            time.sleep(2 * (workers - 1))
            yield server


@contextmanager
def _running(
    arguments: list[Any],
    port: int,
    probe: str,
    variables: dict[str, str] | None = None,
    triton_url: str | None = None,
    distinct_replies: int = 1,
    folder: Path | None = None,
) -> Iterator[Server]:
    url, started, replies = f"http://{LOOPBACK}:{port}", time.perf_counter(), set()
    command = list(map(str, arguments))
    fresh = httpx.Limits(max_keepalive_connections=0)
    with tempfile.TemporaryFile("w+") as log, httpx.Client(limits=fresh) as http:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=folder, env=os.environ | (variables or {})
        )
        try:
            while len(replies) < distinct_replies:
                if process.poll() is not None or time.perf_counter() - started > _START_SECONDS:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()}")
                with suppress(httpx.HTTPError):
                    replies.add(http.get(url + probe).raise_for_status().text)
                time.sleep(0.02)
            yield Server(
                url, triton_url, time.perf_counter() - started, psutil.Process(process.pid)
            )
        finally:
            process.terminate()
            process.wait()
