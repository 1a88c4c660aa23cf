"""Settings do what they say, or say that they do not."""

import json

import pytest
import torch

import rankline
from rankline_training.clicks import building
from rankline_training.clicks.config import ClickRecipe


def curves(run):
    return json.loads((run / "run.json").read_text())["training"]["curves"]


def dynamic(**tables):
    return ClickRecipe(table="dynamic", table_damping=1e-3, tables=tables)


def test_every_one_of_many_epochs_is_validated(click_log, tmp_path):
    settings = {"epochs": 1000, "max_steps": 6, "batch_size": 400, "refit": False}
    run = rankline.train(click_log(1000), tmp_path / "run", settings=settings)
    assert len(curves(run)["dlrm"]) >= 2 and all("auc" in found for found in curves(run)["dlrm"])


def test_the_held_out_rows_get_budgets_in_proportion(click_log, tmp_path):
    settings = {"max_steps": 16, "batch_size": 4, "holdout.method": "last"}
    run = rankline.train(click_log(1000), tmp_path / "run", settings=settings)
    assert [curve[-1]["steps"] for curve in curves(run).values()] == [16, 2, 2]


def test_one_parts_setting_leaves_the_other_rates_alone():
    usual = building.table_config(dynamic())
    slower = building.table_config(dynamic(embedx_sparse_learning_rate=3))
    assert slower.embedx.learning_rate == 3 and not slower.notes
    assert (slower.embed, slower.embedx.initial_g2sum) == (usual.embed, usual.embedx.initial_g2sum)
    adam = building.table_config(dynamic(embedx_sparse_optimizer="adam"))
    assert (adam.embedx.optimizer, adam.embedx.learning_rate) == ("adam", 0.001) and not adam.notes
    paddle = building.table_config(dynamic(sparse_learning_rate=0.2))
    assert paddle.embed == paddle.embedx and paddle.embed.learning_rate == 0.2


def test_a_dense_key_that_is_reported_to_have_no_effect_has_none():
    recipe, model = dynamic(dense_compress_in_save=True), torch.nn.Linear(1, 1)
    assert "no effect" in building.table_config(recipe).notes[0]
    assert building.paddle_optimiser(recipe, model, 1) is None
    assert building.paddle_optimiser(dynamic(dense_optimizer="naive"), model, 1) is not None


@pytest.mark.parametrize("settings", [{"table_rate": 0.1}, {"shard": True}])
def test_dynamic_tables_refuse_a_static_tables_settings(click_log, tmp_path, settings):
    with pytest.raises(rankline.RanklineError, match="need --recipe dlrm"):
        rankline.train(click_log(500), tmp_path / "run", recipe="dlrm-dynamic", settings=settings)


def test_two_towers_report_dense_keys(ring_log, tmp_path):
    tables = {"dense_learning_rate": 0.1, "dense_avg_decay": 0.9}
    settings = {"retrieval": {"epochs": 1, "width": 8, "tables": tables}}
    run = rankline.train(ring_log(30), tmp_path / "run", recipe="two-tower", settings=settings)
    report = rankline.evaluate(run)
    notes = [note for note in report["notes"] if note != report["warning"]]
    assert sorted(note.split()[0] for note in notes) == sorted(tables)


def test_a_resumed_run_keeps_its_automatic_batch_size(click_log, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    log, options = click_log(500), {"settings": {"epochs": 1}, "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rankline_training.clicks.metrics.platt", interrupt)
        rankline.train(log, tmp_path / "run", **options)
    # As on another kind of device.
    monkeypatch.setitem(building._LARGEST_BATCH, "cpu", 32)
    with pytest.raises(rankline.RanklineError, match="different batch size"):
        rankline.train(log, tmp_path / "run", **options)
