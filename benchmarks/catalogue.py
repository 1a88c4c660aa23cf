"""Exact search against the index, on synthetic clustered items: python -m benchmarks.catalogue

Each size is exported twice, and both releases answer the same requests through the pipeline and
the local engine, on one thread. The requests are new: export tuned the index on other users.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

import rankline
from rankline_contract.catalogue.conditions import parse_filter
from rankline_contract.manifest.release import Release, read_live
from rankline_contract.recommender.mapping import map_history
from rankline_contract.recommender.query import Query
from rankline_server.engines.engine import LocalEngine

from .synthetic_catalogue import Shop

K = 100
FILTERS = {
    "no filter": None,
    "half, at random": {"price": {"max": 50}},
    "a tenth, by cluster": {"department": ["d3"]},
    "0.1%, at random": {"price": {"max": 0.1}},
}
_SMALL, _LARGE = 100_000, 1_000_000
_LEAST_RECALL, _LEAST_SPEED_UP, _MOST_GROWTH = 0.95, 10, 3


def build(items: int, folder: Path) -> None:
    """What `folder` already holds is kept."""
    if not (folder / "run" / "run.json").exists():
        Shop.of(items).save_run(folder / "run")
    for index in ("exact", "faiss"):
        if read_live(folder / index) is None:
            started = time.perf_counter()
            rankline.export(folder / "run", folder / index, index=index)
            seconds = time.perf_counter() - started
            print(f"Exported {items:,} items with --index {index} in {seconds:.0f} s")


def answers(repository: Path, histories: list[list[str]]) -> dict[str, tuple[float, list[Any]]]:
    """For each filter, the median milliseconds from raw ids to raw ids, and the lists."""
    release = Release.live(repository)
    pipeline, engine, found = release.pipeline, LocalEngine(release), {}
    for name, raw in FILTERS.items():
        seconds, lists = [], []
        for ids in histories[: len(histories) // 5] if raw else histories:
            started = time.perf_counter()
            query = Query(map_history(pipeline.catalogue, None, ids), K, filter=parse_filter(raw))
            (answer,) = engine.run_now(pipeline.retrieve([query]))
            seconds.append(time.perf_counter() - started)
            lists.append(set(answer.item_ids))
        found[name] = 1_000 * statistics.median(seconds), lists
    return found


def measure(items: int, folder: Path, requests: int) -> dict[str, dict[str, float]]:
    ids = Release.live(folder / "exact").pipeline.catalogue.ids
    new_users = Shop.of(items).histories(requests, seed=4)
    histories = [[ids[item] for item in history.items.tolist()] for history in new_users]
    with threadpool_limits(1):
        exact, indexed = (answers(folder / index, histories) for index in ("exact", "faiss"))
    rows = {}
    for name in FILTERS:
        pairs = list(zip(exact[name][1], indexed[name][1], strict=True))
        if any(len(true) != len(found) for true, found in pairs):
            sys.exit(f"The index gave a short list for {items:,} items and the filter '{name}'.")
        rows[name] = {
            "exact_ms": exact[name][0],
            "index_ms": indexed[name][0],
            "recall": statistics.mean(len(true & found) / len(true) for true, found in pairs),
        }
    return rows


def meets_targets(small: dict[str, float], large: dict[str, float]) -> bool:
    speed_up, growth = large["exact_ms"] / large["index_ms"], large["index_ms"] / small["index_ms"]
    print(
        f"\nAt {_LARGE:,} items: recall@{K} {large['recall']:.3f} (at least {_LEAST_RECALL}), "
        f"{speed_up:.1f} times as fast as exact (at least {_LEAST_SPEED_UP}), "
        f"{growth:.2f} times the latency at {_SMALL:,} (under {_MOST_GROWTH})."
    )
    fast = speed_up >= _LEAST_SPEED_UP and growth < _MOST_GROWTH
    return fast and large["recall"] >= _LEAST_RECALL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[10_000, 30_000, _SMALL, _LARGE])
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--work", type=Path, default=Path("build/catalogue"), help="kept for reuse")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--out", type=Path, help="also write the figures as JSON")
    options = parser.parse_args()
    for items in options.items:
        build(items, options.work / str(items))
    if options.build_only:
        return

    overlap = Shop.of(_SMALL).overlap()
    print(f"Synthetic items; {overlap:.0%} lie nearer to another cluster than to their own.\n")
    print(f"| Items | Filter | Exact, ms | Index, ms | Recall@{K} |\n|---|---|---|---|---|")
    figures = {}
    for items in options.items:
        figures[items] = measure(items, options.work / str(items), options.requests)
        for name, row in figures[items].items():
            times = f"{row['exact_ms']:.2f} | {row['index_ms']:.2f}"
            print(f"| {items:,} | {name} | {times} | {row['recall']:.3f} |", flush=True)
    if options.out:
        options.out.write_text(json.dumps(figures, indent=1) + "\n")
    pair = [figures[items]["no filter"] for items in (_SMALL, _LARGE) if items in figures]
    if len(pair) == 2 and not meets_targets(*pair):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
