"""`python -m benchmarks.drift`: whether months of nightly warm starts wear a model down."""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import polars as pl

import rankline
from rankline_training.reading import read_events

from .nightly import BUNDLED, WEEK, ndcg, next_baskets, pooled

_DAY = 86_400
_WEEKS, _MEASURED_WEEKS = 28, 6
_FILES: dict[str, Any] = {"items": BUNDLED / "items.csv.xz", "users": BUNDLED / "users.csv.xz"}


def chain(folder: Path) -> dict[str, Any]:
    log = read_events(BUNDLED / "events.csv.xz").frame
    end = log.select(pl.max("time")).item() + 1

    def train(name: str, before: int, warm_start: Path | None = None) -> Path:
        events = log.filter(pl.col("time") < before)
        return rankline.train(events, folder / name, warm_start=warm_start, quiet=True, **_FILES)

    run, served = train("first", end - _WEEKS * WEEK), folder / "warm"
    rankline.export(run, folder / "never retrained", quiet=True)
    scores: dict[str, list[Any]] = defaultdict(list)
    nights, refused = 0, []
    for now in range(end - _WEEKS * WEEK + _DAY, end - WEEK + 1, _DAY):
        if log["time"].is_between(now - _DAY, now, "left").any():
            run, nights = train(str(now), now, run), nights + 1
            try:
                rankline.export(run, served, quiet=True)
            except rankline.NotPromotedError as refusal:
                refused.append(refusal.reasons)
                rankline.export(run, served, force=True, quiet=True)
        if (end - now) % WEEK or end - now > _MEASURED_WEEKS * WEEK:
            continue
        rankline.export(train(f"scratch-{now}", now), folder / "scratch", force=True, quiet=True)
        week = log.filter(pl.col("time").is_between(now, now + WEEK, "left"))
        baskets = next_baskets(log.filter(pl.col("time") < now), week)
        models = {n: rankline.load(folder / n) for n in ("warm", "scratch", "never retrained")}
        for route in ("recommend", "retrieve"):
            scores[route].append({n: ndcg(getattr(m, route), baskets) for n, m in models.items()})
    return {"nights": nights, "refused": refused} | {r: pooled(s) for r, s in scores.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(chain(Path(scratch)), indent=1))
