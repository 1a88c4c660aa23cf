"""Reads a fit's records: where it stands, which round was best and whether it is over."""

from __future__ import annotations

from typing import Any

from ..config.base import Optimisation

Record = dict[str, Any]

NDCG = "ndcg@10"
_FINAL_RATE = 0.01
# Validation is level once its last few rounds add less than this share to the best before them.
_LEVEL_ROUNDS, _LEVEL_GAIN = 3, 0.005
# A model is outdone if it scores under this share of its rival.
_OUTDONE = 0.9
# Shares of the planned training: when either can first be told, and what cooling down then takes.
_TOO_EARLY, _COOLING = 0.2, 0.1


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
    """The latest that ties with the highest score, or is within its own `noise` of it."""
    validated = {place: record for place, record in enumerate(records) if metric in record}
    highest = max((record[metric] for record in validated.values()), default=0)
    level = (p for p, r in validated.items() if r[metric] + r.get("noise", 0) >= highest)
    return max(level, default=None)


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


def reason_to_stop(records: list[Record], metric: str, rival: float) -> str | None:
    """Why the rest of the schedule is not worth its time. `rival` is a score to be had for free."""
    scores = [record[metric] for record in records if metric in record]
    if _cooling_from(records) or not _TOO_EARLY <= records[-1]["done"] < 1 - _COOLING:
        return None
    if len(scores) > 1 and max(scores) < _OUTDONE * rival:
        return "the item-to-item counts are well ahead"
    earlier, latest = scores[:-_LEVEL_ROUNDS], scores[-_LEVEL_ROUNDS:]
    if earlier and max(latest) < (1 + _LEVEL_GAIN) * max(earlier):
        return "validation has levelled off"
    return None


def hurried(done: float, records: list[Record]) -> float:
    """Stopping at a high rate would waste the run, so the rest of the schedule goes by quickly."""
    start = _cooling_from(records)
    return done if start is None else round(start + (done - start) * (1 - start) / _COOLING, 9)


def share_left(records: list[Record]) -> float:
    return min(max(1 - records[-1]["done"], 0), _COOLING if _cooling_from(records) else 1)


def _cooling_from(records: list[Record]) -> float | None:
    return next((record["done"] for record in records if "stopping" in record), None)
