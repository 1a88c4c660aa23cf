"""`python -m benchmarks.overload`: offers a heavy release three times what it can serve.

It fails unless successful throughput stays at 80% of the peak, and memory stays flat. The release
is a wide HSTU, barely trained on a synthetic log, since speed does not depend on what it learned.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import polars as pl

import rankline
from rankline_client.bench import HttpTarget, Method, read_bodies, sweep
from rankline_contract.base.files import write_json

from .servers import HEADERS, Server, rankline_server

_LEAST_SHARE, _MOST_GROWTH = 0.8, 0.02
_USERS, _ITEMS, _EVENTS = 64, 3_000, 200
_RECIPE = {
    "retrieval": {"width": 192, "blocks": 4, "max_length": _EVENTS, "start": "random", "epochs": 1},
    "refit": False,
}
_PEAK = Method(warmup_ms=300, measurement_interval_ms=1000, max_trials=3)


def heavy_release(folder: Path) -> Path:
    items = np.random.default_rng(0).integers(_ITEMS, size=_USERS * _EVENTS)
    log = pl.DataFrame({"user": np.arange(_USERS).repeat(_EVENTS), "item": items})
    run = rankline.train(log, folder / "run", recipe="hstu", settings=_RECIPE, quiet=True)
    rankline.export(run, folder / "repository", quiet=True)
    return folder / "repository"


def measure(server: Server, bodies: list[dict[str, Any]], seconds: float) -> dict[str, Any]:
    target = HttpTarget(f"{server.url}/v1/recommend", bodies, headers=HEADERS)

    def peak_now() -> float:
        return max(level.throughput for level in sweep(target, concurrency=[4, 16], method=_PEAK))

    before, done = peak_now(), threading.Event()
    megabytes: list[float] = []
    refusals: list[float] = []

    def watch() -> None:
        # A newcomer on a new connection is the one that a backlog in the kernel would hold up.
        fresh = httpx.Limits(max_keepalive_connections=0)
        with httpx.Client(headers=HEADERS, limits=fresh, timeout=60) as http:
            while not done.wait(0.25):
                started = time.perf_counter()
                if http.post(f"{server.url}/v1/recommend", json=bodies[0]).status_code == 503:
                    refusals.append(1000 * (time.perf_counter() - started))
                megabytes.append(sum(p.memory_info().rss for p in server.family()) / 2**20)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        # No request waits in the generator: each one that is due gets a connection.
        method = Method(
            warmup_ms=2000,
            measurement_interval_ms=seconds * 1000 / 3,
            max_trials=3,
            max_in_flight=4000,
            request_distribution="poisson",
        )
        (flooded,) = sweep(target, rates=[3 * before], method=method)
    finally:
        done.set()
        watcher.join()
    peak = max(before, peak_now())
    _, early, _, late = np.array_split(megabytes, 4)
    return {
        "peak": peak,
        "offered": 3 * before,
        "answered": flooded.throughput,
        "share": flooded.throughput / peak,
        "p50_ms": flooded.p50_ms,
        "p99_ms": flooded.p99_ms,
        "refusal_p50_ms": float(np.median(refusals)) if refusals else None,
        "megabytes_early": float(early.max()),
        "megabytes_late": float(late.max()),
        "errors": flooded.error_reasons,
        "fallbacks": flooded.fallbacks,
    }


def misses(result: dict[str, Any]) -> list[str]:
    checks = {
        f"under {_LEAST_SHARE:.0%} of the peak": result["share"] < _LEAST_SHARE,
        "memory grew": result["megabytes_late"] > (1 + _MOST_GROWTH) * result["megabytes_early"],
        "an error other than 503": any("503" not in reason for reason in result["errors"]),
        "fallbacks": result["fallbacks"] > 0,
    }
    return [miss for miss, happened in checks.items() if happened]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, help="your own release, in place of ours")
    parser.add_argument("--seconds", type=float, default=20, help="of overload, for each engine")
    parser.add_argument("--out", type=Path, default=Path("build/overload.json"))
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        repository = options.repository or heavy_release(Path(scratch))
        for engine in ("local", "triton"):
            with rankline_server(repository, engine) as server:
                results[engine] = measure(server, read_bodies(repository), options.seconds)
            print(engine, json.dumps(results[engine], indent=1), *misses(results[engine]), sep="\n")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    write_json(options.out, results)
    raise SystemExit(any(map(misses, results.values())))


if __name__ == "__main__":
    main()
