import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_server.experiments.report.intervals import (
    chance_of_counts,
    clustered_rate,
    difference,
)
from rankline_server.experiments.report.values import difference_interval, mean_interval


@pytest.fixture(scope="module")
def simulation():
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[3] / "benchmarks/ab_tests.py"))


def test_an_aa_test_reports_a_difference_one_time_in_twenty(simulation):
    found = simulation.repeat(simulation.Scenario(users=400, share=0.5), 400)
    assert 0.02 <= found["difference"] <= 0.075 and found["by_request"] > 0.2
    assert found["covers_the_true_rate"] > 0.92 and found["mismatch"] <= 0.005


def test_a_planted_lift_and_a_planted_fall_are_found(simulation):
    for lift, verdict in (0.4, "better"), (-0.4, "worse"):
        _, row = simulation.simulate(simulation.Scenario(10_000, 0.5, lift=lift), 0)["variants"]
        low, high = row["difference_interval"]
        assert row["verdict"] == verdict and low < lift * simulation.RATE < high


def single_lists(converted, users):
    return clustered_rate(np.ones(users), np.arange(users) < converted)


def test_one_list_a_user_gives_the_textbook_intervals():
    """The figures are the usual worked examples of Wilson's and Newcombe's."""
    assert single_lists(81, 263).interval(0.95) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert single_lists(0, 20).interval(0.95) == pytest.approx((0, 0.1611), abs=1e-4)
    found = difference(single_lists(56, 70), single_lists(48, 80), 0.95)
    assert found == pytest.approx((0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize("robots", [1, 2, 3])
@pytest.mark.parametrize("lists", [100, 1_000, 10_000, 10**6])
def test_a_few_heavy_users_decide_nothing(robots, lists):
    shown, converted = np.ones(10_000), np.arange(10_000) < 100
    base, heavy = clustered_rate(shown, converted), [lists] * robots
    rate = clustered_rate(np.append(shown, heavy), np.append(converted, heavy))
    assert rate.value > 1.9 * base.value and difference(rate, base, 0.95)[0] < 0


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 10**6), st.floats(0, 1)), min_size=1, max_size=30))
def test_an_interval_holds_its_rate_and_is_never_narrower_than_a_binomials(users):
    shown = np.array([lists for lists, _ in users])
    rate = clustered_rate(shown, np.array([round(lists * part) for lists, part in users]))
    low, high = rate.interval(0.95)
    assert 0 <= low <= rate.value <= high <= 1 and low < high
    assert 0 < rate.effective_size <= shown.sum()


@pytest.mark.parametrize(
    ("live", "b", "share", "is_mismatch"),
    [(5_050, 4_950, 0.5, False), (5_250, 4_750, 0.5, True), (9, 1, 0.01, False), (1, 9, 1, True)],
)
def test_a_sample_ratio_mismatch(live, b, share, is_mismatch):
    chance = chance_of_counts({"live": live, "b": b}, {"live": 1 - share, "b": share})
    assert (chance < 0.001) == is_mismatch


def spending(random, users, times=1.0):
    """One user in twenty pays, and a hundredth of the payers bring a third of the money."""
    return times * random.lognormal(3, 2, users) * (random.random(users) < 0.05)


@pytest.mark.parametrize(("users", "live"), [(500, 500), (100, 900)])
def test_an_aa_test_on_heavy_tailed_value_finds_a_difference_one_time_in_twenty(users, live):
    random = np.random.default_rng(0)
    pairs = ((spending(random, users), spending(random, live)) for _ in range(400))
    low, high = np.array([difference_interval(*pair, 0.95) for pair in pairs]).T
    assert 0.025 < np.mean((low > 0) | (high < 0)) < 0.075


def test_a_real_gain_in_value_is_found_and_covered():
    random = np.random.default_rng(0)
    live, variant = spending(random, 100_000), spending(random, 100_000, 1.5)
    usual = 0.05 * np.exp(5)
    low, high = difference_interval(variant, live, 0.95)
    assert 0 < low < 0.5 * usual < high
    low, high = mean_interval(live, 0.95)
    assert low < usual < high and high - live.mean() > live.mean() - low
    assert mean_interval(np.array([0] * 99 + [5.0]), 0.95) is None
    assert np.isfinite(difference_interval(np.ones(40), np.ones(40), 0.999999)).all()
