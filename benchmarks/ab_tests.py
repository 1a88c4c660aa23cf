"""`python -m benchmarks.ab_tests`: how often simulated tests report a difference.

Users differ widely in how many lists they see and in how readily they convert. The gateway's hash
deals them out, under a new salt in each repeat, and the report's code gives the verdict.
"""

from __future__ import annotations

import argparse
import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from rankline_contract.manifest.live import LIVE, SLOTS
from rankline_server.common.worker_protocol import Routing
from rankline_server.experiments.assignment import variant_of
from rankline_server.experiments.impression_log import BY_HASH, TrafficSplit
from rankline_server.experiments.report.reading import Echo, Impression
from rankline_server.experiments.report.summary import BETTER, WORSE, summarise
from rankline_server.experiments.report.tally import ConversionTally, Question

RATE = 0.08
_LISTS = 0.7, 1.3
_NOON = 1_772_452_800


@dataclass(frozen=True)
class Scenario:
    users: int
    share: float
    """Of each variant."""
    variants: int = 1
    lift: float = 0.0
    value_spread: float = 0.0
    """If not 0, each conversion has a log-normal value with this sigma."""


SCENARIOS = {
    "aa": Scenario(1_000, 0.5),
    "large": Scenario(5_000, 0.5),
    "canary": Scenario(2_000, 0.05),
    "three": Scenario(1_000, 0.25, variants=3),
    "lift": Scenario(10_000, 0.5, lift=0.3),
    "value": Scenario(1_000, 0.5, value_spread=2),
    "value-canary": Scenario(2_000, 0.05, value_spread=2),
}


def simulate(scenario: Scenario, seed: int) -> dict[str, Any]:
    random, width = np.random.default_rng(seed), round(scenario.share * SLOTS)
    slots = {f"v{n}": ((n * width, (n + 1) * width),) for n in range(scenario.variants)}
    traffic = Routing(f"salt-{seed}", slots)
    split = TrafficSplit.of(traffic.salt, slots)
    users = [f"u{number}" for number in range(scenario.users)]
    variants = [variant_of(traffic, user, None) for user in users]
    counts = np.ceil(random.lognormal(*_LISTS, len(users))).astype(int)
    propensity = random.beta(0.5, 0.5 * (1 - RATE) / RATE, len(users))
    propensity *= np.where(np.array(variants) == LIVE, 1, 1 + scenario.lift)
    owners = np.arange(len(users)).repeat(counts)
    converted = np.flatnonzero(random.random(len(owners)) < propensity[owners])
    common = "1", BY_HASH, *split
    tally = ConversionTally(Question())
    values = random.lognormal(3, scenario.value_spread, len(converted)).tolist()
    tally.add_events(
        Echo(str(number), _NOON + 60, "a", None, value if scenario.value_spread else None)
        for number, value in zip(converted.tolist(), values, strict=True)
    )
    lists = (
        Impression(_NOON, str(number), "/v1/recommend", variants[u], *common, users[u], None, ["a"])
        for number, u in enumerate(owners.tolist())
    )
    tally.add_lists(lists, {})
    return summarise(tally)


def differs_by_request(row: dict[str, Any], live: dict[str, Any], variants: int) -> bool:
    """The usual test of two proportions, which takes every list for an independent trial."""
    pooled = (row["conversions"] + live["conversions"]) / (row["lists"] + live["lists"])
    variance = pooled * (1 - pooled) * (1 / row["lists"] + 1 / live["lists"])
    return math.erfc(abs(row["difference"]) / math.sqrt(2 * variance)) < 0.05 / variants


def usual_value(scenario: Scenario) -> float:
    """Of a user. The mean of a count is the sum of the chances that it is above 0, 1, 2 and on."""
    above = (1 - NormalDist(*_LISTS).cdf(math.log(count)) for count in range(1, 5_000))
    return (1 + sum(above)) * RATE * math.exp(3 + scenario.value_spread**2 / 2)


def repeat(scenario: Scenario, repeats: int) -> dict[str, float]:
    """The part of the repeats in which each thing happened."""
    times: Counter[str] = Counter()
    for seed in range(repeats):
        report = simulate(scenario, seed)
        live, *others = report["variants"]
        low, high = live["interval"]
        times["difference"] += any(row["verdict"] in (BETTER, WORSE) for row in others)
        times["better"] += any(row["verdict"] == BETTER for row in others)
        times["by_request"] += any(differs_by_request(row, live, len(others)) for row in others)
        times["covers_the_true_rate"] += low <= RATE <= high
        if scenario.value_spread:
            times["value_differs"] += others[0]["value"]["verdict"] in (BETTER, WORSE)
            low, high = live["value"]["interval"]
            times["covers_the_true_value"] += low <= usual_value(scenario) <= high
        times["mismatch"] += report["sample_ratio"]["mismatch"]
    return {name: count / repeats for name, count in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SCENARIOS)
    parser.add_argument("--repeats", type=int, default=2_000, help="A tenth of it for a lift.")
    given = parser.parse_args()
    for name in [given.only] if given.only else SCENARIOS:
        scenario = SCENARIOS[name]
        repeats = max(given.repeats // 10, 1) if scenario.lift else given.repeats
        found = asdict(scenario) | {"repeats": repeats} | repeat(scenario, repeats)
        print(json.dumps({name: found}), flush=True)


if __name__ == "__main__":
    main()
