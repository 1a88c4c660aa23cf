"""The nightly job from end to end: warm starts, the gate, and a gateway that serves throughout."""

import json
import shutil
import threading

import httpx
import numpy as np
import polars as pl
import pytest

import rankline
from rankline_contract.manifest.live import read_live
from rankline_training.export.gate import findings
from rankline_training.fit.checkpoint import Checkpoint
from rankline_training.recommender.run import Run
from rankline_training.runs.provenance import OwnTest


def history(run, user):
    opened = Run.open(run)
    ids = opened.log().data.item_ids
    return [ids[item] for item in opened.snapshot().find(user).items]


def ndcg(recommender, past, coming):
    """On each returning user's next event."""
    nexts = coming.join(past, "user", "semi").group_by("user").first()
    places = [
        [*recommender.recommend(user, time=time).ids, item].index(item)
        for user, item, time in nexts.iter_rows()
    ]
    return np.mean([1 / np.log2(place + 2) if place < 10 else 0 for place in places])


def test_a_replay_serves_throughout_and_keeps_up_with_training_from_scratch(
    live, days, train, serve, command, eventually, tmp_path
):
    replies, stop = [], threading.Event()
    dump, gone = tmp_path / "events.csv", days(70, 72)["user"][0]
    with serve(live, "--engine", "local") as server, httpx.Client(base_url=server.url) as http:

        def keep_asking():
            while not stop.wait(0.02):
                try:
                    replies.append(http.post("/v1/recommend", json={"history": ["i1"]}).json())
                except httpx.HTTPError as error:
                    replies.append({"source": error})

        asking = threading.Thread(target=keep_asking)
        asking.start()
        try:
            for night, start in enumerate((70, 77, 84), start=2):
                events = days(start, start + 7).select(user_id="user", item_id="item", time="time")
                extra = [{"user_id": "newcomer", "item_id": f"new{night}"}]
                http.post(
                    "/v1/events", json={"events": events.to_dicts() + extra}
                ).raise_for_status()
                if night == 3:
                    http.delete(f"/v1/users/{gone}").raise_for_status()
                run = tmp_path / f"run{night}"
                # The third night finds the erasure in the dump alone.
                earlier = tmp_path / "run2" if night == 3 else live
                for arguments in (
                    ("events", "dump", "--repository", live, "--out", dump),
                    ("train", dump, "--warm-start", earlier, "--out", run),
                    ("export", run, "--repository", live),
                ):
                    ended = command(*arguments)
                    assert ended.returncode == 0, ended.stderr
                eventually(lambda night=night: replies[-1].get("release") == str(night))
                assert bool(history(run, gone)) == (night == 2)
        finally:
            stop.set()
            asking.join()
        shown = http.post("/v1/recommend", json={"user_id": "newcomer"}).json()
    assert {reply["source"] for reply in replies} == {"model"}
    assert (shown["source"], shown["unknown_items"]) == ("model", [])
    assert history(run, "newcomer") == ["new2", "new3", "new4"]

    past = days(0, 91).filter(pl.col("user") != gone)
    assert Run.open(run).record.data.events == past.height + 3
    rankline.export(train(past, tmp_path / "scratch"), tmp_path / "afresh", quiet=True)
    warm, scratch = (
        ndcg(rankline.load(r), past, days(91, 99)) for r in (live, tmp_path / "afresh")
    )
    assert warm > 0.95 * scratch > 0.5


def shuffled(log):
    return log.with_columns(pl.col("item").shuffle(seed=0))


def renamed(log):
    ids = log["item"].unique().sort()
    return log.with_columns(pl.col("item").replace(ids, ids.shuffle(seed=0)))


