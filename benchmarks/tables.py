"""Measure the dynamic tables beside static embeddings: python benchmarks/tables.py"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from rankline_contract.served_tables import ServedTables
from rankline_contract.served_tables.layers import scramble
from rankline_training.fit.allocator import keep_freed_memory
from rankline_training.tables import DynamicEmbedding, TableConfig, write_base, write_delta

# Like Criteo's 26 fields: some with a few values, most with thousands, some with millions.
FIELDS = np.geomspace(4, 3_000_000, 26).astype(np.int64)
SLOTS = tuple(range(len(FIELDS)))
WIDTH, ZIPF, ROUNDS = 16, 1.05, 5

Step = Callable[[int], object]


def zipf_ids(random: np.random.Generator, rows: int) -> np.ndarray:
    """Row numbers from 1 on. Popular rows are scattered, as in a hashed table."""
    power = 1 - ZIPF
    ranks = (1 + random.random((rows, len(FIELDS))) * ((FIELDS + 1.0) ** power - 1)) ** (1 / power)
    return ranks.astype(np.int64) * 15_485_863 % FIELDS + FIELDS.cumsum() - FIELDS + 1


def keys_of(ids: np.ndarray) -> np.ndarray:
    return scramble(ids.astype(np.uint64))


def dynamic(width: int, threshold: float) -> DynamicEmbedding:
    settings = {"sparse_embedx_threshold": threshold, "sparse_base_threshold": 0}
    return DynamicEmbedding(TableConfig.from_paddle(settings), [width] * len(SLOTS), SLOTS)


def fill(table: DynamicEmbedding, count: int) -> None:
    """Push each of the first `count` ids once."""
    step = 1024 * len(SLOTS)
    for start in range(1, count + 1, step):
        ids = np.arange(start, start + step)
        table(keys_of(ids * (ids <= count)).reshape(-1, len(SLOTS)))[0].sum().backward()
        table.push(0)


def dynamic_step(table: DynamicEmbedding, batches: list[np.ndarray]) -> Step:
    keys, size = [keys_of(ids) for ids in batches], len(batches[0])
    gradients = torch.randn(size, len(SLOTS)) / size, torch.randn(size, sum(table.widths)) / size
    labels = (torch.rand(size) < 0.25).float()

    def step(number: int) -> None:
        torch.autograd.backward(table(keys[number]), gradients)
        table.push(labels, size)

    return step


def static_step(table: nn.Module, rule: torch.optim.Optimizer, batches: list[np.ndarray]) -> Step:
    ids = [torch.from_numpy(batch).view(-1, 1) for batch in batches]
    gradient = torch.randn(len(ids[0]), WIDTH) / len(batches[0])

    def step(number: int) -> None:
        rule.zero_grad()
        output = table(ids[number])
        output.backward(gradient.view_as(output))
        rule.step()

    return step


def medians(steps: dict[str, Step], count: int) -> dict[str, float]:
    """Milliseconds. The contestants take turns, and no batch is used twice."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for numbers in np.array_split(np.arange(count), ROUNDS):
        for name, step in steps.items():
            for number in numbers:
                start = time.perf_counter()
                step(number)
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * float(np.median(found)) for name, found in times.items()}


