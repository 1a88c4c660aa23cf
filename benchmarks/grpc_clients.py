"""Rankline's HTTP/2 framing against `grpc.aio` and `grpclib`, end to end on the real Triton.

    pip install grpclib
    python -m benchmarks.grpc_clients --repository model_repository

Gateways that differ only in their gRPC client share one Triton, and so do load testers. All take
turns, round after round. The libraries pass bytes through, and keep no deadline as ours does.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import grpc
import grpclib.client
import grpclib.config
import numpy as np

from rankline.cli import main as rankline
from rankline_client.bench import GrpcTarget, HttpTarget, Method, read_bodies, read_samples, sweep
from rankline_client.rpc.channel import MODEL_INFER, GrpcChannel
from rankline_contract.manifest.release import Release
from rankline_server.common.ports import free_port

from .servers import Server, _running, rankline_server

_VARIABLE = "GRPC_CLIENT"
_METHOD = Method(warmup_ms=150, measurement_interval_ms=500, max_trials=1)

Ask = Callable[[bytes], Awaitable[bytes]]


def grpc_aio(address: str) -> tuple[Ask, Any]:
    options = {"grpc.minimal_stack": 1, "grpc.enable_retries": 0, "grpc.http2.bdp_probe": 0}
    options["grpc.http2.lookahead_bytes"] = 1 << 24
    channel = grpc.aio.insecure_channel(address, list(options.items()))
    return channel.unary_unary(MODEL_INFER, _registered_method=True), channel


class _Bytes:
    __content_subtype__ = "proto"
    encode = decode = staticmethod(lambda message, _: message)


def grpc_lib(address: str) -> tuple[Ask, Any]:
    host, port = address.split(":")
    windows = {f"http2_{kind}_window_size": 1 << 30 for kind in ("connection", "stream")}
    config = grpclib.config.Configuration(**windows)
    channel = grpclib.client.Channel(host, int(port), codec=_Bytes(), config=config)
    return grpclib.client.UnaryUnaryMethod(channel, MODEL_INFER, bytes, bytes), channel


LIBRARIES = {"grpc.aio": grpc_aio, "grpclib": grpc_lib}
STACKS = ("ours", *LIBRARIES)


def swap_client(name: str) -> None:
    connect = cache(LIBRARIES[name])

    async def call(self: GrpcChannel, message: bytes, timeout: float | None) -> bytes:
        return await connect(self._address.netloc)[0](message)

    GrpcChannel.call = call


class LibraryTarget(GrpcTarget):
    library: str

    @asynccontextmanager
    async def _connect(self, timeout: float) -> AsyncIterator[Any]:
        ask, channel = LIBRARIES[self.library](self._address)
        async with super()._connect(timeout) as sender, channel:
            sender._channel.call = lambda message, _: ask(message)
            yield sender


def model_samples(repository: Path) -> dict[str, Any]:
    """For the whole pipeline, and for the first tensor model, which is much quicker."""
    release = Release.live(repository)
    stage, inputs = next(release.warm_up())
    row = {
        name: {"content": a[0].ravel().tolist(), "shape": a.shape[1:]} for name, a in inputs.items()
    }
    return {
        "recommend": read_samples(repository)[:50],
        release.manifest.tensor_models[stage]: [row],
    }


def cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.family())


def measure(target: Any, concurrency: int, cpu: Callable[[], float]) -> tuple[float, float]:
    """Requests a second, and the client's microseconds of CPU for each."""
    before = cpu()
    (result,) = sweep(target, concurrency=[concurrency], method=_METHOD)
    if result.errors or result.fallbacks:
        raise SystemExit(f"Not every answer came from the model: {result.to_json()}")
    return result.throughput, (cpu() - before) / result.requests * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repository", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gateway", type=int, nargs="*", default=[32, 1], metavar="CONNECTIONS")
    parser.add_argument("--tester", type=int, nargs="*", default=[16], metavar="IN_FLIGHT")
    options = parser.parse_args()
    repository, trials = options.repository, defaultdict(dict)
    bodies, samples = read_bodies(repository), model_samples(repository)
    with ExitStack() as stack:
        triton = stack.enter_context(rankline_server(repository, "triton")).triton_url
        for name in STACKS:
            command = [__spec__.name, "serve", "--repository", repository, "--triton-url", triton]
            command += ["--port", port := free_port(), "--workers", options.workers]
            server = stack.enter_context(
                _running(command, port, "/health/ready", {_VARIABLE: name})
            )
            target = HttpTarget(f"{server.url}/v1/recommend", bodies)
            cpu = partial(cpu_seconds, server)
            for count in options.gateway:
                trials[f"Gateway, {count} in flight"][name] = partial(measure, target, count, cpu)
        for (model, sent), name, count in product(samples.items(), STACKS, options.tester):
            target = (GrpcTarget if name == "ours" else LibraryTarget)(triton, model, sent)
            target.library = name
            trial = partial(measure, target, count, time.process_time)
            trials[f"Load tester, {model}, {count} in flight"][name] = trial
        time.sleep(2)
        for title, clients in trials.items():
            compare(title, clients, options.rounds)


def compare(title: str, clients: dict[str, Callable[[], Any]], rounds: int) -> None:
    figures = defaultdict(list)
    for number in range(rounds + 1):
        # Turning the order round cancels a steady drift in the machine's speed.
        for name in list(clients)[:: -1 if number % 2 else 1]:
            figures[name].append(clients[name]())
    # The first round warms up.
    ours = np.array(next(iter(figures.values()))[1:])
    print(title)
    for name, rows in figures.items():
        rate, cpu = np.median(rows[1:], axis=0)
        low, share, high = statistics.quantiles(np.array(rows[1:])[:, 0] / ours[:, 0])
        print(
            f"  {name:20}{rate:6,.0f} a second, {share:.2f} of ours (quartiles {low:.2f} and "
            f"{high:.2f}), {cpu:,.0f} µs of CPU each",
            flush=True,
        )


# A gateway's workers import this module too.
if os.environ.get(_VARIABLE) in LIBRARIES:
    swap_client(os.environ[_VARIABLE])
if __name__ == "__main__":
    sys.exit(rankline() if _VARIABLE in os.environ else main())
