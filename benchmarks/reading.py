"""Measure how the reader's time and memory grow with the log: python -m benchmarks.reading"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks import click_data
from rankline_training.clicks.data import Features, Holdout, Stream, count_vocabulary, open_rows
from rankline_training.reading import Columns, read_events

CHUNK = 500_000
# Few enough that the smaller file already holds nearly the whole vocabulary.
MOST_VALUES = 10_000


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


def write_clicks(path: Path, rows: int, form: str) -> None:
    if form == "split binary":
        click_data.write_split_binary(path, rows, most=MOST_VALUES)
        return
    click_data.write_tsv(path, rows, most=MOST_VALUES)
    if form == "Parquet":
        counts = {f"I{n}": pl.Int64 for n in range(1, 14)}
        types = {"label": pl.Int8, **counts, **{f"C{n}": pl.String for n in range(1, 27)}}
        table = pl.scan_csv(path, separator="\t", has_header=False, schema=types)
        table.sink_parquet(path.with_suffix(".parquet"))
        path.with_suffix(".parquet").replace(path)


def measure_clicks(path: Path) -> tuple[float, float, float, int]:
    """Rows a CPU second to open, to count and to shuffle an epoch; then the peak memory."""
    times = [time.process_time()]
    data = open_rows(path, Columns(), Features(), Holdout(), 0, path.with_name("work"))
    times.append(time.process_time())
    vocabulary = count_vocabulary(data, Features())
    times.append(time.process_time())
    rows = sum(map(len, Stream(data.train, 2048, prepare=lambda b: vocabulary.rows(b.keys))))
    times.append(time.process_time())
    opening, counting, epoch = np.diff(times)
    in_all = rows + len(data.validation) + len(data.test)
    return in_all / opening, rows / counting, rows / epoch, peak_bytes()


def events_table(sizes: list[int]) -> None:
    print("| CSV | Events | CPU seconds | Peak memory | Bytes per event |\n|---|---|---|---|---|")
    for style in ("plain", "quoted"):
        for events in sizes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "events.csv")
                in_new_process(write_log, path, events, style == "quoted")
                rows, seconds, memory = in_new_process(measure, path)
            cost = f"{seconds:.1f} | {memory / 1e6:,.0f} MB | {memory / rows:.0f}"
            print(f"| {style} | {rows:,} | {cost} |", flush=True)


def clicks_table(sizes: list[int]) -> None:
    print("| Input | Rows | Opening | Vocabulary | Epoch | Peak memory |\n" + "|---" * 6 + "|")
    for form in ("Criteo TSV", "Parquet", "split binary"):
        for rows in sizes:
            with tempfile.TemporaryDirectory() as folder:
                in_new_process(write_clicks, Path(folder, "clicks"), rows, form)
                *speeds, memory = in_new_process(measure_clicks, Path(folder, "clicks"))
            cells = " | ".join(f"{round(speed, -3):,.0f}" for speed in speeds)
            print(f"| {form} | {rows:,} | {cells} | {memory / 1e6:,.0f} MB |", flush=True)


def requests_table(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        click_data.write_tsv(Path(folder, "clicks"), 100_000)
        data = open_rows(Path(folder, "clicks"), Columns(), Features(), Holdout(), 0, Path(folder))
        schema, vocabulary = data.schema, count_vocabulary(data, Features())
    print("| Rows | JSON rows | gRPC text | Look-up |\n|---|---|---|---|")
    for size in sizes:
        rows = json.loads(json.dumps([data.sample[n % len(data.sample)] for n in range(size)]))
        cells = [[b"" if v is None else str(v).encode() for v in row.values()] for row in rows]
        calls = [
            functools.partial(schema.encode_rows, rows),
            functools.partial(schema.encode_text, np.array(cells, object)),
            functools.partial(vocabulary.rows, schema.encode_rows(rows)[1]),
        ]
        runs = max(20, 2000 // size)
        medians = [np.median(timeit.repeat(call, number=1, repeat=runs)) for call in calls]
        print(f"| {size:,} | {' | '.join(f'{1e6 * median:,.0f} µs' for median in medians)} |")


def main() -> None:
    tables = {
        "events": (events_table, [1_000_000, 10_000_000]),
        "clicks": (clicks_table, [300_000, 3_000_000]),
        "requests": (requests_table, [1, 256, 4096]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=list(tables), default="events")
    parser.add_argument("--rows", "--events", type=int, nargs="+")
    options = parser.parse_args()
    show, sizes = tables[options.table]
    show(options.rows or sizes)


if __name__ == "__main__":
    main()
