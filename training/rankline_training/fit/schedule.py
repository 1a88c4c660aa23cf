"""Reads a fit's records: where it stands, which round was best and whether it is over."""

from __future__ import annotations

from typing import Any

from ..config.base import Optimisation

Record = dict[str, Any]

NDCG = "ndcg@10"
_FINAL_RATE = 0.01


def rate(done: float, config: Optimisation) -> float:
    """The share of the learning rate: a linear rise, a level stretch, then a polynomial fall."""
    if done < config.warmup:
        return done / config.warmup
    left = min(max(1 - done, 0) / (1 - config.warmup - config.hold), 1)
    return max(left**config.decay_power, _FINAL_RATE)


def position(records: list[Record]) -> tuple[int, int]:
    """The epoch to go on with, and how many of its steps are done."""
    if not records:
        return 1, 0
    last = records[-1]
    return (last["epoch"], last["paused_at"]) if "paused_at" in last else (last["epoch"] + 1, 0)


def best_round(records: list[Record], metric: str) -> int | None:
    # The later of equals, since a small validation set ties often.
    validated = [place for place in reversed(range(len(records))) if metric in records[place]]
    return max(validated, key=lambda place: records[place][metric], default=None)


def best_score(records: list[Record], metric: str = NDCG) -> float | None:
    best = best_round(records, metric)
    return None if best is None else records[best][metric]


def finished(records: list[Record], config: Optimisation, metric: str, goal: float | None) -> bool:
    if records and records[-1]["done"] >= 1:
        return True
    best = best_round(records, metric)
    if best is None:
        return False
    if goal is not None and records[best][metric] >= goal:
        return True
    waited = sum(metric in record for record in records[best + 1 :])
    return config.patience is not None and waited >= config.patience
