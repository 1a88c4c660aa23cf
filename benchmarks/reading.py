"""Measure how the reader's time and memory grow with the log: python benchmarks/reading.py"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rankline_training.reading import read_events

CHUNK = 500_000


def write_log(path: Path, events: int, quoted: bool) -> None:
    """A shop's export: 20 events a user, 100,000 items, ISO times and two unused columns."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, events, CHUNK):
            rows = min(CHUNK, events - start)
            pl.DataFrame(
                {
                    "user_id": random.integers(events // 20, size=rows),
                    "item_id": random.integers(100_000, size=rows),
                    "time": 1_700_000_000 + random.integers(30_000_000, size=rows),
                    "quantity": random.integers(1, 9, size=rows),
                }
            ).with_columns(
                user_id="u" + pl.col("user_id").cast(pl.String),
                time=pl.from_epoch("time"),
                country=pl.lit("United Kingdom"),
            ).write_csv(
                file,
                include_header=start == 0,
                datetime_format="%Y-%m-%d %H:%M:%S",
                quote_style="always" if quoted else "necessary",
            )


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(path: Path) -> tuple[int, float, int]:
    memory, start = peak_bytes(), time.process_time()
    rows = read_events(path).frame.height
    return rows, time.process_time() - start, peak_bytes() - memory


def in_new_process(job: Callable[..., Any], *arguments: Any) -> Any:
    """Peak memory never falls, so each step needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    sizes = parser.parse_args().events
    print("| CSV | Events | CPU seconds | Peak memory | Bytes per event |\n|---|---|---|---|---|")
    for style in ("plain", "quoted"):
        for events in sizes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "events.csv")
                in_new_process(write_log, path, events, style == "quoted")
                rows, seconds, memory = in_new_process(measure, path)
            cost = f"{seconds:.1f} | {memory / 1e6:,.0f} MB | {memory / rows:.0f}"
            print(f"| {style} | {rows:,} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
