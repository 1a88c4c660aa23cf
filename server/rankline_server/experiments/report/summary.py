"""The report on one split, in the form that `--json` prints."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

import numpy as np

from rankline_contract.errors import ConfigError, DataError
from rankline_contract.manifest.live import LIVE, share_left

from ..impression_log import NAMED, NO_ID, NOT_LOADED
from .intervals import Rate, chance_of_counts, clustered_rate, difference
from .tally import ERASED, ConversionTally, Period, Question, Units
from .values import difference_interval, mean_interval

BETTER, WORSE, UNCLEAR, TOO_FEW, UNRELIABLE = "better", "worse", "unclear", "too_few", "unreliable"
NO_SPLIT_NAME = "none"
FEWEST_USERS, FEWEST_CONVERTED = 30, 10
# Every report makes this check, so it must seldom cry wolf.
_MISMATCH_CHANCE = 0.001


def summarise(tally: ConversionTally) -> dict[str, Any]:
    question, period = tally.question, _chosen(tally)
    shares = _shares(period)
    names = dict.fromkeys([*shares, *period.units])
    users = {name: len(period.units.get(name, ())) for name in names}
    chance = chance_of_counts(users, shares)
    is_mismatch = chance < _MISMATCH_CHANCE
    # Bonferroni: with several variants, all of the differences hold at once this often.
    each = 1 - (1 - question.confidence) / max(len(names) - 1, 1)
    has_values = any(unit.value for own in period.units.values() for unit in own.values())

    def rows_of(units: Units, confidence: float) -> list[dict[str, Any]]:
        rows = _rate_rows(period, units, names, question, confidence)
        for row in rows:
            row["value"] = (
                _value(units, row["variant"], question, confidence) if has_values else None
            )
            for part in filter(None, (row, row["value"])) if is_mismatch else ():
                part["verdict"] = part["verdict"] and UNRELIABLE
        return rows

    # The same again for the placements.
    in_each = 1 - (1 - each) / max(len(period.placements), 1)
    placements = {name: rows_of(own, in_each) for name, own in sorted(period.placements.items())}
    others = [other for other in _in_order(tally) if other is not period]
    units = {unit: name for name, counts in period.units.items() for unit in counts}
    return _described(period) | {
        "per": "user" if question.per_user else "list",
        "window_seconds": question.window,
        "confidence": question.confidence,
        "confidence_of_each_difference": each,
        "variants": rows_of(period.units, each),
        "placements": placements,
        "sample_ratio": {"p_value": chance, "mismatch": is_mismatch},
        "lists_left_out": {why: period.left_out[why] for why in (NAMED, NO_ID, NOT_LOADED, ERASED)},
        "events": _events(tally, period),
        "sessions_that_logged_in": len(tally.logged_in & units.keys()),
        "users_that_moved": _moved(units, period, others),
        "other_splits": list(map(_described, others)),
    }


def _in_order(tally: ConversionTally) -> list[Period]:
    return sorted(tally.periods.values(), key=lambda period: period.last)


def _name(period: Period) -> str:
    return period.split.name or NO_SPLIT_NAME


def _chosen(tally: ConversionTally) -> Period:
    """Pooling splits would compare one week's users with another's, as the shares differ."""
    periods, wanted = _in_order(tally), tally.question.split
    if not periods:
        raise DataError(
            "The log has no list to report on. Check --shown-log, and any --since, --until, "
            "--route or --placement."
        )
    if wanted is None:
        # After a variant has won and taken all the traffic, the test is still what is of interest.
        return max(periods, key=lambda p: (sum(s > 0 for s in _shares(p).values()) > 1, p.last))
    by_name = {_name(period): period for period in periods}
    if wanted not in by_name:
        raise ConfigError(f"The log has no split {wanted[:40]!r}. It has {', '.join(by_name)}.")
    return by_name[wanted]


def _shares(period: Period) -> dict[str, float]:
    return {LIVE: share_left(period.split.shares)} | period.split.shares


def _described(period: Period) -> dict[str, Any]:
    first, last = (
        f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        for time in (period.first, period.last)
    )
    split = {"split": _name(period), "salt": period.split.salt, "shares": _shares(period)}
    lists = sum(unit.lists for units in period.units.values() for unit in units.values())
    return split | {"first_time": first, "last_time": last, "lists": lists}


def _rate_rows(
    period: Period, units: Units, names: Iterable[str], question: Question, confidence: float
) -> list[dict[str, Any]]:
    rows, rates = {}, {}
    for name in names:
        rows[name], rates[name] = _measured(period, units, name, question)
    for name in rows.keys() - {LIVE}:
        rows[name] |= _compared(rates[name], rates[LIVE], confidence)
        rows[name]["verdict"] = _verdict(rows[name], rows[LIVE])
    return list(rows.values())


def _value(units: Units, name: str, question: Question, confidence: float) -> dict[str, Any]:
    own, live = (
        np.array([u.value for u in units.get(n, {}).values()], float) for n in (name, LIVE)
    )
    found: dict[str, Any] = {
        "total": float(own.sum()),
        "per_user": float(own.mean()) if len(own) else None,
        "interval": mean_interval(own, question.confidence),
    } | dict.fromkeys(("difference", "difference_interval", "lift", "verdict"))
    if name == LIVE:
        return found
    is_enough = min(len(own), len(live)) >= FEWEST_USERS
    if not is_enough or (interval := difference_interval(own, live, confidence)) is None:
        return found | {"verdict": TOO_FEW}
    return found | {
        "difference": float(own.mean() - live.mean()),
        "difference_interval": interval,
        "lift": float(own.mean() / live.mean() - 1) if live.mean() > 0 else None,
        "verdict": _side(*interval),
    }


def _measured(
    period: Period, units: Units, name: str, question: Question
) -> tuple[dict[str, Any], Rate | None]:
    pairs = [(unit.lists, unit.converted) for unit in units.get(name, {}).values()]
    shown, converted = np.array(pairs, np.int64).reshape(-1, 2).T
    counts = (shown > 0, converted > 0) if question.per_user else (shown, converted)
    rate = clustered_rate(*counts) if len(shown) else None
    row = {
        "variant": name,
        "releases": sorted(period.releases.get(name, ()), key=lambda text: (len(text), text)),
        "users": len(shown),
        "converted_users": int(np.count_nonzero(converted)),
        "lists": int(shown.sum()),
        "conversions": int(converted.sum()),
        "rate": None if rate is None else rate.value,
        "interval": None if rate is None else rate.interval(question.confidence),
    }
    return row | _compared(None, None, question.confidence) | {"verdict": None}, rate


def _compared(rate: Rate | None, base: Rate | None, confidence: float) -> dict[str, Any]:
    if rate is None or base is None:
        return dict.fromkeys(("difference", "difference_interval", "lift"))
    return {
        "difference": rate.value - base.value,
        "difference_interval": difference(rate, base, confidence),
        "lift": rate.value / base.value - 1 if base.value else None,
    }


def _verdict(row: dict[str, Any], live: dict[str, Any]) -> str:
    converted = row["converted_users"] + live["converted_users"]
    if min(row["users"], live["users"]) < FEWEST_USERS or converted < FEWEST_CONVERTED:
        return TOO_FEW
    return _side(*row["difference_interval"])


def _side(low: float, high: float) -> str:
    return BETTER if low > 0 else WORSE if high < 0 else UNCLEAR


def _events(tally: ConversionTally, period: Period) -> dict[str, Any]:
    start, end = int(period.first), period.last + tally.question.window
    echoes = (echo for own in tally.unmatched.values() for echo in own.values())
    unmatched = sum(start <= echo.time <= end for echo in echoes)
    return {name: period.events[name] for name in ("credited", "late", "other_item")} | {
        "unmatched": unmatched,
        "credited_by_type": dict(period.credited_types.most_common()),
        "value_types": tally.value_types,
        "types_seen": sorted(tally.types_seen),
    }


def _moved(units: dict[str, str], period: Period, others: list[Period]) -> int:
    """Users who had another variant under an earlier split with the same salt."""
    earlier = (o for o in others if o.split.salt == period.split.salt and o.first < period.first)
    moved = {
        unit
        for other in earlier
        for name, counts in other.units.items()
        for unit in counts
        if units.get(unit, name) != name
    }
    return len(moved)
