"""What keeps years of nights in bounds: dropping old events, and starting afresh."""

import json
from collections import Counter

import polars as pl
import pytest

import rankline
from rankline_contract.manifest.live import read_live
from rankline_contract.recommender.history import erased_to_json, user_digest
from rankline_training.recommender.run import Run

DAY = 86_400
QUICK = {"ranker": None, "retrieval.epochs": 1}


def events_of(run):
    data = Run.open(run).log().data
    rows = zip(data.users, data.items, data.times.tolist(), strict=True)
    return Counter((data.user_ids[user], data.item_ids[item], time) for user, item, time in rows)


def last_days(log, count):
    return Counter(log.filter(pl.col("time") >= pl.max("time") - count * DAY).iter_rows())


def test_a_run_keeps_its_last_days_and_dropped_events_never_come_back_as_new(days, train, tmp_path):
    run = train(days(0, 50), tmp_path / "50", QUICK | {"events.days": 20})
    assert events_of(run) == last_days(days(0, 50), 20)
    # Each file goes back to the first day, as a dump does.
    for end, settings, kept in ((55, {}, 20), (58, {"events.days": 40}, 23)):
        known = max(time for *_, time in events_of(run))
        run = train(days(0, end), tmp_path / str(end), settings, warm_start=run)
        assert events_of(run) == last_days(days(0, end), kept)
        new = days(0, end).filter(pl.col("time") > known).height
        assert Run.open(run).record.data.warm_start.new == new
    with pytest.raises(rankline.RanklineError, match=f"{days(0, 9).height} are too old"):
        train(days(0, 9), tmp_path / "stale", warm_start=run)


def test_days_need_times(days, train, tmp_path):
    with pytest.raises(rankline.RanklineError, match=r"events\.days needs a log with times"):
        train(days(0, 20).drop("time"), tmp_path / "run", {"events.days": 5})


def test_starting_afresh_equals_a_first_run_without_the_erased(
    live, days, train, command, tmp_path
):
    gone = days(0, 70)["user"][0]
    (live / "erased.json").write_text(json.dumps(erased_to_json({user_digest(gone): 2**31})))
    days(65, 77).write_csv(tmp_path / "new.csv")
    run, options = tmp_path / "run", ("--warm-start", live, "--afresh")
    changes = ("--set", "retrieval.width=24", "--set", "retrieval.epochs=4")
    changes += "--set", "ranker={epochs: 2, max_users: 300}"
    ended = command("train", tmp_path / "new.csv", *options, *changes, "--out", run)
    assert ended.returncode == 0, ended.stderr
    rest = days(0, 77).filter(pl.col("user") != gone)
    assert events_of(run) == Counter(rest.iter_rows())
    assert command("export", run, "--repository", live).returncode == 0
    assert read_live(live).number == 2

    # Ids are numbered as they come, so the first run gets the rows in the same order.
    order = {user: place for place, user in enumerate(Run.open(run).log().data.user_ids)}
    is_new = pl.col("time") > days(0, 70)["time"].max()
    place = pl.when(is_new).then(len(order)).otherwise(pl.col("user").replace_strict(order))
    same = rest.sort(place, maintain_order=True)
    first = train(same, tmp_path / "first", Run.open(run).record.recipe)
    for weights in ("retrieve.safetensors", "rank.safetensors"):
        assert (run / weights).read_bytes() == (first / weights).read_bytes()

    # The next night still knows who was erased.
    later = train(days(0, 80), tmp_path / "later", warm_start=run)
    assert gone not in {user for user, *_ in events_of(later)}


def test_starting_afresh_keeps_attributes_and_learns_new_values(days, train, tmp_path):
    items = pl.DataFrame({"item": [f"i{n}" for n in range(60)], "colour": ["red", "blue"] * 30})
    users = days(0, 30).select(pl.col("user").unique(), tier=pl.lit("gold"))
    first = train(days(0, 30), tmp_path / "first", items=items, users=users)
    today = items.head(4).with_columns(colour=pl.lit("green"))
    run = train(days(30, 33), tmp_path / "run", warm_start=first, afresh=True, items=today)
    (field,) = json.loads((run / "item_codes.json").read_text())["fields"]
    assert set(field["known"]) == {"red", "blue", "green"}
    assert Run.open(run).snapshot().find(users["user"][0]).user_attributes.tolist() == [1]
    assert (run / "user_codes.json").read_text() == (first / "user_codes.json").read_text()
    with pytest.raises(rankline.RanklineError, match="No id in the item file"):
        wrong = today.with_columns(item="x" + pl.col("item"))
        train(days(30, 33), tmp_path / "wrong", warm_start=first, afresh=True, items=wrong)


def test_starting_afresh_needs_a_run_to_follow(days, train, tmp_path):
    with pytest.raises(rankline.RanklineError, match="goes with --warm-start"):
        train(days(0, 20), tmp_path / "run", afresh=True)
