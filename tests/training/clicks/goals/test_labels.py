import numpy as np
import polars as pl
import pytest
import torch

import rankline
from rankline_contract.clicks.rows import Label
from rankline_training.clicks.data import Features, Holdout, open_rows
from rankline_training.clicks.data.options import LabelOptions
from rankline_training.clicks.models.heads import Heads

LABELS = ["click", "like", "purchase", "revenue"]


@pytest.mark.parametrize("recipe", ["dlrm", "dlrm-dynamic", "mmoe"])
def test_each_label_is_learned_calibrated_and_reported(goal_runs, recipe):
    report = rankline.evaluate(goal_runs[recipe])
    assert list(report["labels"]) == LABELS
    assert report["metrics"] == report["labels"]["click"]["metrics"]
    for name, found in report["labels"].items():
        own, baseline = found["metrics"].values()
        assert own["auc"] > max(baseline["auc"] - 0.02, 0.6), name
        assert own["gauc"] > 0.55 and found["users"] > 50 and abs(own["calibration"] - 1) < 0.2
        assert ("rmse" if name == "revenue" else "logloss") in baseline
        assert f"<h3>{name}," in (goal_runs[recipe] / "report.html").read_text()


@pytest.mark.parametrize(
    ("recipe", "model_format"),
    [("dlrm", "torchscript"), ("dlrm-dynamic", "onnx"), ("mmoe", "onnx")],
)
def test_a_release_predicts_every_label_as_training_does(
    feed, goal_runs, offline, tmp_path, recipe, model_format
):
    rankline.export(goal_runs[recipe], tmp_path, format=model_format, quiet=True)
    rows = feed.log[-300:]
    expected = offline(goal_runs[recipe], feed.joined(rows).to_dicts())
    found = rankline.load(tmp_path).score(rows.drop("length").to_dicts())
    assert pytest.approx(expected, abs=1e-5, rel=1e-5) == np.array(list(found.labels.values())).T
    assert list(found.scores) == found.labels["click"]
    click, _, purchase, revenue = expected.T
    assert (purchase <= click).all() and (revenue >= 0).all()


def test_a_conditional_label_is_a_product_and_a_missing_one_has_no_loss():
    labels = (
        Label("a", mean=0.5),
        Label("b", given="a", mean=0.1),
        Label("c", True, "b", 2, 4, 0, 99),
    )
    heads, outputs = Heads(labels, 1), torch.tensor([[0.3, -1.2, 0.0], [-60, -60, 0], [60, 60, 0]])
    chances = outputs[:, :2].sigmoid().cumprod(1)
    torch.testing.assert_close(heads.expected(outputs)[:, :2], chances)
    torch.testing.assert_close(heads.expected(outputs)[:, 2], 20 * chances[:, 1])
    losses = heads.losses(outputs, torch.tensor([[1, torch.nan, 3], [1, 1, 0], [0, 0, torch.nan]]))
    assert losses.isfinite().all() and losses[0, 1] == losses[2, 2] == 0 and losses[1, 1] > 100


def opened(rows, folder, names, **labels):
    options = {name: LabelOptions(**own) for name, own in labels.items()}
    columns, features = rankline.Columns(label=names), Features()
    return open_rows(
        rows.drop("revenue", strict=False), columns, features, Holdout(), 0, folder, labels=options
    )


def test_what_kind_a_label_is(feed, tmp_path):
    rows = feed.log[:2000].rename({"revenue": "amount"})
    german = rows.with_columns(pl.col("amount").cast(pl.String).str.replace(".", ",", literal=True))
    for source in (rows, german):
        (label,) = opened(source, tmp_path, ["amount"]).schema.labels
        assert label.is_number and label.mean == pytest.approx(rows["amount"][:1600].mean())
    slip = rows.with_columns(rows["like"].scatter(5, 2))
    data = opened(slip, tmp_path, ["like", "amount"])
    assert not data.schema.labels[0].is_number and data.skipped == {"unreadable label": 1}


@pytest.mark.parametrize(
    ("names", "labels", "cause"),
    [
        (["click", "like"], {"like": {"given": "click"}}, "'like' does not depend on 'click'"),
        (["purchase", "click"], {"purchase": {"given": "click"}}, "comes earlier"),
        (["click", "click"], {}, "both name 'click'"),
        (["click", "tab"], {}, "a label is 0 or 1"),
        (["click", "never"], {}, "'never' of The DataFrame is 0 in every row"),
        (["click", "early"], {}, "validation part of The DataFrame, for 'early', has"),
    ],
)
def test_a_mistake_in_the_labels_is_named(feed, tmp_path, names, labels, cause):
    rows = feed.log[:2000].with_columns(never=0, early=(pl.int_range(2000) < 9).cast(int))
    with pytest.raises(rankline.RanklineError, match=cause):
        opened(rows, tmp_path, names, **labels)


def test_a_warm_start_keeps_the_labels_and_the_side_files(feed, goal_runs, tmp_path):
    today = feed.log[:3000].reverse().with_columns(time=feed.log["time"][:3000] + 10**7)
    run = rankline.train(today, tmp_path / "run", warm_start=goal_runs["dlrm-dynamic"], quiet=True)
    assert list(rankline.evaluate(run)["labels"]) == LABELS
    for name in ("users.safetensors", "items/ids.safetensors"):
        assert (run / name).read_bytes() == (goal_runs["dlrm-dynamic"] / name).read_bytes()
    swapped = rankline.Columns(label=LABELS[::-1])
    with pytest.raises(rankline.RanklineError, match="keeps the model's labels"):
        rankline.train(today, tmp_path / "other", warm_start=run, columns=swapped)


def test_the_commands_show_and_write_every_label(feed, goal_runs, command, tmp_path):
    text = command("evaluate", goal_runs["dlrm"]).stdout
    assert all(word in text for word in (*LABELS, "GAUC", "RMSE", "linear-regression"))
    rankline.export(goal_runs["dlrm"], tmp_path / "repository", quiet=True)
    rows = feed.log.select("user_id", "item_id", "tab")[:20]
    rows.write_csv(tmp_path / "in.csv")
    options = "--repository", tmp_path / "repository", "--out", tmp_path / "out.csv"
    assert command("predict", tmp_path / "in.csv", *options).returncode == 0
    found, model = pl.read_csv(tmp_path / "out.csv"), rankline.load(tmp_path / "repository")
    for label, expected in model.score(rows.to_dicts()).labels.items():
        assert found[f"score_{label}"].to_list() == pytest.approx(expected, abs=1e-5)
    assert found["score"].equals(found["score_click"])
