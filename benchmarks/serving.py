"""`make benchmark DATA=ratings.dat`: Rankline's serving beside its peers, in one run.

Every server takes each of its set-ups in turn, round after round, so that a drifting machine
affects all alike. A figure is the median over the rounds, at the server's best set-up.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rankline
from rankline_client.bench import HttpTarget, Measurement, Method, answers, plot, read_bodies, sweep
from rankline_contract.base.files import write_json
from rankline_training.recommender.run import Run

from .peer import next_result, rectools
from .request_profile import profile
from .servers import HEADERS, Server, baseline_server, rankline_server

CORES = len(os.sched_getaffinity(0))
LOCAL, TRITON, RANKED = "/v1/retrieve, local", "/v1/retrieve, Triton", "/v1/recommend, Triton"
RANKED_LOCAL = "/v1/recommend, local"
EAGER, ONNX, GRPC, RECTOOLS = (
    "eager PyTorch route",
    "bare ONNX handler",
    "bare gRPC handler",
    "RecTools",
)
RATIOS = [(LOCAL, RECTOOLS), (LOCAL, EAGER), (LOCAL, ONNX)]
RATIOS += [(TRITON, RECTOOLS), (TRITON, GRPC), (RANKED, RECTOOLS)]

# Speed does not depend on how well the model has learned, so training is cut short.
_RECIPE = {
    "retrieval": {"width": 64, "blocks": 2, "max_length": 200, "time_bias": False, "minutes": 0.5},
    "ranker": {"keep": "always", "max_users": 1000, "epochs": 2},
    "exclude_seen": True,
}
_SATURATING = 32
_CURVE = [1, 2, 4, 8, 32]
_QUICK = Method(warmup_ms=200, measurement_interval_ms=400, max_trials=3)
_STEADY = Method(warmup_ms=500, measurement_interval_ms=3000, max_trials=3)

Entry = tuple[str, str]


def start_servers(stack: ExitStack, run: Path, repository: Path) -> dict[Entry, Server]:
    """By name and set-up. Idle servers take no CPU, so all stay up."""
    servers = {}
    for workers, threads in dict.fromkeys([(1, 1), (CORES, 1), (1, CORES)]):
        setup, options = f"{workers} x {threads}", {"repository": repository, "run": run}
        kinds = {EAGER: "eager", ONNX: "onnx"}
        if threads == 1:
            for engine, names in (("local", (LOCAL, RANKED_LOCAL)), ("triton", (TRITON, RANKED))):
                server = stack.enter_context(rankline_server(repository, engine, workers))
                servers |= {(name, setup): server for name in names}
            kinds[GRPC], options["triton_url"] = "grpc", server.triton_url
        for name, kind in kinds.items():
            started = baseline_server(workers, threads, kind=kind, **options)
            servers[name, setup] = stack.enter_context(started)
    return servers


def target(name: str, server: Server, bodies: list[dict[str, Any]]) -> HttpTarget:
    route = "recommend" if name in (RANKED, RANKED_LOCAL) else "retrieve"
    return HttpTarget(
        f"{server.url}/v1/{route}", bodies, headers=HEADERS, triton_url=server.triton_url
    )


def checked(results: list[Measurement]) -> list[Measurement]:
    for result in results:
        if result.errors or result.fallbacks or result.wrong:
            raise SystemExit(f"Not every answer was right: {result.to_json()}")
    return results


def check_equal_answers(servers: dict[Entry, Server], bodies: list[dict[str, Any]]) -> None:
    """The baselines cannot exclude seen items, so for this check Rankline does not either."""
    bodies = [body | {"exclude_seen": False} for body in bodies[:100]]
    for reference, others in ((LOCAL, (TRITON, EAGER, ONNX, GRPC)), (RANKED_LOCAL, (RANKED,))):
        expected = answers(target(reference, servers[reference, "1 x 1"], bodies))
        for name in others:
            loaded = target(name, servers[name, "1 x 1"], bodies)
            checked(sweep(loaded, concurrency=[8], method=_QUICK, expected=expected))


def start_rectools(stack: ExitStack, run: Path, folder: Path) -> dict[Entry, Callable[[], float]]:
    history = Run.open(run).snapshot().arrays
    lengths = np.diff(history["offsets"])
    np.savez(
        folder / "log.npz",
        users=np.repeat(np.arange(len(lengths)), lengths),
        items=history["items"],
        clock=np.arange(lengths.sum()),
        # The users that export chose for requests.json.
        sample=np.random.default_rng(0).permutation(len(lengths)),
    )
    job = {"task": "serve", "log": folder / "log.npz", "seconds": 3}
    peers = [stack.enter_context(rectools(**job)) for _ in range(CORES)]
    for peer in peers:
        next_result(peer)

    def measure(workers: int, threads: int) -> float:
        for peer in peers[:workers]:
            print(threads, file=peer.stdin, flush=True)
        return sum(next_result(peer) for peer in peers[:workers])

    setups = ((CORES, 1), (1, CORES))
    return {(RECTOOLS, f"{w} x {t}"): partial(measure, w, t) for w, t in setups}


def compare(run: Path, folder: Path, rounds: int, picture: Path) -> dict[str, Any]:
    repository = folder / "repository"
    rankline.export(run, repository)
    bodies = [{"history": _ids(body["history"]), "k": 10} for body in read_bodies(repository)]

    def load(entry: Entry, method: Method = _QUICK, **levels: Any) -> list[Measurement]:
        return checked(sweep(target(entry[0], servers[entry], bodies), method=method, **levels))

    def capacity(entry: Entry) -> float:
        return load(entry, concurrency=[_SATURATING])[0].throughput

    with ExitStack() as stack:
        servers = start_servers(stack, run, repository)
        check_equal_answers(servers, bodies)
        trials = {entry: partial(capacity, entry) for entry in servers}
        trials |= start_rectools(stack, run, folder)
        rates = defaultdict(list)
        for _ in range(rounds):
            for entry, trial in trials.items():
                rates[entry].append(trial())
        medians = {entry: statistics.median(values) for entry, values in rates.items()}
        best = {entry[0]: entry for entry in sorted(medians, key=medians.__getitem__)}
        curves = {n: load(e, concurrency=_CURVE) for n, e in best.items() if e in servers}
        (half,) = load(best[RANKED], _STEADY, rates=[medians[best[RANKED]] / 2])
        plot(curves, picture, title=f"Serving on {CORES} cores, shared with the load generator")
        rows = {}
        for name, entry in reversed(best.items()):
            rows[name] = {"setup": entry[1], "throughput": medians[entry], "rounds": rates[entry]}
            if name in curves:
                server = servers[entry]
                rows[name] |= {"one_at_a_time": curves[name][0].to_json()}
                rows[name] |= {"megabytes": server.megabytes(), "start": server.start_seconds}
    return {
        "servers": rows,
        "ratios": {f"{a} / {b}": medians[best[a]] / medians[best[b]] for a, b in RATIOS},
        "half_capacity": half.to_json(),
        "microseconds": profile(repository, bodies),
        "all_setups": {", ".join(entry): median for entry, median in medians.items()},
    }


def _ids(history: list[Any]) -> list[str]:
    return [event if isinstance(event, str) else event["item_id"] for event in history]


def show(results: dict[str, Any]) -> None:
    for name, row in results["servers"].items():
        line = f"{name:24}{row['throughput']:7,.0f} a second ({row['setup']})"
        if "one_at_a_time" in row:
            line += f", alone p50 {row['one_at_a_time']['p50_ms']:.2f} ms"
            line += f", {row['megabytes']:.0f} MB, up in {row['start']:.1f} s"
        print(line)
    for name, ratio in results["ratios"].items():
        print(f"{name:48}{ratio:6.2f}x")
    half = results["half_capacity"]
    print(
        f"{RANKED} at {half['request_rate']:.0f} a second: p50 {half['p50_ms']:.2f} ms, "
        f"p99 {half['p99_ms']:.2f} ms, {half['p99_ms'] / half['p50_ms']:.2f}x"
    )
    print("Microseconds a request:", json.dumps(results["microseconds"], indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an event log, or a run that this recipe trained earlier")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("build/serving.json"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(options.data)
        if not (run / "run.json").exists():
            run = rankline.train(options.data, Path(scratch, "run"), settings=_RECIPE)
        results = compare(run, Path(scratch), options.rounds, options.out.with_suffix(".png"))
    write_json(options.out, results)
    show(results)


if __name__ == "__main__":
    main()
