"""`python -m benchmarks.switching RUN`: what a release switch and a failed Triton cost callers."""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil

import rankline
from rankline_client.bench import read_bodies
from rankline_releases.repository import Repository

from .servers import HEADERS, Server, rankline_server

_PAUSE_SECONDS = 0.005
_LONGEST_SECONDS = 60


class Caller:
    """Sends one request at a time, and keeps the longest wait."""

    def __init__(self, server: Server, body: dict[str, Any]) -> None:
        self._http = httpx.Client(base_url=server.url, headers=HEADERS, timeout=_LONGEST_SECONDS)
        self._body = body
        self.slowest = 0.0

    def seconds_until(self, wanted: Callable[[dict[str, Any]], bool]) -> float:
        started = time.perf_counter()
        while (sent := time.perf_counter()) - started < _LONGEST_SECONDS:
            reply = self._http.post("/v1/recommend", json=self._body).raise_for_status().json()
            self.slowest = max(self.slowest, time.perf_counter() - sent)
            if wanted(reply):
                return time.perf_counter() - started
            time.sleep(_PAUSE_SECONDS)
        raise SystemExit("The server did not get there.")

    def keep_calling(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        self.seconds_until(lambda _: time.perf_counter() > end)


def switches(repository: Path, engine: str, count: int) -> dict[str, float]:
    with rankline_server(repository, engine) as server:
        caller = Caller(server, read_bodies(repository)[0])
        (worker,) = [p for p in server.family() if "--multiprocessing-fork" in p.cmdline()]
        times, stalls, megabytes = [], [], []
        for turn in range(count):
            name, caller.slowest = "12"[turn % 2], 0.0
            Repository.at(repository).promote(int(name))
            times.append(caller.seconds_until(lambda reply, name=name: reply["release"] == name))
            caller.keep_calling(0.3)
            stalls.append(caller.slowest)
            megabytes.append(worker.memory_info().rss / 2**20)
    return {
        "seconds_to_switch": statistics.median(times),
        "slowest_request_ms": statistics.median(stalls) * 1000,
        "worker_mb_after_4": megabytes[3],
        f"worker_mb_after_{count}": megabytes[-1],
    }


def outage(repository: Path, harm: Callable[[psutil.Process], None]) -> dict[str, float]:
    with rankline_server(repository, "triton") as server:
        caller = Caller(server, read_bodies(repository)[0])
        harm(next(process for process in server.family() if process.name() == "tritonserver"))
        seconds = caller.seconds_until(lambda reply: reply["source"] != "model")
        seconds += caller.seconds_until(lambda reply: reply["source"] == "model")
    return {"seconds_to_recover": seconds, "slowest_request_ms": caller.slowest * 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        run, repository = parser.parse_args().run, Path(scratch, "repository")
        for _ in range(2):
            rankline.export(run, repository)
        results = {
            "local": switches(repository, "local", 40),
            "triton": switches(repository, "triton", 10),
            "killed": outage(repository, psutil.Process.kill),
            "frozen": outage(repository, psutil.Process.suspend),
        }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
