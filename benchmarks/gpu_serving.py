"""Serving on a GPU beside the same machine's CPU: equal scores, and a million items' throughput."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import httpx
import numpy as np
import onnxruntime

import rankline
from rankline.commands.demo import DATA
from rankline_client.bench import HttpTarget, Method, sweep
from rankline_server.common.cores import default_workers
from rankline_server.supervisor.triton import install

from .servers import HEADERS, rankline_server
from .serving import shuffled_users
from .synthetic_catalogue import Shop

TOLERANCE, _P99_MS = 1e-3, 20
_QUICK = {"retrieval.epochs": 1, "ranker.epochs": 1, "ranker.keep": "always", "refit": False}
_METHOD = Method(warmup_ms=500, measurement_interval_ms=500, max_trials=3)


def prepare(folder: Path, device: str, items: int) -> None:
    """Train on the device, and export. Nothing here is timed."""
    settings = _QUICK | {"device": device, "ranker.max_users": 500}
    run = rankline.train(DATA / "events.csv.xz", folder / "run", settings=settings, quiet=True)
    for model_format in ("onnx", "torchscript"):
        rankline.export(run, folder / model_format, format=model_format, quiet=True)
    Shop.of(items).save_run(folder / "shop")
    options: Any = {"format": "torchscript", "index": "exact", "force": True, "quiet": True}
    rankline.export(folder / "shop", folder / "large", **options)


def differences(folder: Path, device: str) -> dict[str, float | str]:
    """The largest difference from the CPU's scores, or why an engine could not be tried."""
    users, found = shuffled_users(folder / "onnx")[:50], dict[str, float | str]()
    on_cpu = rankline.load(folder / "onnx")
    expected = [[item.score for item in on_cpu.recommend(user, time=0).items] for user in users]
    has_onnx = device == "cpu" or "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    for model_format in ("torchscript", "onnx"):
        for engine in ("local", "triton"):
            name = f"{model_format}, {engine}"
            if model_format == "onnx" and not has_onnx:
                found[name] = "Not run: onnxruntime-gpu is not installed."
            elif engine == "triton" and (obstacle := install.obstacle()):
                found[name] = f"Not run: {obstacle}"
            else:
                with rankline_server(
                    folder / model_format, engine, 1, "--device", device
                ) as server:
                    served = [_scores(server.url, user) for user in users]
                found[name] = float(np.abs(np.subtract(served, expected)).max())
    return found


def _scores(url: str, user: str) -> list[float]:
    reply = httpx.post(f"{url}/v1/recommend", json={"user_id": user, "time": 0}, headers=HEADERS)
    assert "degraded" not in reply.raise_for_status().json()
    return [item["score"] for item in reply.json()["items"]]


def capacity(repository: Path, device: str) -> dict[str, float]:
    """Requests a second: the most, and the most tenths of that whose p99 is under 20 ms."""
    bodies, workers = [{"user_id": user} for user in shuffled_users(repository)], default_workers()
    with rankline_server(
        repository, "local", workers, "--device", device, "--max-wait", 5
    ) as server:
        target = HttpTarget(f"{server.url}/v1/recommend", bodies, headers=HEADERS)
        (full,) = sweep(target, concurrency=[16 * workers], method=_METHOD)
        if full.errors or full.fallbacks:
            raise SystemExit(f"Not every request was answered: {full.to_json()}")
        for tenths in (9, 7, 5, 3, 1):
            (level,) = sweep(target, rates=[full.throughput * tenths / 10], method=_METHOD)
            if level.p99_ms < _P99_MS and not (level.errors or level.fallbacks):
                return {"most": full.throughput, "under 20 ms": level.throughput}
    return {"most": full.throughput, "under 20 ms": 0}
