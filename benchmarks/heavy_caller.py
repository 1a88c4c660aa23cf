"""`python -m benchmarks.heavy_caller`: how much one heavy caller slows the light ones.

Light requests come at a steady rate, alone and beside each kind of heavy caller in turn, round
after round. A ratio is the median over the rounds of the latency beside to that alone. It fails if
a ratio of medians is above 2.
"""

from __future__ import annotations

import argparse
import http.client
import json
import statistics
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from rankline_client.bench import HttpTarget, Method, read_bodies, sweep
from rankline_contract.base.files import write_json
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.query import MAX_K, MAX_LIST

from .servers import HEADERS, WRITE_KEY, Server, quick_release, rankline_server

_LIGHT_RATE, _MOST_RATIO = 100, 2.0
_METHOD = Method(
    warmup_ms=1000, measurement_interval_ms=1000, max_trials=3, request_distribution="poisson"
)


class Heavy(NamedTuple):
    method: str
    path: str
    body: dict[str, Any]


def heavy_callers(repository: Path) -> dict[str, Heavy]:
    catalogue = Release.live(repository).pipeline.catalogue
    ids = [catalogue.ids[place % len(catalogue)] for place in range(MAX_LIST)]
    times = (datetime(2011, 1, 1) + timedelta(minutes=place) for place in range(MAX_LIST))
    events = [{"item_id": id_, "time": t.isoformat()} for id_, t in zip(ids, times, strict=True)]
    refused = {catalogue.attributes.names[0]: {"not": [f"value {n}" for n in range(MAX_LIST)]}}
    largest = {"k": MAX_K, "filter": refused, "history": events}
    posted = [event | {"user_id": "long", "event_id": n} for n, event in enumerate(events)]
    fields = {f"field {number}": number for number in range(10)}
    changes = [{"id": f"new {number}", "attributes": fields} for number in range(MAX_LIST)]
    return {
        "changing 100,000 fields": Heavy("PUT", "/v1/items", {"items": changes}),
        "posting 10,000 events": Heavy("POST", "/v1/events", {"events": posted}),
        "largest request": Heavy("POST", "/v1/recommend", largest),
        "10,000 stored events": Heavy("POST", "/v1/recommend", {"user_id": "long", "k": MAX_K}),
        "k 1,000": Heavy("POST", "/v1/recommend", {"history": ids[:10], "k": MAX_K}),
    }


@contextmanager
def calling(
    server: Server, heavy: Heavy, connections: int, statuses: Counter[int]
) -> Iterator[None]:
    body, headers, done = json.dumps(heavy.body), {"x-api-key": WRITE_KEY}, threading.Event()

    def call() -> None:
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
            while not done.is_set():
                connection.request(heavy.method, heavy.path, body, headers)
                reply = connection.getresponse()
                reply.read()
                statuses[reply.status] += 1

    threads = [threading.Thread(target=call) for _ in range(connections)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def measure(server: Server, repository: Path, connections: int, rounds: int) -> dict[str, Any]:
    target = HttpTarget(f"{server.url}/v1/recommend", read_bodies(repository), headers=HEADERS)
    callers = heavy_callers(repository)
    figures: dict[str, list[dict[str, float]]] = defaultdict(list)
    statuses: dict[str, Counter[int]] = defaultdict(Counter)
    for _ in range(rounds):
        (alone,) = sweep(target, rates=[_LIGHT_RATE], method=_METHOD)
        for name, heavy in callers.items():
            with calling(server, heavy, connections, statuses[name]):
                (beside,) = sweep(target, rates=[_LIGHT_RATE], method=_METHOD)
            figures[name].append(
                {
                    "p50_alone_ms": alone.p50_ms,
                    "p50_ms": beside.p50_ms,
                    "p50_ratio": beside.p50_ms / alone.p50_ms,
                    "p99_alone_ms": alone.p99_ms,
                    "p99_ms": beside.p99_ms,
                    "light_errors": beside.errors,
                }
            )
    return {
        name: {key: round(statistics.median(row[key] for row in rows), 2) for key in rows[0]}
        | {"heavy_replies": {str(status): count for status, count in statuses[name].items()}}
        for name, rows in figures.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, help="with attributes. Its store gets events")
    parser.add_argument("--engine", choices=["local", "triton"], default="local")
    parser.add_argument("--connections", type=int, default=4, help="of the heavy caller")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build/heavy_caller.json"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        repository = options.repository or quick_release(Path(scratch))
        with rankline_server(repository, options.engine) as server:
            results = measure(server, repository, options.connections, options.rounds)
    print(json.dumps(results, indent=1))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    write_json(options.out, results)
    raise SystemExit(any(result["p50_ratio"] > _MOST_RATIO for result in results.values()))


if __name__ == "__main__":
    main()
