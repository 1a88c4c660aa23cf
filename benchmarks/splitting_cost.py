"""`python -m benchmarks.splitting_cost REPOSITORY`: what variants and impressions cost.

Gateways in one process take turns with the same requests. There is no HTTP, which would hide it.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from rankline_client.bench import read_bodies
from rankline_contract.manifest.live import SLOTS
from rankline_server.common.options import GatewayOptions, WorkerSetup
from rankline_server.common.worker_protocol import Routing
from rankline_server.http.app import Gateway

_ROUNDS, _REQUESTS = 200, 50


async def seconds_each(app: Any, bodies: list[bytes], path: str = "/v1/retrieve") -> float:
    scope = {"type": "http", "method": "POST", "path": path, "headers": []}

    async def receive(body: bytes) -> dict[str, Any]:
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(message: dict[str, Any]) -> None:
        assert message.get("status", 200) == 200

    started = time.perf_counter()
    for body in bodies:
        await app(dict(scope), partial(receive, body), send)
    return (time.perf_counter() - started) / len(bodies)


async def measure(repository: Path, apps: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The median of each round's ratio to the first of `apps`."""
    samples = read_bodies(repository)[:_REQUESTS]
    bodies = [json.dumps(body | {"user_id": f"u{n}"}).encode() for n, body in enumerate(samples)]
    times: dict[str, list[float]] = {name: [] for name in apps}
    async with AsyncExitStack() as stack:
        for name, app in apps.items():
            await stack.enter_async_context(app.runtime.running())
            if "variant" in name:
                releases = app.runtime.releases
                releases.by_variant["b"] = releases.current
                releases.routing = Routing("salt", {"b": ((0, SLOTS // 2),)})
        for _ in range(_ROUNDS):
            for name, app in apps.items():
                times[name].append(await seconds_each(app, bodies))
    base = next(iter(times.values()))
    return {
        name: {
            "microseconds": round(statistics.median(own) * 1e6),
            "ratio": round(statistics.median(a / b for a, b in zip(own, base, strict=True)), 3),
        }
        for name, own in times.items()
    }


def gateways(repository: Path, folder: str) -> dict[str, Any]:
    logs = {"neither": None, "neither again": None, "a variant": None, "a variant, logged": folder}
    return {
        name: Gateway(
            WorkerSetup(repository, Path(folder), GatewayOptions(impression_log=log), place=place)
        )
        for place, (name, log) in enumerate(logs.items())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    repository = parser.parse_args().repository
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        print(json.dumps(asyncio.run(measure(repository, gateways(repository, folder))), indent=1))


if __name__ == "__main__":
    main()
