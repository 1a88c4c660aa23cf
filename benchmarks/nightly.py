"""`python -m benchmarks.nightly`: replays Online Retail's last weeks through the nightly job."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import polars as pl

import rankline
from rankline.commands.demo import DATA as BUNDLED
from rankline_training.reading import read_events
from rankline_training.recommender.evaluation.metrics import ndcg_of_each

from .servers import HEADERS, WRITE_KEY, Server, rankline_server

WEEK = 7 * 86_400
_FILES = "--items", BUNDLED / "items.csv.xz", "--users", BUNDLED / "users.csv.xz"
_PAUSE_SECONDS = 0.05
_SWITCH_SECONDS = 60


def timed(*arguments: Any) -> float:
    """The whole command, as cron would run it. A release that the gate refuses ends the replay."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "rankline", *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{' '.join(command)} exited with {ended.returncode}:\n{ended.stderr}")
    return time.perf_counter() - started


@contextmanager
def steady_requests(server: Server, users: list[str]) -> Iterator[Counter[str]]:
    """Counts the replies by release. An error or a fallback counts as failed."""
    counts: Counter[str] = Counter(failed=0)
    stop = threading.Event()

    def keep_asking() -> None:
        with httpx.Client(base_url=server.url, headers=HEADERS) as http:
            while not stop.wait(_PAUSE_SECONDS):
                body = {"user_id": users[counts.total() % len(users)]}
                try:
                    reply = http.post("/v1/recommend", json=body).raise_for_status().json()
                    is_whole = reply["source"] == "model" and "degraded" not in reply
                except httpx.HTTPError:
                    is_whole = False
                counts[reply["release"] if is_whole else "failed"] += 1

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield counts
    finally:
        stop.set()
        thread.join()


def next_baskets(past: pl.DataFrame, week: pl.DataFrame) -> pl.DataFrame:
    """Each returning customer's first basket of the week, with all that came before the week."""
    first = week.filter(pl.col("time") == pl.min("time").over("user"))
    baskets = first.group_by("user", maintain_order=True).agg("item", pl.first("time"))
    histories = past.sort("time", maintain_order=True).group_by("user")
    return baskets.join(histories.agg(items="item", times="time"), "user", maintain_order="left")


def ndcg(ask: Callable[..., Any], baskets: pl.DataFrame, stored: bool = False) -> np.ndarray:
    """Of each basket. A request brings its history, unless that is `stored`."""
    lists, targets = [], []
    for user, chosen, moment, items, times in baskets.iter_rows():
        history = None if stored else list(map(rankline.Event, items, times))
        lists.append(np.array(ask(user, history=history, time=moment).ids))
        targets.append(np.unique(chosen))
    return ndcg_of_each(lists, targets)


def pooled(weeks: list[dict[str, np.ndarray]]) -> dict[str, Any]:
    scores = {name: np.concatenate([week[name] for week in weeks]) for name in weeks[0]}
    lead = scores["warm"] - scores["scratch"]
    return {
        "baskets": len(lead),
        "ndcg@10": {name: found.mean() for name, found in scores.items()},
        "standard error of warm less scratch": lead.std() / len(lead) ** 0.5,
    }


def post(client: rankline.Client, week: pl.DataFrame) -> None:
    for part in week.iter_slices(1_000):
        rows = part.iter_rows()
        client.add_events([rankline.Event(item, time, user_id=user) for user, item, time in rows])


def wait_for(client: rankline.Client, release: int) -> None:
    deadline = time.monotonic() + _SWITCH_SECONDS
    while client.releases()["serving"] != str(release):
        if time.monotonic() > deadline:
            raise SystemExit(f"The gateway did not switch to release {release}.")
        time.sleep(_PAUSE_SECONDS)


def verdicts(folder: Path, log: pl.DataFrame, served: Path) -> dict[str, list[str]]:
    """The gate's reasons against spoiled copies of the whole log. No reason means promotion."""
    ids = log["item"].unique().sort()
    spoiled = {
        "truncated": log.head(log.height * 4 // 5),
        "shuffled": log.with_columns(pl.col("item").shuffle(seed=0)),
        "renamed": log.with_columns(pl.col("item").replace(ids, ids.shuffle(seed=0))),
    }
    found: dict[str, list[str]] = {name: [] for name in spoiled}
    for name, events in spoiled.items():
        run = rankline.train(events, folder / name, quiet=True)
        try:
            rankline.export(run, served)
        except rankline.NotPromotedError as refusal:
            found[name] = refusal.reasons
    return found


def replay(folder: Path, weeks: int, engine: str) -> dict[str, Any]:
    log = read_events(BUNDLED / "events.csv.xz").frame
    start = log.select(pl.max("time")).item() + 1 - weeks * WEEK
    served, dump, whole = folder / "warm", folder / "dump.parquet", folder / "log.parquet"
    rivals = {"scratch": folder / "scratch", "never retrained": folder / "frozen"}
    past = log.filter(pl.col("time") < start)
    past.write_parquet(whole)
    timed("train", whole, *_FILES, "--out", folder / "first")
    for repository in (served, *rivals.values()):
        timed("export", folder / "first", "--repository", repository)

    seconds: Counter[str] = Counter()
    scores = []
    with (
        rankline_server(served, engine) as server,
        steady_requests(server, past["user"].unique().sort().to_list()) as replies,
        rankline.Client(server.url, api_key=WRITE_KEY) as client,
    ):
        for step in range(weeks):
            week = log.filter((pl.col("time") - start) // WEEK == step)
            if step:
                baskets = next_baskets(past, week)
                scores.append({"warm": ndcg(client.recommend, baskets, stored=True)})
                for name, repository in rivals.items():
                    scores[-1][name] = ndcg(rankline.load(repository).recommend, baskets)
            post(client, week)
            past = pl.concat((past, week))
            past.write_parquet(whole)
            warm, scratch = folder / f"warm-{step}", folder / f"scratch-{step}"
            seconds["dump"] += timed("events", "dump", "--repository", served, "--out", dump)
            seconds["warm"] += timed("train", dump, *_FILES, "--warm-start", served, "--out", warm)
            seconds["warm export"] += timed("export", warm, "--repository", served)
            wait_for(client, step + 2)
            seconds["scratch"] += timed("train", whole, *_FILES, "--out", scratch)
            seconds["scratch export"] += timed("export", scratch, "--repository", rivals["scratch"])
            print(f"Week {step + 1}: {week.height:,} events", dict(seconds), file=sys.stderr)

    return {
        "replies by release": replies,
        "events in the log": log.height,
        "events in the last warm run": json.loads((warm / "run.json").read_text())["data"][
            "events"
        ],
        **pooled(scores),
        "seconds a step": {name: total / weeks for name, total in seconds.items()},
        "refused": verdicts(folder, log, served),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weeks", type=int, default=7, choices=range(2, 41), metavar="2..40")
    parser.add_argument("--engine", default="triton", choices=("triton", "local"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(replay(Path(scratch), arguments.weeks, arguments.engine), indent=1))


if __name__ == "__main__":
    main()