def training() -> None:
    random, rows = np.random.default_rng(0), int(FIELDS.sum())
    weights = torch.rand(rows + 1, WIDTH)
    embedding = nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    bag = nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", sparse=True)
    statics = {
        "`nn.Embedding`, SGD": (embedding, torch.optim.SGD(embedding.parameters(), 0.05)),
        "`nn.EmbeddingBag`, SGD": (bag, torch.optim.SGD(bag.parameters(), 0.05)),
        "`nn.Embedding`, Adagrad": (embedding, torch.optim.Adagrad(embedding.parameters(), 0.05)),
    }
    full = dynamic(WIDTH, 0)
    fill(full, rows)
    print(f"{rows:,} rows of width {WIDTH}\n")
    print("| Table | Batch | Step, ms | Speed beside the fastest static |\n|---|--:|--:|--:|")
    for size, count in [(256, 500), (4096, 100)]:
        batches = [zipf_ids(random, size) for _ in range(count)]
        steps = {name: static_step(*pair, batches) for name, pair in statics.items()}
        steps["Dynamic, every row present and admitted"] = dynamic_step(full, batches)
        steps["Dynamic, growing from empty"] = dynamic_step(dynamic(WIDTH, 10), batches)
        times = medians(steps, count)
        fastest = min(times[name] for name in statics)
        for name, took in times.items():
            print(f"| {name} | {size:,} | {took:.2f} | {fastest / took:.2f} |")


def memory(keys: int, threshold: float) -> str:
    """In a process of its own, whose peak is read from Linux."""
    fill(dynamic(8, threshold), 100_000)
    Path("/proc/self/clear_refs").write_text("5")
    before, table = psutil.Process().memory_info().rss, dynamic(8, threshold)
    fill(table, keys)
    peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) - before
    # Paddle's row, with adagrad: 7 floats, and 9 more for a vector of 8. Then the key.
    admitted = table.statistics()["admitted"]
    raw = len(table) * (7 * 4 + 8) + admitted * 9 * 4
    return (
        f"| {len(table):,} | {admitted:,} | {raw / 1e6:.0f} | {peak / 1e6:.0f} | {peak / raw:.2f} |"
    )


def memories(keys: int) -> None:
    print("| Keys | Admitted | Raw, MB | Peak, MB | Ratio |\n|--:|--:|--:|--:|--:|")
    for threshold in (0, 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(memory, keys, threshold).result())


def serving(root: Path) -> None:
    random, table, chain = np.random.default_rng(0), dynamic(WIDTH, 0), [root / "base"]
    fill(table, int(FIELDS.sum()))

    def timed(name: str, action: Callable[[Path], object], folder: Path) -> None:
        start = time.perf_counter()
        action(folder)
        size = sum(path.stat().st_size for path in folder.iterdir())
        print(f"| {name} | {time.perf_counter() - start:.1f} | {size / 1e6:.0f} |")

    print(f"| {len(table):,} rows | Seconds | MB |\n|---|--:|--:|")
    timed("`save`", table.save, root / "checkpoint")
    timed("`load`", table.load, root / "checkpoint")
    timed("`write_base`", partial(write_base, table), chain[0])
    for day in range(3):
        dynamic_step(table, [zipf_ids(random, 16_384)])(0)
        delta = partial(write_delta, table, ServedTables(chain), threshold=0)
        chain.append(root / f"delta-{day}")
        timed(f"`write_delta` {day + 1}", delta, chain[-1])

    print("\n| Served from | Batch | Look-up, ms |\n|---|--:|--:|")
    served = {"A base": ServedTables(chain[:1]), "A base and 3 deltas": ServedTables(chain)}
    for size, count in [(1, 2000), (256, 200), (4096, 50)]:
        batches = [keys_of(zipf_ids(random, size)) for _ in range(count)]
        steps = {name: partial(look_up, tables, batches) for name, tables in served.items()}
        for name, took in medians(steps, count).items():
            print(f"| {name} | {size:,} | {took:.3f} |")


def look_up(tables: ServedTables, batches: list[np.ndarray], number: int) -> None:
    tables.pooled(batches[number], SLOTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["training", "memory", "serving"])
    parser.add_argument("--keys", type=int, default=10_000_000, help="for the memory figure")
    parser.add_argument("--threads", type=int, default=1, help="torch's; the tables use one")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "training": training,
            "memory": partial(memories, options.keys),
            "serving": partial(serving, Path(folder)),
        }
        for name in [options.only] if options.only else parts:
            parts[name]()
            print(flush=True)


if __name__ == "__main__":
    main()
