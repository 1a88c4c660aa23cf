"""`make benchmark`: serving, beside the first release and what a team would pick instead.

The servers take turns, round after round, so that a drifting machine affects all alike.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from rankline.commands.demo import DATA
from rankline_client.bench import HttpTarget, Measurement, Method, sweep
from rankline_contract.base.files import write_json
from rankline_contract.manifest.release import Release
from rankline_server.common.cores import usable_cores

from . import callers, click_data
from .request_profile import profile
from .servers import (
    AS_RELEASED,
    HEADERS,
    Server,
    bentoml_server,
    fastapi_server,
    rankline_server,
)

CORES = usable_cores()
OURS, RELEASED, FASTAPI, BENTOML = "Rankline", "24e68d0", "FastAPI", "BentoML"
_ROWS = 4_096
_QUICK = Method(warmup_ms=300, measurement_interval_ms=400, max_trials=3)
_STEADY = Method(warmup_ms=300, measurement_interval_ms=1_000, max_trials=3)

Trials = dict[tuple[str, str], Callable[[], float]]
"""By the work and the server."""


def releases(folder: Path, *training: Any, ours: tuple[str, ...] = ()) -> dict[str, Path]:
    """Each version trains and exports its own model. A later run finds them in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, variables, own in ((OURS, {}, ours), (RELEASED, AS_RELEASED, ())):
        train = "train", *training, *own, "--out", f"{name}-run"
        for command in (train, ("export", f"{name}-run", "--repository", name)):
            if not (folder / command[-1]).exists():
                arguments = [sys.executable, "-m", "rankline", *map(str, command)]
                subprocess.run(arguments, cwd=folder, env=os.environ | variables, check=True)
    return {name: folder / name for name in (OURS, RELEASED)}


def start(stack: ExitStack, repositories: dict[str, Path], *options: Any) -> dict[str, Server]:
    """With the local engine, a worker for each core, and an empty store."""
    own, stores = repositories[OURS], Path(stack.enter_context(tempfile.TemporaryDirectory()))
    starting = {
        OURS: rankline_server(own, "local", CORES, "--store", stores / "ours", *options),
        RELEASED: rankline_server(
            repositories[RELEASED], "local", CORES, "--store", stores / "released", released=True
        ),
        FASTAPI: fastapi_server(own, CORES),
        BENTOML: bentoml_server(own, CORES),
    }
    return {name: stack.enter_context(server) for name, server in starting.items()}


def load(url: str, bodies: list[Any], method: Method = _QUICK, **level: Any) -> Measurement:
    # A request that names nobody gets what is popular, with no model.
    target = HttpTarget(url, bodies, headers=HEADERS, sources=["model" if bodies[0] else "popular"])
    (result,) = sweep(target, method=method, **level)
    if result.errors or result.fallbacks:
        raise SystemExit(f"Not every request to {url} was answered: {result.to_json()}")
    return result


def throughput(url: str, bodies: list[Any]) -> float:
    return load(url, bodies, concurrency=[callers.CALLERS]).throughput


def latency(url: str, bodies: list[Any]) -> float:
    return load(url, bodies, concurrency=[1]).p50_ms


def tail(url: str, bodies: list[Any]) -> float:
    """p99 over p50, at half of the throughput that the server has just had."""
    half = load(url, bodies, _STEADY, rates=[throughput(url, bodies) / 2])
    return half.p99_ms / half.p50_ms


def in_turns(trials: Trials, rounds: int) -> dict[str, dict[str, list[float]]]:
    found: dict[str, dict[str, list[float]]] = {}
    for _ in range(rounds):
        for (work, server), trial in trials.items():
            found.setdefault(work, {}).setdefault(server, []).append(round(trial(), 3))
    return found


def asking(server: str, user: str) -> dict[str, Any]:
    return {"users": [user]} if server == BENTOML else {"user_id": user}


def shuffled_users(repository: Path) -> list[str]:
    users = list(Release.live(repository).open_snapshot().user_ids())
    np.random.default_rng(0).shuffle(users)
    return users


def check_equal_lists(servers: dict[str, Server], users: list[str]) -> None:
    """The peers have the same weights."""
    with httpx.Client(headers=HEADERS) as http:
        for user in users[:50]:
            lists = []
            for name in (OURS, FASTAPI, BENTOML):
                reply = http.post(f"{servers[name].url}/v1/recommend", json=asking(name, user))
                items = (reply.json()[0] if name == BENTOML else reply.json())["items"]
                lists.append([item["id"] for item in items])
            assert lists[0] == lists[1] == lists[2], lists


