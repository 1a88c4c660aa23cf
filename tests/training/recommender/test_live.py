"""Baselines, the choice of what to serve, and figures that hold when later events are posted."""

import json

import numpy as np
import polars as pl
import pytest

import rankline
from rankline_client.bench.command import choose_target
from rankline_client.bench.method import Method
from rankline_client.bench.running import sweep
from rankline_training.recommender.evaluation.choice import Choice, choose

START, HOUR = 1_600_000_000, 3_600
QUICK = {"retrieval": {"epochs": 2, "width": 16, "blocks": 1}, "ranker.max_users": 500}


def news(hours=60, seed=0):
    """Two articles appear each hour, and are stale three hours later."""
    random, rows = np.random.default_rng(seed), []
    for visit in range(hours * 60):
        now = visit * 60
        reader, ages = random.integers(600), random.exponential(3, 2).astype(int)
        read = dict.fromkeys(np.maximum(2 * now // HOUR - ages, 0))
        rows += [(f"u{reader}", f"a{n}", START + now + 20 * step) for step, n in enumerate(read)]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


@pytest.fixture(scope="module")
def newsroom(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("news"), news()
    is_past = pl.col("time") < START + 48 * HOUR
    rankline.train(log.filter(is_past), folder / "run", settings=QUICK, quiet=True)
    rankline.export(folder / "run", folder / "repository", quiet=True)
    log.filter(is_past).write_csv(folder / "past.csv")
    log.filter(~is_past).write_csv(folder / "later.csv")
    return folder


def replayed(command, folder, *options, data="later.csv"):
    return command("replay", folder / data, "--repository", folder / "repository", *options)


def test_the_printed_figure_holds_in_a_replay_and_through_http(newsroom, command, serve):
    printed = rankline.evaluate(newsroom / "run")
    replay = json.loads(replayed(command, newsroom, "--json").stdout)
    assert (printed["split"], replay["served"]) == ("time", printed["served"])
    assert next(iter(printed["metrics"])) == printed["served"]
    promised, found = (report["metrics"][report["served"]]["hr@10"] for report in (printed, replay))
    assert found == pytest.approx(promised, rel=0.15) and found > 0.6
    assert replay["metrics"]["without the store"]["hr@10"] < 0.3

    hits = []
    with (
        serve(newsroom / "repository", "--engine", "local") as server,
        rankline.Client(server.url, timeout=60) as client,
    ):
        for user, item, time in pl.read_csv(newsroom / "later.csv").iter_rows():
            hits.append(item in client.recommend(user, time=time).ids)
            client.add_events([rankline.Event(item, time, user_id=user)])
    assert len(hits) == replay["requests"] and np.mean(hits) == pytest.approx(found, abs=0.02)


def test_a_replay_shows_the_baselines_and_refuses_what_the_release_has_learned(newsroom, command):
    done = replayed(command, newsroom, "--requests", 50)
    past, later = (pl.read_csv(newsroom / f"{name}.csv")[:, 1] for name in ("past", "later"))
    lacking = 1 - later.is_in(past.to_list()).mean()
    assert f"{lacking:.0%} of the events are on items that the release lacks" in done.stderr
    shown = done.stdout
    assert all(word in shown for word in ("50 requests", "served", "recently-viewed", "buy-again"))
    refused = replayed(command, newsroom, data="past.csv")
    assert refused.returncode == 2 and "No event is later" in refused.stderr


def habits(users=150):
    """Each user comes back to one item of their own, among others at random."""
    random, rows = np.random.default_rng(0), []
    for user in range(users):
        for day in range(8):
            basket = {user, *random.integers(users, 3 * users, 2).tolist()}
            rows += [(f"u{user}", f"i{item}", START + day * 24 * HOUR) for item in basket]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("popular", None),
        ("recently-viewed", ["i2", "i1", "i3"]),
        ("buy-again", ["i3", "i1", "i2"]),
        ("transitions", {"i1", "i2"}),
    ],
)
def test_a_baseline_is_a_recipe_that_serves_on_triton(recipe, expected, tmp_path, serve):
    run = rankline.train(habits(), tmp_path / "run", recipe=recipe, quiet=True)
    report = rankline.evaluate(run)
    assert report["served"] == recipe and "retrieval" not in report["metrics"]
    rankline.export(run, repository := tmp_path / "repository", quiet=True)
    history = [rankline.Event(f"i{n}", START + step) for step, n in enumerate([3, 3, 1, 3, 1, 2])]
    with serve(repository, "--engine", "triton") as server, rankline.Client(server.url) as client:
        reply = client.recommend(history=history, k=5)
        assert (reply.source, len(reply.ids)) == (recipe, 5)
        first = expected or client.trending(k=3).ids
        assert type(first)(reply.ids[: len(first)]) == first
        assert client.rank(reply.ids[::-1], history=history).ids == reply.ids

        plain = {"model": None, "version": "", "batch_size": 1, "headers": [], "triton_url": None}
        for url, protocol in ((server.url, "http"), (server.grpc_url, "grpc")):
            target = choose_target(repository, url=url, protocol=protocol, **plain)
            brief = Method(warmup_ms=200, measurement_interval_ms=100, max_trials=3)
            (load,) = sweep(target, concurrency=[1], method=brief)
            assert load.requests and not load.fallbacks


def test_models_that_lose_give_way_by_default_and_get_a_warning_by_name(tmp_path, command):
    habits().write_csv(log := tmp_path / "log.csv")
    untrained = "--set", "retrieval.max_steps=1", "--set", "retrieval.start=random"
    trained = command("train", log, "--out", tmp_path / "best", *untrained, "--set", "ranker=null")
    assert "so the release serves buy-again" in trained.stdout
    rankline.export(tmp_path / "best", tmp_path / "repository", quiet=True)
    reply = rankline.load(tmp_path / "repository").recommend("u7")
    assert (reply.source, reply.ids[0]) == ("buy-again", "i7")

    trained = command("train", log, "--out", tmp_path / "named", "--recipe", "hstu", *untrained)
    exported = command("export", tmp_path / "named", "--repository", tmp_path / "other")
    for result in (trained, exported):
        assert "lost to the baseline buy-again" in result.stdout + result.stderr
    assert rankline.load(tmp_path / "other").recommend("u7").source == "model"


def test_a_ranker_does_not_learn_only_the_step_before_a_purchase(tmp_path):
    """Each visit views an item, and then buys it with two more of its shelf."""
    random, rows = np.random.default_rng(0), []
    for user in range(300):
        shelf = 10 * random.integers(8)
        for visit in range(random.integers(3, 7)):
            now = START + 24 * HOUR * (10 * visit + random.integers(9))
            bought = shelf + random.choice(10, 3, replace=False)
            rows += [(user, bought[0], now), *((user, item, now + 60) for item in bought)]
    log = pl.DataFrame(np.array(rows), ["user", "item", "time"])
    report = rankline.evaluate(rankline.train(log, tmp_path / "run", quiet=True))
    served, retrieval = (
        report["metrics"][row]["ndcg@10"] for row in (report["served"], "retrieval")
    )
    assert served >= retrieval > 0.5


@pytest.mark.parametrize(
    ("lead", "standing", "served"),
    [
        (0.001, None, None),
        (-0.001, None, "buy-again"),
        (-0.001, Choice(None), None),
        (-0.2, Choice(None), "buy-again"),
        (0.001, Choice("buy-again"), "buy-again"),
        (0.2, Choice("buy-again"), None),
    ],
)
def test_a_warm_start_changes_what_is_served_only_for_a_clear_lead(lead, standing, served):
    rule, noise = np.full(100, 0.5), np.tile([0.2, -0.2], 50)
    scores = {"popular": rule / 2, "recently-viewed": rule / 2, "buy-again": rule}
    scores["transitions"] = rule / 2
    scores["ranker"] = rule + noise + lead
    assert choose(scores, "ranker", "best", standing).baseline == served


@pytest.mark.parametrize(("lead", "served"), [(0, None), (0.001, None), (0.2, "transitions")])
def test_the_counts_alone_are_served_only_for_a_clear_lead(lead, served):
    models, noise = np.full(100, 0.5), np.tile([0.2, -0.2], 50)
    scores = dict.fromkeys(["popular", "recently-viewed", "buy-again"], models / 2)
    scores |= {"ranker": models, "transitions": models + noise + lead}
    assert choose(scores, "ranker", "best").baseline == served
