"""Schedules, windows, percentiles and the search, with no server."""

import asyncio
import itertools
import math
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_client.bench import Method, measuring
from rankline_client.bench.alarm import Alarm
from rankline_client.bench.command import parse_levels
from rankline_client.bench.limits import SEARCH_PRECISION, RateSearch
from rankline_client.bench.load import Load, OpenLoop, schedule
from rankline_client.bench.measuring import measure, percentile
from rankline_client.bench.triton import times_between
from rankline_contract.errors import ConfigError

seeded = settings(derandomize=True, max_examples=60, deadline=None)


@pytest.fixture
def replay(monkeypatch):
    """Measures scripted one-second windows of (answers, latency in ms), on a clock of its own."""

    def run(windows, *, rate=None, busy=0.1, late=0, **options):
        load = Load(SimpleNamespace(samples=[(0,)]), None)
        load.start = lambda: None
        script = iter([(10, 9_000), *windows])
        clock = SimpleNamespace(now=100.0)

        async def sleep(seconds):
            count, ms = next(script)
            for answered in clock.now + (np.arange(count) + 0.5) / count * seconds:
                load.answered.append(answered)
                load.due.append(answered - ms / 1000)
            load.finished += count
            load.scheduled += count
            load.late += late
            clock.now += seconds

        now = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.now * busy)
        monkeypatch.setattr(measuring, "time", now)
        monkeypatch.setattr(measuring, "asyncio", SimpleNamespace(sleep=sleep))
        monkeypatch.setattr(measuring, "_waited_for_a_core", lambda: 0)
        level = {"concurrency": None if rate else 1, "rate": rate, "batch_size": 1}
        return asyncio.run(measure(load, Method(**options), None, **level))

    return run


def test_a_closed_loop_reports_the_first_three_windows_that_agree(replay):
    result = replay([(50, 20), (100, 10), (109, 10), (103, 10.9), (1, 1)])
    assert (result.stable, result.seconds, result.throughput) == (True, 3, 104)
    assert (result.p50_ms, result.max_ms) == pytest.approx((10, 10.9))
    assert result.warnings == ()


@pytest.mark.parametrize("other", [(112, 10), (100, 11.2), (0, 10)])
def test_windows_that_never_agree_are_all_reported(replay, other):
    result = replay([(100, 10), other] * 3, max_trials=6)
    assert (result.stable, result.seconds) == (False, 6)
    assert result.throughput == (100 + other[0]) / 2
    assert "Not stable after 6 windows" in result.warnings[0]


def test_a_rate_keeps_the_window_with_the_stall_and_drops_the_warm_up(replay):
    result = replay([(100, 500), (100, 1), (100, 1), (100, 1)], rate=100)
    assert (result.stable, result.overloaded, result.seconds) == (True, False, 4)
    assert (result.p50_ms, result.p90_ms, result.max_ms) == pytest.approx((1, 500, 500))


def test_the_chance_of_poisson_arrivals_is_not_overload(replay):
    windows = [(80, 1), (110, 1), (85, 1)]
    assert replay(windows, rate=100, max_trials=3).overloaded
    assert replay(windows, rate=100, request_distribution="poisson").stable


def test_a_busy_generator_is_called_the_bottleneck(replay):
    (warning,) = replay([(100, 1)] * 3, busy=0.95).warnings
    assert "generator is the bottleneck: it was busy 95%" in warning


def test_it_warns_when_the_generator_cannot_keep_the_schedule(replay):
    result = replay([(100, 1)] * 3, rate=100, late=2)
    assert result.late_sends == 0.02
    assert any("over 1 ms late for 2.0%" in warning for warning in result.warnings)


def test_sends_behind_the_schedule_count_as_late(monkeypatch):
    async def run():
        sender = SimpleNamespace(samples=[(0,)], send=lambda *_: None)
        load = OpenLoop(sender, None, 100, Method())
        monkeypatch.setattr("rankline_client.bench.load.monotonic", lambda: 5.0)
        load.start()
        monkeypatch.setattr("rankline_client.bench.load.monotonic", lambda: 5.0305)
        load._send_due()
        load.stop()
        return load.scheduled, load.late

    assert asyncio.run(run()) == (4, 2)


@seeded
@given(st.lists(st.floats(0, 1e6), min_size=1), st.integers(0, 100))
def test_a_percentile_is_the_nearest_sample(values, percent):
    found = percentile(sorted(values), percent)
    around = [np.percentile(values, percent, method=side) for side in ("lower", "higher")]
    assert found in around


