"""Click models on Criteo-shaped Zipf data: python -m benchmarks.clicks training|memory|serving"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rankline
from rankline_training.clicks import building
from rankline_training.clicks.data import LabelledData, open_rows
from rankline_training.clicks.models.dlrm import DlrmRecipe
from rankline_training.clicks.stages import ClickStages
from rankline_training.fit.allocator import keep_freed_memory
from rankline_training.fit.progress import Progress
from rankline_training.fit.trainer import Trainer

from . import click_data, click_peers
from .servers import HEADERS, rankline_server

BATCH, STEPS, ROUNDS = 2_048, 60, 5
MOST_VALUES = 1_000_000


class _Unsaved:
    """The tables without their checkpoint, which the peers do not write either."""

    def __init__(self, tables: Any) -> None:
        self.train, self.update = tables.train, tables.update

    def save(self, folder: Path) -> None: ...
    def load(self, folder: Path) -> None: ...


def ours(
    data: LabelledData, folder: Path, streamed: bool = False, **settings: Any
) -> Callable[[], float]:
    """Seconds for an epoch by the real trainer. If `streamed`, it reads the rows as it goes."""
    recipe = building.adapt(DlrmRecipe(batch_size=BATCH, epochs=1, **settings), data.train)

    def trainer() -> Trainer:
        scratch = Path(tempfile.mkdtemp(dir=folder))
        return Trainer(scratch, scratch, 0, torch.device("cpu"), "fp32", Progress(quiet=True))

    stages = ClickStages(recipe, data, None, trainer())
    task, tables = stages._task(data.train), _Unsaved(stages.tables)
    if not streamed:
        ready = list(task.batches(np.random.default_rng(0)))
        task.batches = lambda _: ready
    return lambda: trainer().fit("dlrm", task, recipe, sparse=tables)[-1]["seconds"]


def peer(build: Callable[..., Any]) -> Callable[[], float]:
    """Seconds for the same rows, which it gets as ready tensors."""
    step, as_input = build(click_data.COUNTS, click_data.cardinalities(MOST_VALUES).tolist())
    batches = []
    for clicks in click_data.generate(BATCH * STEPS, most=MOST_VALUES):
        arrays = clicks.labels, np.log(np.nan_to_num(clicks.counts) + 3)
        columns = [*(torch.from_numpy(a).float() for a in arrays), torch.from_numpy(clicks.codes)]
        for labels, numbers, ids in zip(*(column.split(BATCH) for column in columns), strict=True):
            batches.append((labels, numbers, as_input(ids)))

    def epoch() -> float:
        started = time.perf_counter()
        for batch in batches:
            step(*batch)
        return time.perf_counter() - started

    return epoch


def training(folder: Path) -> None:
    keep_freed_memory()
    click_data.write_split_binary(folder / "data", BATCH * STEPS, most=MOST_VALUES)
    default = DlrmRecipe()
    data = open_rows(
        folder / "data", rankline.Columns(), default.features, default.holdout, 0, folder / "rows"
    )
    rows = int(click_data.cardinalities(MOST_VALUES).sum())
    epochs = {
        f"Rankline, {rows:,} rows": ours(data, folder, features={"hash_rows": rows}),
        "Plain PyTorch, SGD": peer(click_peers.plain),
        "Plain PyTorch, Adagrad": peer(partial(click_peers.plain, rule=torch.optim.Adagrad)),
        "Rankline, from the files": ours(data, folder, True, features={"hash_rows": rows}),
        "TorchRec, fused SGD": peer(click_peers.torchrec),
        f"Rankline, {rows * 10:,} rows": ours(data, folder, features={"hash_rows": rows * 10}),
        "Rankline, dynamic": ours(data, folder, table="dynamic"),
    }
    # In turns, after one round that warms each up.
    rounds = [{name: epoch() for name, epoch in epochs.items()} for _ in range(ROUNDS + 1)][1:]
    first = next(iter(epochs))
    for name in epochs:
        speed = BATCH * STEPS / statistics.median(found[name] for found in rounds)
        ratio = statistics.median(found[name] / found[first] for found in rounds)
        print(f"{name:28}{speed:10,.0f} samples/s; the first is {ratio:.2f} times as fast")


def memory(folder: Path) -> None:
    """The table is capped, so that only the input grows."""
    for rows in (300_000, 3_000_000):
        click_data.write_tsv(folder / "log.tsv", rows)
        train = "train", folder / "log.tsv", "--out", folder / str(rows)
        command = [
            sys.executable,
            "-m",
            "rankline",
            *map(str, train),
            "--set",
            "features.hash_rows=500000",
        ]
        started, process = time.perf_counter(), subprocess.Popen(command, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, "Training failed."
        size, seconds = (folder / "log.tsv").stat().st_size, time.perf_counter() - started
        print(
            f"{rows:,} rows, {size / 1e6:.0f} MB:",
            f"peak {usage.ru_maxrss / 1024:.0f} MB, {seconds:.0f} s",
        )


def serving(folder: Path) -> None:
    click_data.write_tsv(folder / "log.tsv", 200_000)
    for recipe in ("dlrm", "dlrm-dynamic"):
        repository = folder / f"{recipe}-repository"
        run = rankline.train(folder / "log.tsv", folder / recipe, recipe=recipe, quiet=True)
        rankline.export(run, repository, quiet=True)
        for engine in ("local", "triton"):
            with rankline_server(repository, engine) as server:
                figures = [_bench(repository, server.url, size) for size in (1, 256)]
                print(f"{recipe:13}{engine:7}", *figures)


def _bench(repository: Path, url: str, size: int) -> str:
    windows = "--warmup", 300, "-p", 500, "-r", 4
    key = f"Authorization: {HEADERS['Authorization']}"
    options = ["--repository", repository, "-u", url, "-b", size, "-H", key, *windows, "--json"]
    command = [sys.executable, "-m", "rankline", "bench", *map(str, options)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
        "results"
    ]
    return f"| {size}: p50 {result['p50_ms']:.2f} ms, p99 {result['p99_ms']:.2f} ms"


def main() -> None:
    parts = {part.__name__: part for part in (training, memory, serving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))


if __name__ == "__main__":
    main()
