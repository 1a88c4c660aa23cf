import numpy as np
import polars as pl
import pytest

from benchmarks import click_data
from rankline import Columns
from rankline_contract.errors import DataError
from rankline_training.clicks.data import Features, Holdout, describe, open_rows

RANDOM = np.random.default_rng(1)


@pytest.fixture
def log(feed):
    return feed.log.drop("like", "purchase", "revenue")[:4000]


def opened(rows, folder, **features):
    return open_rows(rows, Columns(), Features(**features), Holdout(), 0, folder)


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("x", lambda click: RANDOM.lognormal(4 * click, 1), "AUC of"),
        ("x", lambda click: np.where(click, RANDOM.random(len(click)), np.nan), "AUC of"),
        ("x", lambda click: np.where(click, "opened", "closed"), "AUC of"),
        ("x", lambda click: click * (RANDOM.random(len(click)) < 0.2), "hardly ever set"),
        ("Play time (ms)", lambda click: RANDOM.lognormal(click, 1), "by its name"),
    ],
)
def test_a_column_that_gives_the_label_away_stops_training(log, tmp_path, name, make, reason):
    rows = log.with_columns(pl.Series(name, make(log["click"].to_numpy())))
    with pytest.raises(DataError, match=f"(?s){reason}.*features.ignore=.*features.known_before="):
        opened(rows, tmp_path)
    assert list(describe(rows)["leaks"]) == [name]
    assert name not in opened(rows, tmp_path, ignore=[name]).schema.columns
    assert name in opened(rows, tmp_path, known_before=[name]).schema.columns


def test_other_labels_are_never_features(feed, tmp_path):
    rows = feed.log.drop("revenue").rename({"like": "is_liked"})
    data = opened(rows, tmp_path)
    assert {"is_liked", "purchase"} <= set(data.schema.ignored)
    assert "another label" in " ".join(data.notes)
    with pytest.raises(DataError, match="'is_liked': by its name, it is another label"):
        opened(rows, tmp_path, categorical="is_liked")
    assert "is_liked" in opened(rows, tmp_path, known_before="is_liked").schema.columns


def test_honest_features_raise_no_alarm(click_log, log, tmp_path):
    click_data.write_tsv(tmp_path / "planted.tsv", 10_000)
    strong = RANDOM.normal(1.8 * log["click"].to_numpy())
    past = log.with_columns(model_score=strong, avg_watch_time=strong, like_count=strong.round())
    for rows in (click_log(), tmp_path / "planted.tsv", past):
        assert describe(rows)["leaks"] == {}


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y-%m-%d"])
def test_a_log_with_two_time_columns_is_split_by_time(log, tmp_path, form):
    day = pl.from_epoch("time").dt.strftime(form)
    made = pl.Series(RANDOM.integers(1_600_000_000, 1_700_000_000, len(log)))
    rows = log.select(day.alias("date"), made.alias("created_at"), pl.all())
    data = opened(rows, tmp_path)
    assert data.columns["time"] == "time" and {"date", "created_at"} <= set(data.schema.ignored)
    assert data.test.read(0, 400).labels[:, 0].tolist() == log["click"][-400:].to_list()
