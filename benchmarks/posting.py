"""`python -m benchmarks.posting`: what posted events cost a gateway, in throughput and memory.

`/v1/recommend` is loaded alone and beside a steady stream of events, in turns. Then a million
events are posted. They are by many visitors, and a fifth name items that no release knows.
"""

from __future__ import annotations

import argparse
import json
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from rankline_client.bench import HttpTarget, Method, read_bodies, sweep
from rankline_contract.manifest.release import Release
from rankline_server.common.ports import LOOPBACK

from .servers import HEADERS, WRITE_KEY, Server, quick_release, rankline_server

_RATE, _CONNECTIONS, _VISITORS, _STRANGE_SHARE = 200, 32, 100_000, 0.2
_METHOD = Method(warmup_ms=500, measurement_interval_ms=1000, max_trials=3)
_PARTS, _EVENTS_A_REQUEST = 10, 1_000
_HEAD = f"POST /v1/events HTTP/1.1\r\nhost: {LOOPBACK}\r\nx-api-key: {WRITE_KEY}\r\n"

Events = Iterator[dict[str, str]]


def events_on(repository: Path) -> Events:
    ids, random = Release.live(repository).pipeline.catalogue.ids, np.random.default_rng(0)
    for number in count():
        item = ids[int(len(ids) * random.random() ** 3)]
        item = f"strange {number}" if random.random() < _STRANGE_SHARE else item
        yield {"user_id": f"visitor {random.integers(_VISITORS)}", "item_id": item}


def post(connection: socket.socket, events: list[dict[str, str]]) -> None:
    """On a bare socket, since an HTTP library would take a tenth of a core from the server."""
    body, reply = json.dumps({"events": events}), b""
    connection.sendall(f"{_HEAD}content-length: {len(body)}\r\n\r\n{body}".encode())
    while not reply.endswith(b"}") and (part := connection.recv(65_536)):
        reply += part
    if b'"accepted":%d,' % len(events) not in reply:
        raise SystemExit(f"Events were not stored: {reply!r}")


def connect(server: Server) -> socket.socket:
    return socket.create_connection((LOOPBACK, int(server.url.rpartition(":")[2])))


@contextmanager
def posting(server: Server, events: Events, size: int, rates: list[float]) -> Iterator[None]:
    """Several connections take turns, since each waits for its reply. Notes the rate reached."""
    done, lock, turns = threading.Event(), threading.Lock(), count()
    started, posted = time.monotonic(), []

    def send() -> None:
        with connect(server) as connection:
            while not done.wait(started + next(turns) * size / _RATE - time.monotonic()):
                with lock:
                    own = list(islice(events, size))
                post(connection, own)
                posted.append(size)

    threads = [threading.Thread(target=send) for _ in range(2 * _CONNECTIONS)]
    for thread in threads:
        thread.start()
    try:
        yield
        rates.append(sum(posted) / (time.monotonic() - started))
    finally:
        done.set()
        for thread in threads:
            thread.join()


def throughput(server: Server, repository: Path, events: Events, rounds: int) -> dict[str, Any]:
    target = HttpTarget(f"{server.url}/v1/recommend", read_bodies(repository), headers=HEADERS)

    def answered() -> float:
        (level,) = sweep(target, concurrency=[_CONNECTIONS], method=_METHOD)
        if level.errors:
            raise SystemExit(f"Requests failed: {level.error_reasons}")
        return level.throughput

    results = {}
    for size in (1, 10):
        alone, shares, rates = [], [], []
        for _ in range(rounds):
            alone.append(answered())
            with posting(server, events, size, rates):
                shares.append(answered() / alone[-1])
        figures = {"alone": alone, "share_kept": shares, "events_a_second": rates}
        results[f"{size} to a request"] = {
            name: round(statistics.median(values), 2) for name, values in figures.items()
        }
    return results


def memory(server: Server, events: Events, total: int) -> list[int]:
    """Megabytes after each tenth of the events."""
    sizes = []
    with connect(server) as connection:
        for _ in range(_PARTS):
            for _ in range(total // _PARTS // _EVENTS_A_REQUEST):
                post(connection, list(islice(events, _EVENTS_A_REQUEST)))
            sizes.append(round(server.megabytes()))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, help="its store gets the events")
    parser.add_argument("--engine", choices=["local", "triton"], default="local")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--events", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        repository = options.repository or quick_release(Path(scratch))
        events = events_on(repository)
        with rankline_server(repository, options.engine) as server:
            results = throughput(server, repository, events, options.rounds)
            results["megabytes"] = memory(server, events, options.events)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