@pytest.mark.parametrize(
    ("spoil", "options", "reason"),
    [
        (lambda log: log.head(log.height // 2), {}, "Events fell by"),
        (lambda log: log.head(log.height // 2), {"warm": True}, None),
        (shuffled, {}, "own test fell"),
        (renamed, {}, "columns or ids mixed up"),
        (
            lambda log: log,
            {"settings": {"retrieval.learning_rate": 1e-6, "ranker": None, "serve": "models"}},
            "newest",
        ),
    ],
    ids=["truncated", "truncated for a warm start", "shuffled", "renamed", "untrained"],
)
def test_a_spoiled_retrain_does_not_go_live(
    spoil, options, reason, live, days, train, command, tmp_path
):
    log = spoil(days(0, 84))
    if options.get("warm"):
        with pytest.raises(rankline.RanklineError, match=r"None of the [\d,]+ events is new"):
            train(log, tmp_path / "run", warm_start=live)
        return
    ended = command("export", train(log, tmp_path / "run", **options), "--repository", live)
    assert ended.returncode == 3
    assert "Published release 2, and did not promote it" in ended.stderr and reason in ended.stderr
    assert reason in (live / "recommend/2/gate.txt").read_text()
    assert read_live(live).number == 1
    assert "failed the gate" in command("releases", "list", "--repository", live).stdout


def test_a_warm_start_on_shuffled_events_needs_force(live, days, train, tmp_path):
    run = train(shuffled(days(70, 84)), tmp_path / "run", warm_start=live)
    with pytest.raises(rankline.NotPromotedError, match="popular items alone") as refused:
        rankline.export(run, live, quiet=True)
    assert (refused.value.release, read_live(live).number) == (2, 1)
    assert rankline.export(run, live, force=True, quiet=True) == read_live(live).number == 3


def test_an_ordinary_retrain_goes_live_unless_a_rollback_holds(
    live, days, train, command, tmp_path
):
    run = train(days(0, 77), tmp_path / "run", {"seed": 1})
    ended = command("export", run, "--repository", live)
    assert (ended.returncode, read_live(live).number) == (0, 2)
    # Only users who came back after the live release's log ended can be a fair test.
    returning = days(70, 77).join(
        days(0, 77).group_by("user").len().filter(pl.col("len") > 1), "user"
    )
    assert f"NDCG@10 on {returning['user'].n_unique()} users' newest events" in ended.stderr

    command("releases", "rollback", "--repository", live)
    ended = command("export", run, "--repository", live, "--force")
    assert (ended.returncode, read_live(live).number) == (3, 1) and "rollback" in ended.stderr
    command("releases", "resume", "--repository", live)
    assert command("export", run, "--repository", live, "--variant", "trial").returncode == 0
    assert (read_live(live).number, read_live(live).variants["trial"].number) == (1, 4)


def test_noise_is_seldom_taken_for_a_fall_and_a_real_one_is_found():
    random = np.random.default_rng(0)

    def refused(cases, kept):
        trials = (
            (random.random(cases) < 0.3, random.random(cases) < 0.3 * kept) for _ in range(400)
        )
        return np.mean([bool(findings.paired_quality("", a / 1, b / 1).fall) for a, b in trials])

    assert refused(50, 1) < 0.03 and refused(5000, 0.97) < 0.01
    assert refused(5000, 0.8) > 0.99
    # A harder test is no fall while the model still beats popular items.
    easy, hard = OwnTest(0.18, 0.004, 0.015, "a"), OwnTest(0.05, 0.005, 0.01, "b")
    assert not findings.own_tests(easy, hard, alike=True).fall


def test_held_out_events_and_sessions_are_not_lost(days, train, tmp_path):
    log = days(0, 30).with_columns(visit="user", kind=pl.lit("buy"))
    log = log.with_columns(user=pl.when(pl.col("user") > "u2").then("user"))
    columns = rankline.Columns(session="visit", event="kind")
    first = train(log, tmp_path / "first", {"refit": False, "ranker": None}, columns=columns)
    new = log.tail(1).with_columns(user=pl.lit("late"), kind=pl.lit("view"))
    second = train(new, tmp_path / "second", {"refit": True}, columns=columns, warm_start=first)
    record = Run.open(second).record.to_json()
    assert record["data"]["events"] == log.height + 1
    assert record["data"]["warm_start"]["new"] == rankline.evaluate(first)["users"] + 1
    assert record["settings"]["event_types"]["names"] == ["buy", "view"]
    assert rankline.export(second, tmp_path / "repository", quiet=True) == 1


def test_a_night_with_nothing_to_test_still_goes_live(live, days, train, command, tmp_path):
    lone = days(70, 71).head(1).with_columns(user=pl.lit("newcomer"), item=pl.lit("novelty"))
    run = train(lone, tmp_path / "run", warm_start=live)
    assert "nothing was tested" in command("evaluate", run).stdout
    assert command("export", run, "--repository", live).returncode == 0
    assert rankline.load(live).recommend("newcomer").source == "model"


def test_a_warm_start_that_cannot_work_says_why(live, first_run, days, train, tmp_path):
    for options, cause in (
        ({"settings": {"retrieval.width": 32}}, "retrieval.width is 16"),
        ({"recipe": "sasrec"}, "retrieval.model is hstu"),
        ({"recipe": "dlrm"}, "cannot continue"),
    ):
        with pytest.raises(rankline.RanklineError, match=cause):
            train(days(70, 77), tmp_path / "run", warm_start=first_run, **options)
    path = live / "recommend/1/provenance.json"
    gone = {"places": ["moved"], "run_checksum": "of no run that the repository knows"}
    path.write_text(json.dumps(json.loads(path.read_text()) | gone))
    with pytest.raises(rankline.RanklineError, match="no longer in"):
        train(days(70, 77), tmp_path / "run", warm_start=live)
    assert not (tmp_path / "run").exists()


def test_a_damaged_live_release_does_not_block_its_replacement(live, first_run, command):
    shutil.rmtree(live / "r1_rank")
    ended = command("export", first_run, "--repository", live)
    assert (ended.returncode, read_live(live).number) == (0, 2)


def test_a_warm_start_without_times_resumes_to_the_same_weights(days, train, tmp_path, monkeypatch):
    first = train(days(0, 30).drop("time"), tmp_path / "first", {"retrieval.epochs": 1})
    log, add = days(0, 37).drop("time"), Checkpoint.add
    whole = Run.open(train(log, tmp_path / "whole", warm_start=first))
    assert whole.record.data.warm_start.new == days(30, 37).height

    def stop(self, *arguments):
        add(self, *arguments)
        if len(self.records) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "add", stop)
    for _ in ("before the test", "after it"):
        with pytest.raises(KeyboardInterrupt):
            train(log, tmp_path / "run", warm_start=first, resume=True)
    resumed = Run.open(train(log, tmp_path / "run", warm_start=first, resume=True))
    assert resumed.record.checksums == whole.record.checksums


def test_a_click_model_is_gated_too(click_log, tmp_path):
    def export(name, log, **options):
        run = rankline.train(log, tmp_path / name, quiet=True, **options)
        return rankline.export(run, tmp_path / "repository", quiet=True)

    export("first", click_log(), recipe="dlrm-dynamic", settings={"holdout.test": 0.3, "epochs": 3})
    with pytest.raises(rankline.NotPromotedError, match="Rows fell by 75%"):
        export("short", click_log(1500), settings={"epochs": 1})
    noise = click_log(3000, seed=1).with_columns(pl.col("click").shuffle(seed=0))
    with pytest.raises(rankline.NotPromotedError, match="AUC"):
        export("noise", noise, warm_start=tmp_path / "repository")
    delta = json.loads((tmp_path / "repository/score/3/manifest.json").read_text())
    assert delta["settings"]["table_releases"] == [1, 3]
    assert export("next", click_log(3000, seed=1), warm_start=tmp_path / "repository") == 4
    with pytest.raises(rankline.RanklineError, match="keeps no rows"):
        export("afresh", noise, warm_start=tmp_path / "repository", afresh=True)
