"""Two one-thread ranks beside one: python -m benchmarks.distributed EVENT_LOG

It times the training steps of `rankline train`, and weighs each rank's part of a static table.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from rankline_contract.clicks.rows import RowSchema
from rankline_training.clicks import building
from rankline_training.clicks.config import ClickRecipe
from rankline_training.fit.distributed import ranks
from rankline_training.runs.record import read_record

from . import click_data

TABLE_ROWS = 20_000_000
_ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def seconds(folder: Path, processes: int, phase: str, *arguments: object) -> float:
    """Of the epochs after the first, which also pays for warming up."""
    out = tempfile.mkdtemp(dir=folder)
    options = *arguments, "--out", out, "--nproc", processes, "--set", "refit=false"
    command = [sys.executable, "-m", "rankline", "train", *map(str, options)]
    subprocess.run(command, env=_ONE_THREAD, check=True, capture_output=True)
    first, *_, last = read_record(Path(out)).training.curves[phase]
    return last["seconds"] - first["seconds"]


def weigh_table() -> None:
    import torchrec  # noqa: F401  (so that its libraries do not count as the table)

    recipe, schema = ClickRecipe(shard=True), RowSchema(single=("id",))
    with ranks.joined("cpu"):
        building.static_table(recipe, schema, 100)
        before = psutil.Process().memory_info().rss
        table = building.static_table(recipe, schema, TABLE_ROWS)
        sizes = ranks.gather(round((psutil.Process().memory_info().rss - before) / 2**20))
        if ranks.leads():
            print(f"{type(table).__name__} of {TABLE_ROWS:,} rows: MB on each rank {sizes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--recipes", nargs="*", default=["hstu", "dlrm", "dlrm-dynamic"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        click_data.write_split_binary(folder / "clicks", 150_000)
        clicks = "dlrm", folder / "clicks", "--set", "batch_size=8192", "--set", "epochs=3"
        events = "retrieval", options.events, "--set", "retrieval={epochs: 4, batch_events: 4096}"
        for name in options.recipes:
            job = *(events if name == "hstu" else clicks), "--recipe", name
            for _ in range(options.rounds):
                one, two = (seconds(folder, processes, *job) for processes in (1, 2))
                print(f"{name}: two ranks are {one / two:.2f} times as fast", flush=True)
    for processes in (1, 2):
        agent = (
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={processes}",
        )
        subprocess.run(
            [sys.executable, "-m", *agent, "-m", __spec__.name], env=_ONE_THREAD, check=True
        )


if __name__ == "__main__":
    weigh_table() if "RANK" in os.environ else main()