def retail(folder: Path, rounds: int) -> dict[str, Any]:
    files = "--items", DATA / "items.csv.xz", "--users", DATA / "users.csv.xz"
    repositories = releases(folder, DATA / "events.csv.xz", *files)
    users = shuffled_users(repositories[OURS])
    bodies = [asking(OURS, user) for user in users]
    histories = itertools.cycle(callers.history_tensors(repositories[OURS], users))
    trials: Trials = {}

    def add(work: str, name: str, url: str) -> None:
        own = [asking(name, user) for user in users]
        for figure, trial in (("a second", throughput), ("p50 ms", latency), ("tail", tail)):
            trials[f"{work}, {figure}", name] = partial(trial, url, own)

    with ExitStack() as stack:
        check_equal_lists(servers := start(stack, repositories), users)
        for name, server in servers.items():
            add("recommend", name, f"{server.url}/v1/recommend")
        url = f"{servers[OURS].url}/v1/retrieve"
        trials["retrieve, a second", OURS] = partial(throughput, url, bodies)
        trials["no model, a second", OURS] = partial(throughput, url, [{}])
        megabytes = {name: round(server.megabytes()) for name, server in servers.items()}
        found = in_turns(trials, rounds)
    trials.clear()
    with ExitStack() as stack:
        for name, workers in (
            (OURS, CORES),
            (RELEASED, 1),
            (f"{RELEASED}, a worker a core", CORES),
        ):
            repository = repositories[OURS if name == OURS else RELEASED]
            started = rankline_server(repository, "triton", workers, released=name != OURS)
            server = stack.enter_context(started)
            add("recommend through Triton", name, f"{server.url}/v1/recommend")
            if name in repositories:
                calling = partial(callers.grpc_rate, server.triton_url, histories, 1.5)
                trials["gRPC recommend, a second", name] = calling
        found |= in_turns(trials, rounds)
    steps = {
        f"{route}, {batch} at a time": profile(repositories[OURS], bodies[:512], route, batch)
        for route in ("recommend", "retrieve")
        for batch in (1, 16)
    }
    return {"rounds": found, "microseconds": steps, "megabytes": megabytes}


def clicks(folder: Path, rounds: int) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    click_data.write_tsv(log := folder / "log.tsv", 200_000)
    repositories = releases(folder, log)
    schema = Release.live(repositories[OURS]).scorer.schema
    names, numeric = schema.columns, len(schema.numeric)
    cells = np.array([line.split("\t")[1:] for line in log.read_text().split("\n")[:_ROWS]])
    columns = {
        name: [(int(cell) if place < numeric else cell) if cell else None for cell in column]
        for place, (name, column) in enumerate(zip(names, cells.T.tolist(), strict=True))
    }
    rows = [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    texts = np.array(cells.T[numeric:].tolist(), "S")
    typed = {
        "columns": np.array([names], object),
        "numbers": np.array([[columns[name] for name in schema.numeric]], np.float64),
        "texts": texts[None, :, :, None].view(np.uint8),
    }
    as_text = {"rows": cells.astype("S").astype(object)}
    with ExitStack() as stack:
        trials: Trials = {}
        for name, server in start(stack, repositories).items():
            url, body = f"{server.url}/v1/score", {"columns": columns}
            if name in repositories:
                label = name if name == RELEASED else f"{OURS}, by rows"
                trials["score over HTTP, ms", label] = partial(latency, url, [{"rows": rows}])
            if name != RELEASED:
                trials["score over HTTP, ms", name] = partial(latency, url, [body])
        for name, repository in repositories.items():
            started = rankline_server(repository, "triton", released=name == RELEASED)
            call = partial(callers.grpc_milliseconds, stack.enter_context(started).triton_url)
            trials["score over gRPC, ms", name] = partial(call, typed if name == OURS else as_text)
            if name == OURS:
                trials["score over gRPC, ms", f"{OURS}, by rows"] = partial(call, as_text)
        found = in_turns(trials, rounds)
    steps = profile(repositories[OURS], [{"columns": columns}] * 4, "score", 1)
    return {"rounds": found, "microseconds": {"score": steps}}


def movielens(folder: Path, rounds: int, log: Path) -> dict[str, Any]:
    # Speed does not depend on how well the model has learned, so training is cut short.
    recipe = "--recipe", "hstu-large", "--set", "retrieval.max_steps=20"
    repositories = releases(folder, log, *recipe, ours=("--set", "serve=models"))
    users, own = shuffled_users(repositories[OURS]), repositories[OURS]
    items = list(Release.live(own).pipeline.catalogue.ids)
    with ExitStack() as stack:
        check_equal_lists(servers := start(stack, repositories, "--user-cache", 32), users)
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        plain = rankline_server(own, "local", CORES, "--store", store)
        servers[f"{OURS}, no cache"] = stack.enter_context(plain)
        trials: Trials = {
            ("hstu-large with events, a second", name): partial(
                callers.visit_rate, s.url, callers.visits(users, items), partial(asking, name), 2
            )
            for name, s in servers.items()
        }
        found = in_turns(trials, rounds)
    steps = profile(own, [asking(OURS, user) for user in users[:256]], "recommend", 1)
    return {"rounds": found, "microseconds": {"hstu-large": steps}}


def show(results: dict[str, Any]) -> None:
    """A ratio is the median of those in each round."""
    for work, servers in results.pop("rounds").items():
        print(work)
        for name, values in servers.items():
            ratio = statistics.median(np.divide(servers[OURS], values))
            figures = (
                f"{statistics.median(values):9,.2f} ({min(values):,.2f} to {max(values):,.2f})"
            )
            print(f"  {name:26}{figures:38}Rankline's is {ratio:.2f} times that")
    print(json.dumps(results), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="ML-1M's user and movie ids, in time order")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("build/serving"))
    options = parser.parse_args()
    parts: dict[str, Any] = {"retail": retail, "clicks": clicks}
    if options.movielens:
        parts["movielens"] = partial(movielens, log=options.movielens.absolute())
    results = {}
    for name, part in parts.items():
        results[name] = part(options.folder.absolute() / name, options.rounds)
        show(dict(results[name]))
    write_json(options.folder / "serving.json", results)


if __name__ == "__main__":
    main()