def test_percentiles_round_half_up_as_perf_analyzer_does():
    assert [percentile(range(10), percent) for percent in (50, 90, 95, 99)] == [5, 8, 9, 9]


def test_schedules_have_the_rate_and_the_spread_of_their_distribution():
    def gaps(distribution, seed=0):
        return np.diff(list(itertools.islice(schedule(250, distribution, seed), 20_000)))

    assert gaps("constant") == pytest.approx(0.004)
    poisson = gaps("poisson")
    assert (poisson.mean(), poisson.std()) == pytest.approx((0.004, 0.004), rel=0.03)
    assert (poisson == gaps("poisson")).all() and (poisson != gaps("poisson", 1)).all()


@pytest.mark.parametrize("platform", [sys.platform, "one without timerfd"])
def test_requests_follow_the_schedule_and_never_go_early(monkeypatch, platform):
    monkeypatch.setattr("rankline_client.bench.alarm.sys", SimpleNamespace(platform=platform))
    sent = []

    async def run():
        loop, enough = asyncio.get_running_loop(), asyncio.Event()

        def send(request, done):
            sent.append(time.monotonic())
            loop.call_soon(done, b"")
            if len(sent) == 50:
                enough.set()

        sender = SimpleNamespace(samples=[(0,)], send=send, read=lambda *_: (False, ()))
        load = OpenLoop(sender, None, 2_000, Method(max_in_flight=10**6))
        load.start()
        await asyncio.wait_for(enough.wait(), 30)
        load.stop()
        await load.drain()
        return np.array(load.due)

    due = uvloop.run(run())
    assert np.diff(due) == pytest.approx(0.0005, abs=1e-8)
    assert (np.array(sent) >= due).all()


def test_an_alarm_that_is_set_again_falls_silent():
    rings = []

    async def run():
        def ring():
            rings.append(1)
            alarm.set(time.monotonic() + 3600)

        alarm = Alarm(ring)
        alarm.set(time.monotonic())
        for _ in range(5):
            await asyncio.sleep(0.005)
        alarm.close()

    uvloop.run(run())
    assert rings == [1]


@seeded
@given(capacity=st.floats(0.1, 1e5), start=st.integers(1, 10_000))
def test_the_search_ends_just_under_the_capacity(capacity, start):
    search, tried = RateSearch(start, 1, 10_000), []
    while (rate := search.next_rate()) is not None:
        assert 1 <= rate <= 10_000 and rate not in tried and len(tried) < 20
        tried.append(rate)
        search.record(rate, rate <= capacity)
    best = max((rate for rate in tried if rate <= capacity), default=None)
    if capacity < 1:
        assert best is None
    else:
        assert best * (1 + SEARCH_PRECISION) >= min(capacity, 10_000)


def test_triton_times_are_differences_summed_over_versions():
    ms = 10**6
    before = {("a", "1"): [10, 10, 10, 9 * ms, 0, 0, 0], ("idle", "1"): [5] * 7}
    before["reloaded", "1"] = [99] * 7
    after = {**before, ("a", "1"): [12, 12, 11, 11 * ms, 0, 0, 0]}
    after["a", "2"] = after["reloaded", "1"] = [2, 4, 1, 6 * ms, 4 * ms, 8 * ms, 12 * ms]
    times = times_between(before, after)
    assert list(times) == ["a", "reloaded"]
    assert list(vars(times["a"]).values()) == [4, 3, 2, 1, 2, 3]
    assert times["reloaded"].queue_ms == 3


@pytest.mark.parametrize(
    ("text", "levels"),
    [("4", [4]), ("1:3", [1, 2, 3]), ("1:8:3", [1, 4, 7]), ("0.1:0.3:0.1", [0.1, 0.2, 0.3])],
)
def test_ranges_read_as_in_perf_analyzer(text, levels):
    assert parse_levels(text, "--flag") == levels


@pytest.mark.parametrize("text", ["x", "4:1", "1:4:0", "1:", "1:2:3:4", "1:1e9", "nan", "1,2:3"])
def test_a_bad_range_names_its_flag(text):
    with pytest.raises(ConfigError, match="--flag"):
        parse_levels(text, "--flag")


@pytest.mark.parametrize(
    "setting",
    [
        {"warmup_ms": -1},
        {"measurement_interval_ms": 0},
        {"max_trials": 0},
        {"percentile": 101},
        {"timeout_ms": math.inf},
        {"max_in_flight": 0},
        {"request_distribution": "burst"},
    ],
)
def test_a_bad_method_is_refused(setting):
    with pytest.raises(ConfigError):
        Method(**setting)
