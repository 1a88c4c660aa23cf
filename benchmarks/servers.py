"""Starts the servers that the benchmarks measure, each on a free loopback port."""

from __future__ import annotations

import json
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

from .baseline_servers import SETTINGS_VARIABLE

_START_SECONDS = 120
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
    repository: Path, engine: str, workers: int = 1, *options: Any
) -> Iterator[Server]:
    """As it would be deployed: with its store, metrics and logs, and behind a key."""
    port, grpc_port = free_port(), free_port()
    command = ["rankline", "serve", "--repository", repository, "--engine", engine, "--port", port]
    command += ["--workers", workers, "--triton-grpc-port", grpc_port, *options]
    triton_url = f"{LOOPBACK}:{grpc_port}" if engine == "triton" else None
    keys = {READ_KEYS_VARIABLE: _READ_KEY, WRITE_KEYS_VARIABLE: WRITE_KEY}
    with _running(command, port, "/health/ready", keys, triton_url) as server:
        # The other workers may be a moment behind the first.
        time.sleep(workers - 1)
        yield server


@contextmanager
def baseline_server(workers: int = 1, threads: int = 1, **settings: Any) -> Iterator[Server]:
    port = free_port()
    command = ["uvicorn", "--factory", "benchmarks.baseline_servers:create", "--port", port]
    command += ["--host", LOOPBACK, "--workers", workers, "--no-access-log", "--no-proxy-headers"]
    variables = {
        SETTINGS_VARIABLE: json.dumps({"threads": threads, **settings}, default=str),
        "OMP_NUM_THREADS": str(threads),
    }
    with _running(command, port, "/pid", variables, distinct_replies=workers) as server:
        yield server


@contextmanager
def _running(
    module: list[Any],
    port: int,
    probe: str,
    variables: dict[str, str] | None = None,
    triton_url: str | None = None,
    distinct_replies: int = 1,
) -> Iterator[Server]:
    url, started, replies = f"http://{LOOPBACK}:{port}", time.perf_counter(), set()
    command = [sys.executable, "-m", *map(str, module)]
    fresh = httpx.Limits(max_keepalive_connections=0)
    with tempfile.TemporaryFile("w+") as log, httpx.Client(limits=fresh) as http:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (variables or {})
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
