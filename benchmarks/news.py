"""`python -m benchmarks.news clicks.parquet`: a day of Globo's news, replayed through HTTP.

The default recipe trains on four days of a tenth of the readers. The fifth day's clicks are then
posted in order, and the gateway is asked just before each. The rule beside it lists the last hour's
most clicked articles. Both leave out what the reader has read.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections import Counter, defaultdict, deque
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import rankline

from .servers import WRITE_KEY, rankline_server

_HOUR, _TRAINING_DAYS, _TOP = 3_600, 4, 10


class LastHour:
    def __init__(self) -> None:
        self.read: dict[str, set[str]] = defaultdict(set)
        self._clicks: deque[tuple[int, str]] = deque()
        self._counts: Counter[str] = Counter()

    def add(self, user: str, item: str, time: int) -> None:
        self.read[user].add(item)
        self._clicks.append((time, item))
        self._counts[item] += 1

    def recommend(self, user: str, time: int) -> list[str]:
        while self._clicks and self._clicks[0][0] < time - _HOUR:
            self._counts[self._clicks.popleft()[1]] -= 1
        self._counts = +self._counts
        unread = [item for item, _ in self._counts.most_common() if item not in self.read[user]]
        return unread[:_TOP]


def replayed(client: rankline.Client, past: pl.DataFrame, day: pl.DataFrame) -> dict[str, Any]:
    rule, hits, is_first = LastHour(), [], []
    for click in past.iter_rows():
        rule.add(*click)
    for user, item, time in day.iter_rows():
        served = client.recommend(user, time=time, exclude_seen=True)
        if served.degraded:
            raise SystemExit(f"A reply had to do without: {served.degraded}")
        hits.append((item in served.ids, item in rule.recommend(user, time)))
        is_first.append(not rule.read[user])
        client.add_events([rankline.Event(item, time, user_id=user)])
        rule.add(user, item, time)
    table = np.array(hits, np.float64)
    return {"everyone": _hit_rates(table), "first_time": _hit_rates(table[is_first])}


def _hit_rates(hits: np.ndarray) -> dict[str, float]:
    served, last_hour = hits.mean(0).round(4).tolist()
    error = round(float((hits[:, 0] - hits[:, 1]).std() / len(hits) ** 0.5), 4)
    return {"clicks": len(hits), "served": served, "last_hour": last_hour, "error_of_lead": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clicks", type=Path, help="with user_id, item_id and timestamp")
    parser.add_argument("--readers", type=int, default=0, help="the last digit of their ids")
    parser.add_argument("--day", type=int, default=5, help="of October 2017, to replay")
    parser.add_argument("--engine", choices=["local", "triton"], default="local")
    parser.add_argument("--folder", type=Path, help="keeps the run and the repository")
    options = parser.parse_args()
    midnight = datetime(2017, 10, options.day, tzinfo=timezone.utc)
    first, cut, end = ((midnight + timedelta(days)).timestamp() for days in (-_TRAINING_DAYS, 0, 1))
    clicks = (
        pl.read_parquet(options.clicks, columns=["user_id", "item_id", "timestamp"])
        .filter(pl.col("user_id") % 10 == options.readers)
        .cast({"user_id": pl.String, "item_id": pl.String})
        .sort("timestamp", maintain_order=True)
    )
    past, day = (
        clicks.filter(pl.col("timestamp").is_between(*ends, closed="left"))
        for ends in ((first, cut), (cut, end))
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        report = rankline.evaluate(rankline.train(past, folder / "run"))
        rankline.export(folder / "run", folder / "repository")
        with (
            rankline_server(folder / "repository", options.engine) as server,
            rankline.Client(server.url, api_key=WRITE_KEY) as client,
        ):
            results = replayed(client, past, day)
    results["printed"] = round(report["metrics"][report["served"]]["hr@10"], 4)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
