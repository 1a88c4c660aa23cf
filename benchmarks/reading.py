"""Measure how labelled rows are read and encoded: python -m benchmarks.reading"""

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
from rankline_training.reading import Columns

# Few enough that the smaller file already holds nearly the whole vocabulary.
MOST_VALUES = 10_000


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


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

    def scaled(encode: Callable[[Any], Any], rows: Any) -> None:
        schema.scale(encode(rows).numbers)

    print("| Rows | JSON rows | gRPC text | Look-up |\n|---|---|---|---|")
    for size in sizes:
        rows = json.loads(json.dumps([data.sample[n % len(data.sample)] for n in range(size)]))
        cells = [[b"" if v is None else str(v).encode() for v in row.values()] for row in rows]
        calls = [
            functools.partial(scaled, schema.encode_rows, rows),
            functools.partial(scaled, schema.encode_text, np.array(cells, object)),
            functools.partial(vocabulary.rows, schema.encode_rows(rows)[1]),
        ]
        runs = max(20, 2000 // size)
        medians = [np.median(timeit.repeat(call, number=1, repeat=runs)) for call in calls]
        print(f"| {size:,} | {' | '.join(f'{1e6 * median:,.0f} µs' for median in medians)} |")


def main() -> None:
    tables = {
        "clicks": (clicks_table, [300_000, 3_000_000]),
        "requests": (requests_table, [1, 256, 4096]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=list(tables))
    parser.add_argument("--rows", type=int, nargs="+")
    options = parser.parse_args()
    show, sizes = tables[options.table]
    show(options.rows or sizes)


if __name__ == "__main__":
    main()
