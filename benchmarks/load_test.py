"""`make load-test`: fails on an error, a wrong answer, or a route that has lost a quarter.

A quickly trained release is loaded on both engines. Answers under load must equal those given one
at a time. Throughput is a share of a bare handler's, measured in turns with it.
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import rankline
from rankline.commands.demo import DATA
from rankline_client.bench import HttpTarget, Method, answers, sweep
from rankline_training.reading import read_events

from . import callers
from .servers import HEADERS, fastapi_server, rankline_server
from .serving import shuffled_users

# Each route's share as it was last measured. Raise one when its route has become faster.
_SHARES = {
    "/v1/retrieve, local": 1.4,
    "/v1/recommend, local": 0.65,
    "/v1/recommend, triton": 0.57,
    "gRPC recommend": 0.53,
}
_LEAST_KEPT = 0.75
# A busy machine slows any one round, so a route that seems slow gets more.
_ROUNDS, _ATTEMPTS = 3, 4
_METHOD = Method(warmup_ms=150, measurement_interval_ms=250, max_trials=2)
_QUICK = {"retrieval.epochs": 1, "ranker.epochs": 1, "ranker.keep": "always", "refit": False}


def _throughput(target: HttpTarget, expected: Any = None) -> float:
    (result,) = sweep(target, concurrency=[callers.CALLERS], method=_METHOD, expected=expected)
    if result.errors or result.fallbacks or result.wrong:
        raise SystemExit(f"Not every answer of {target.name} was right: {result.to_json()}")
    return result.throughput


def _holds(name: str, trial: Callable[[], float], bare: HttpTarget) -> bool:
    least = _SHARES[name] * _LEAST_KEPT
    for _ in range(_ATTEMPTS):
        share = statistics.median(trial() / _throughput(bare) for _ in range(_ROUNDS))
        print(f"{name}: {share:.2f} of the bare handler, where the least is {least:.2f}")
        if share >= least:
            return True
    return False


def main() -> None:
    held = []
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch, "repository")
        log = read_events(DATA / "events.csv.xz").frame.head(80_000)
        settings = _QUICK | {"serve": "models"}
        run = rankline.train(log, Path(scratch, "run"), settings=settings, quiet=True)
        rankline.export(run, repository, quiet=True)
        users = shuffled_users(repository)[:300]
        bodies = [{"user_id": user} for user in users]
        histories = itertools.cycle(callers.history_tensors(repository, users))
        with fastapi_server(repository) as plain:
            bare = HttpTarget(f"{plain.url}/bare", bodies)
            for engine in ("local", "triton"):
                with rankline_server(repository, engine) as ours:
                    for route in ("/v1/retrieve", "/v1/recommend"):
                        target = HttpTarget(ours.url + route, bodies, headers=HEADERS)
                        _throughput(target, answers(target))
                        if (name := f"{route}, {engine}") in _SHARES:
                            held.append(_holds(name, partial(_throughput, target), bare))
                    if ours.triton_url:
                        calling = partial(callers.grpc_rate, ours.triton_url, histories, 0.6)
                        held.append(_holds("gRPC recommend", calling, bare))
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
