import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import tritonclient.grpc as triton

import rankline
from rankline_training.config.base import Optimisation
from rankline_training.config.loading import load
from rankline_training.fit.progress import Progress
from rankline_training.fit.trainer import Trainer
from rankline_training.recommender.config import RECIPES, Recipe
from rankline_training.recommender.evaluation.report import render_report
from rankline_training.recommender.run import Run

QUICK = {"retrieval": {"epochs": 2, "width": 16}, "ranker": {"epochs": 1, "max_users": 200}}


class Climb:
    """One weight that grows with every step."""

    def __init__(self):
        self.model = torch.nn.Linear(1, 1, bias=False)

    def batches(self, random):
        return range(5)

    def loss(self, batch):
        return -self.model.weight.sum()


def fit(folder, task, validate=None, noise=0, **settings):
    trainer = Trainer(folder, folder, 0, torch.device("cpu"), "fp32", Progress(quiet=True))
    return trainer.fit("climb", task, Optimisation(**settings), validate, noise=noise)


def test_early_stopping_returns_to_the_best_epoch(tmp_path):
    task, weights, scores = Climb(), [], iter([0.1, 0.5, 0.4, 0.3, 0.9])

    def validate():
        weights.append(task.model.weight.item())
        return next(scores)

    assert len(fit(tmp_path, task, validate, epochs=10, patience=2)) == 4
    assert task.model.weight.item() == weights[1] < weights[3]


@pytest.mark.parametrize(("noise", "kept"), [(0, 0), (0.02, 2), (0.2, 3)])
def test_an_earlier_epoch_must_lead_by_more_than_the_noise(tmp_path, noise, kept):
    task, weights, scores = Climb(), [], iter([0.500, 0.480, 0.495, 0.450])

    def validate():
        weights.append(task.model.weight.item())
        return next(scores)

    fit(tmp_path, task, validate, noise, epochs=4)
    assert weights.index(task.model.weight.item()) == kept


def test_a_spent_time_budget_ends_training(tmp_path):
    assert len(fit(tmp_path, Climb(), epochs=1000, minutes=1e-9)) == 1


