import json

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import MultiLabelBinarizer

import rankline
from rankline_training.clicks.data import Features, Holdout, open_rows
from rankline_training.clicks.evaluation.baseline import logistic_regression
from rankline_training.clicks.task import ClickTask
from rankline_training.config.base import Optimisation
from rankline_training.fit.schedule import rate

RECIPES = ["dlrm", "dlrm-dynamic"]


def record(run):
    return json.loads((run / "run.json").read_text())


def margin(run):
    metrics = rankline.evaluate(run)["metrics"]
    return metrics["dlrm"]["auc"] - metrics["logistic-regression"]["auc"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_planted_interactions_beat_logistic_regression(click_runs, recipe):
    run = click_runs[recipe]
    assert margin(run) > 0.1
    assert rankline.evaluate(run)["metrics"]["dlrm"]["calibration"] == pytest.approx(1, abs=0.12)
    assert any("impression" in note for note in record(run)["data"]["notes"])
    assert (
        f"{rankline.evaluate(run)['metrics']['dlrm']['auc']:.4f}"
        in (run / "report.html").read_text()
    )
    assert {path.name for path in run.iterdir()}.isdisjoint({"checkpoints", "encoded-rows"})


@pytest.mark.parametrize("settings", [{"interaction": "cross"}, {"features.hash_rows": 2000}])
def test_the_cross_and_hashing_learn_and_export(click_log, offline, tmp_path, settings):
    log = click_log()
    run = rankline.train(log, tmp_path / "run", settings=settings, quiet=True)
    assert margin(run) > 0.1
    assert (record(run)["data"]["table_rows"] == 2000) == ("interaction" not in settings)
    rankline.export(run, tmp_path / "repository")
    rows = log.head(20).to_dicts()
    assert rankline.load(tmp_path / "repository").score(rows).scores == pytest.approx(
        offline(run, rows), abs=1e-5
    )


@pytest.mark.parametrize("columns", [["price"], ["site", "advert"]])
def test_one_kind_of_feature_is_enough(click_log, tmp_path, columns):
    log = click_log().select("click", *columns)
    run = rankline.train(log, tmp_path / "run", quiet=True)
    rankline.export(run, tmp_path / "repository")
    scores = rankline.load(tmp_path / "repository").score(log.to_dicts()).scores
    assert roc_auc_score(log["click"], scores) > 0.58


def test_the_baseline_is_as_good_as_scikit_learns_best(click_log, tmp_path):
    data = open_rows(click_log(), rankline.Columns(), Features(), Holdout(test=0.4), 0, tmp_path)
    train, test = data.train.read(0, len(data.train)), data.test.read(0, len(data.test))
    ids = MultiLabelBinarizer().fit(np.vstack((train.keys, test.keys)).astype(str))
    x, x_test = (np.hstack((b.numbers, ids.transform(b.keys.astype(str)))) for b in (train, test))
    fits = (LogisticRegression(C=c).fit(x, train.labels[:, 0]) for c in (0.03, 0.3))
    best = max(roc_auc_score(test.labels, fit.decision_function(x_test)) for fit in fits)
    assert roc_auc_score(test.labels, logistic_regression(data, 0, 0)) > best - 0.01


def test_the_rate_rises_holds_and_falls_by_its_power():
    config = Optimisation(warmup=0.2, hold=0.3, decay_power=2)
    assert [rate(done, config) for done in (0.1, 0.2, 0.5, 0.75, 1)] == pytest.approx(
        [0.5, 1, 1, 0.25, 0.01]
    )


def test_steps_and_the_threshold_stop_training(click_log, tmp_path):
    def curve(name, **settings):
        common = {"batch_size": 100, "eval_steps": 10, "epochs": 30, "refit": False}
        run = rankline.train(click_log(), tmp_path / name, settings=common | settings, quiet=True)
        return record(run)["training"]["curves"]["dlrm"]

    assert [found["steps"] for found in curve("steps", max_steps=25)] == [10, 20, 25]
    *earlier, last = curve("threshold", auc_threshold=0.75)
    assert last["auc"] >= 0.75 > max(found.get("auc", 0) for found in earlier) and last["done"] < 1
    kept, dropped = (
        curve(str(drop), epochs=1, batch_size=1100, drop_last=drop)[-1]["steps"]
        for drop in (False, True)
    )
    assert kept == dropped + 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_stopped_within_an_epoch_resumes_to_the_same_result(
    click_log, offline, monkeypatch, tmp_path, recipe
):
    log, loss, steps = click_log(2000), ClickTask.loss, iter(range(10**6))
    options = {
        "recipe": recipe,
        "settings": {"epochs": 2, "eval_steps": 7, "dropout": 0.2},
        "quiet": True,
    }

    def interrupted(self, batch):
        if next(steps) == 18:
            raise KeyboardInterrupt
        return loss(self, batch)

    monkeypatch.setattr(ClickTask, "loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rankline.train(log, tmp_path / "stopped", **options)
    with pytest.raises(rankline.RanklineError, match="different dataset"):
        rankline.train(log.head(1900), tmp_path / "stopped", resume=True, **options)
    runs = [
        rankline.train(log, tmp_path / name, resume=True, **options)
        for name in ("stopped", "whole")
    ]
    first, second = (offline(run, log.head(200).to_dicts()) for run in runs)
    assert np.array_equal(first, second)


def test_test_rows_reach_the_model_only_by_refit(click_log, tmp_path):
    log = click_log(2000)
    flipped = pl.when(pl.int_range(pl.len()) >= 1850).then(1 - pl.col("click")).otherwise("click")
    for refit in (False, True):
        settings = {"refit": refit, "epochs": 1, "holdout.method": "last"}
        weights = {
            (
                rankline.train(frame, tmp_path / f"{name}{refit}", settings=settings, quiet=True)
                / "score.safetensors"
            ).read_bytes()
            for name, frame in (("one", log), ("other", log.with_columns(click=flipped)))
        }
        assert len(weights) == 1 + refit


def test_paddles_settings_are_used_or_reported(click_log, tmp_path):
    marker = tmp_path / "ran"
    tables = {
        "dense_learning_rate": 0.01,
        "dense_mom_decay": 0.9,
        "sparse_converter": f"touch {marker}",
    }
    run = rankline.train(
        click_log(),
        tmp_path / "run",
        recipe="dlrm-dynamic",
        settings={"tables": tables},
        quiet=True,
    )
    assert margin(run) > 0.1 and not marker.exists()
    assert any("sparse_converter" in note for note in rankline.evaluate(run)["notes"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "max_step=3"], "Did you mean max_steps"),
        (["--set", "tables.sparse_embedx_dim=4"], "dlrm-dynamic"),
        (["--recipe", "dlrm-dynamic", "--set", "tables.sparse_embed_dim=4"], "sparse_embedx_dim"),
        (["--recipe", "dlrm-dynamic", "--set", "widths.sight=4"], "'site'"),
        (["--set", "drop_last=true", "--set", "batch_size=100000"], "no batch"),
        (["--set", "warmup=0.6"], "warmup and hold"),
        (["--items", "items.csv"], "--item-column"),
        (["--set", "labels.like.weight=2"], "the labels are 'click'"),
        (["--recipe", "hstu"], "label"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(command, click_runs, tmp_path, options, cause):
    log = click_runs["dlrm"].parent / "log.csv"
    result = command("train", log, "--out", tmp_path / "run", *options)
    assert result.returncode == 2 and cause in result.stderr, result.stderr
    assert not (tmp_path / "run").exists()


def test_evaluate_prints_both_rows(command, click_runs):
    metrics = json.loads(command("evaluate", click_runs["dlrm"], "--json").stdout)["metrics"]
    text = command("evaluate", click_runs["dlrm"]).stdout
    assert list(metrics) == ["dlrm", "logistic-regression"]
    assert all(f"{row[key]:.4f}" in text for row in metrics.values() for key in ("auc", "logloss"))
