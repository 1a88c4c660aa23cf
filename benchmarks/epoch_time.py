"""Seconds an epoch beside RecTools' HSTUModel, when both learn from the very same events.

python -m benchmarks.epoch_time ml-1m.csv
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import polars as pl

from rankline_training.reading import read_events

from .training import run_ours, run_peer, seconds_an_epoch

# RecTools reads 200 events and the one that follows them. Two more are held out.
_LATEST_EVENTS = 203


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--peer-batches", type=int, nargs="+", default=[128, 32, 8])
    options = parser.parse_args()
    events = read_events(options.data).frame
    if "time" in events:
        events = events.sort("time", maintain_order=True)
    events = events.filter(pl.col("user").cum_count(reverse=True).over("user") <= _LATEST_EVENTS)

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        # In turns, so that a change in the machine's speed reaches both.
        for batch in options.peer_batches:
            ours = run_ours(events, Path(scratch), epochs=1)
            rows.append((batch, ours, run_peer(events, Path(scratch), 1, batch, 0.001)))
    print("Peer's batch   Rankline s, MB   RecTools s, MB   ratio")
    for batch, *curves in rows:
        own, peer = map(seconds_an_epoch, curves)
        cells = [f"{seconds_an_epoch(c):10.1f}{c[-1]['megabytes']:7.0f}" for c in curves]
        print(f"{batch:12}{''.join(cells)}{peer / own:8.2f}")


if __name__ == "__main__":
    main()