def test_a_run_killed_outright_resumes_to_the_same_result(command, ring_log, tmp_path):
    ring_log().write_csv(tmp_path / "log.csv")
    options = [tmp_path / "log.csv", "--set", "retrieval={epochs: 12, width: 16}"]
    options += "--set", "ranker={epochs: 2, max_users: 200}", "--out"
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with subprocess.Popen([sys.executable, "-m", "rankline", "train", *options, killed]) as process:
        while not (killed / "checkpoints/retrieval.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()

    assert "--resume" in command("train", *options, killed).stderr
    assert (
        "different recipe"
        in command("train", *options, killed, "--resume", "--set", "seed=1").stderr
    )
    # A stored recipe may hold every model's sections.
    begun = json.loads((killed / "unfinished.json").read_text())
    begun["recipe"]["retrieval"] |= {"text": {"rate": 0.005}, "backbone": {}, "tables": None}
    (killed / "unfinished.json").write_text(json.dumps(begun))
    assert "continuing after epoch" in command("train", *options, killed, "--resume").stderr
    assert command("train", *options, whole).returncode == 0
    first, second = (Run.open(run).record.to_json() for run in (killed, whole))
    assert (first["checksums"], first["evaluation"]) == (second["checksums"], second["evaluation"])
    assert not (killed / "checkpoints").exists() and any((killed / "tensorboard").iterdir())


@pytest.mark.parametrize("refit", [False, True])
def test_test_events_reach_the_run_only_by_refit(ring_log, tmp_path, refit):
    log = ring_log()
    last = pl.col("time") == pl.col("time").max().over("user")
    # Kept clear of the rows that number the items, so that both logs have one vocabulary.
    changed = last & (pl.int_range(pl.len()) > 1000)
    other = log.with_columns(item=pl.when(changed).then(pl.lit("i0")).otherwise("item"))
    settings = QUICK | {"refit": refit, "ranker.keep": "always"}
    runs = [
        rankline.train(frame, tmp_path / name, settings=settings, quiet=True)
        for name, frame in (("one", log), ("other", other))
    ]
    for name in ("retrieve", "catalogue", "history"):
        first, second = ((run / f"{name}.safetensors").read_bytes() for run in runs)
        assert (first != second) == refit
    assert len({(run / "rank.safetensors").read_bytes() for run in runs}) == 1


def test_a_ranker_that_is_no_better_is_left_out(ring_log, tmp_path):
    idle = QUICK["ranker"] | {"model": "hstu", "learning_rate": 1e-9}
    settings = {"retrieval.epochs": 8, "ranker": idle}
    run = rankline.train(
        pd.DataFrame(ring_log().to_dicts()), tmp_path / "run", settings=settings, quiet=True
    )
    report = rankline.evaluate(run)
    assert "ranker" not in report["metrics"] and "keeps retrieval's order" in report["notes"][0]
    rankline.export(run, tmp_path / "repository")
    served = rankline.load(tmp_path / "repository")
    assert served.recommend("u1").items == served.retrieve("u1").items


def test_event_types_reach_http_and_grpc(serve, tmp_path):
    """Viewing an item leads to buying it, and buying it to buying the next one."""
    random, rows = np.random.default_rng(0), []
    for user in range(300):
        for item in random.choice(30, 3, replace=False) * 2:
            visit = [(item, "view"), (item, "purchase"), (item + 1, "purchase")]
            rows += [(f"u{user}", f"i{n}", kind) for n, kind in visit]
    run = rankline.train(
        pl.DataFrame(rows, ["user", "item", "action"], orient="row"),
        tmp_path / "run",
        recipe="hstu",
        columns=rankline.Columns(event="action"),
        settings={"retrieval.epochs": 10},
        quiet=True,
    )
    rankline.export(run, tmp_path / "repository")
    with (
        serve(tmp_path / "repository", "--engine", "triton") as server,
        rankline.Client(server.url) as http,
        triton.InferenceServerClient(server.grpc_url) as grpc,
    ):
        for kinds, expected in ((["view"], "i8"), (["view", "purchase"], "i9")):
            reply = http.recommend(history=[rankline.Event("i8", type=kind) for kind in kinds])
            assert reply.ids[0] == expected
            assert ("i8" in reply.ids) == ("purchase" not in kinds)
            inputs = [
                triton.InferInput(name, [1, len(row)], "BYTES").set_data_from_numpy(
                    np.array([row], object)
                )
                for name, row in (("history", ["i8"] * len(kinds)), ("types", kinds))
            ]
            found = grpc.infer("recommend", inputs).as_numpy("item_ids")[0]
            assert [id_.decode() for id_ in found] == reply.ids


def test_the_report_is_self_contained_and_keeps_text_as_text(retail_run):
    record = Run.open(retail_run).record
    record.data.notes = ["<script>alert(1)</script>"]
    page = render_report(record, "run")
    assert (
        "<script>" not in page
        and "&lt;script&gt;" in page
        and "http" not in page.split("base64")[0]
    )
    assert f"{record.evaluation['metrics']['buy-again']['ndcg@10']:.4f}" in page


def test_a_recipe_file_extends_a_named_one(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: hstu-large\nretrieval:\n  learning_rate: 1e-3\n")
    recipe = load(Recipe, RECIPES, tmp_path / "mine.yaml", {"retrieval.width": 32})
    found = recipe.retrieval
    assert (found.blocks, found.learning_rate, found.width, recipe.ranker) == (8, 1e-3, 32, None)


def test_bf16_trains_and_is_recorded(ring_log, tmp_path):
    settings = {"precision": "bf16", "retrieval": {"epochs": 3, "width": 16}}
    run = rankline.train(ring_log(), tmp_path / "run", recipe="hstu", settings=settings, quiet=True)
    record = Run.open(run).record.to_json()
    assert (record["recipe"]["precision"], record["training"]["kernels"]) == ("bf16", "pytorch")
    metrics = record["evaluation"]["metrics"]
    assert metrics["retrieval"]["ndcg@10"] > 2 * metrics["popularity"]["ndcg@10"]
