"""What a replica and Redis spend on a list, on an event, and on keeping each worker current."""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import psutil

from rankline_client.bench import HttpTarget, Method, sweep
from rankline_contract.manifest.release import Release
from rankline_server.common.ports import LOOPBACK, free_port
from rankline_server.store.redis import layout

from .servers import HEADERS, WRITE_KEY, rankline_server
from .serving import shuffled_users, throughput

_STORED_EVENTS, _EVENTS_A_SECOND, _WORKERS, _ROUNDS = 20, 500, 2, 3
_READS = 100_000
_METHOD = Method(warmup_ms=0, measurement_interval_ms=700, max_trials=3)
_WRITING = {"Authorization": f"Bearer {WRITE_KEY}"}


def cores(groups: dict[str, list[psutil.Process]], work: Callable[[], object]) -> dict[str, float]:
    """That each group of processes keeps busy meanwhile."""

    def spent() -> np.ndarray:
        return np.array([sum(sum(p.cpu_times()[:2]) for p in each) for each in groups.values()])

    rounds = []
    for _ in range(_ROUNDS):
        before, started = spent(), time.perf_counter()
        work()
        rounds.append((spent() - before) / (time.perf_counter() - started))
    return dict(zip(groups, map(statistics.median, np.transpose(rounds)), strict=True))


def _program(name: str) -> str:
    return shutil.which(name) or f"build/tools/bin/{name}"


def saturated_read(redis: psutil.Process, port: int, user: str) -> float:
    """Redis's microseconds for one list's read, with so many callers that it never sleeps."""
    sha, before = hashlib.sha1(layout.READ.encode()).hexdigest(), sum(redis.cpu_times()[:2])
    command = [_program("redis-benchmark"), "-h", LOOPBACK, "-p", str(port), "-c", "200"]
    command += ["-n", str(_READS), "evalsha", sha, "1", layout.USERS + user, "null"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return round((sum(redis.cpu_times()[:2]) - before) / _READS * 1e6, 1)


def at_rate(target: HttpTarget, rate: float) -> None:
    (result,) = sweep(target, rates=[rate], method=_METHOD)
    if result.errors or result.fallbacks:
        raise SystemExit(f"Not every request was answered: {result.to_json()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--engine", default="triton")
    options, port, random = parser.parse_args(), free_port(), np.random.default_rng(0)
    users = shuffled_users(options.repository)[:1_000]
    items = list(Release.live(options.repository).pipeline.catalogue.ids)

    def event(user: str) -> dict[str, str]:
        return {"user_id": user, "item_id": items[random.integers(len(items))]}

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [_program("redis-server"), "--dir", folder]
        command += ["--bind", LOOPBACK, "--port", str(port), "--save", ""]
        command += ["--appendonly", "yes", "--appendfsync", "always"]
        redis = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(redis.kill)
        time.sleep(1)
        serving = _WORKERS, "--store", f"redis://{LOOPBACK}:{port}"
        server = stack.enter_context(rankline_server(options.repository, options.engine, *serving))
        groups = {"replica": server.family(), "Redis": [psutil.Process(redis.pid)]}

        url, bodies = f"{server.url}/v1/recommend", [{"user_id": user} for user in users]
        with httpx.Client(base_url=server.url, headers=_WRITING) as http:
            for user in users:
                stored = {"events": [event(user) for _ in range(_STORED_EVENTS)]}
                http.post("/v1/events", json=stored).raise_for_status()
        most, idle = throughput(url, bodies), cores(groups, lambda: time.sleep(3))
        listing = cores(groups, lambda: at_rate(HttpTarget(url, bodies, headers=HEADERS), most / 3))
        saturated = saturated_read(groups["Redis"][0], port, users[0])
        # Each is a first visit, which costs the most.
        posts = iter([{"events": [event(f"new-{n}")]} for n in range(60_000)])

        def post() -> None:
            some = [next(posts) for _ in range(5_000)]
            at_rate(HttpTarget(f"{server.url}/v1/events", some, headers=_WRITING), _EVENTS_A_SECOND)

        posting = cores(groups, post)
        other = stack.enter_context(rankline_server(options.repository, "local", *serving))
        groups["other replica"] = other.family()
        both_idle, both = cores(groups, lambda: time.sleep(3)), cores(groups, post)

    def each(busy: dict[str, float], rest: dict[str, float], rate: float) -> dict[str, float]:
        return {name: round((busy[name] - rest[name]) / rate * 1e6, 1) for name in rest}

    figures = {
        "most lists a second": round(most),
        "µs a list, at a third of that": each(listing, idle, most / 3),
        "µs a list in Redis, at its own limit": saturated,
        "µs an event": each(posting, idle, _EVENTS_A_SECOND),
        "µs an event, with a second replica": each(both, both_idle, _EVENTS_A_SECOND),
        "idle cores": idle,
        "idle cores, with a second replica": both_idle,
    }
    print(json.dumps(figures, indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main()
