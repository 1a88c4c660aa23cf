import json
import re
import signal

import pytest
from sklearn.metrics import roc_auc_score

import rankline


def record(run):
    return json.loads((run / "run.json").read_text())


def test_torchrun_recovers_from_a_rank_killed_within_an_epoch(
    ring_log, started, torchrun, tmp_path
):
    ring_log(400).write_csv(tmp_path / "log.csv")
    run, settings = (
        tmp_path / "run",
        "retrieval={epochs: 3, width: 16, eval_steps: 5, batch_events: 64}",
    )
    train = "-m", "rankline", "train", tmp_path / "log.csv", "--out", run, "--set", settings
    with started(*torchrun(2), "--max-restarts=1", *train, "--set", "ranker.keep=always") as job:
        job.wait_for(run / "checkpoints/retrieval.safetensors")
        job.rank(1).kill()
        log = job.finish()
    assert re.search(r"continuing after step \d+ of epoch", log) and log.count("Report: ") == 1
    steps = [found["steps"] for found in record(run)["training"]["curves"]["retrieval"]]
    assert steps == sorted(set(steps)) and record(run)["training"]["ranks"] == 2
    metrics = rankline.evaluate(run)["metrics"]
    assert min(metrics[stage]["hr@10"] for stage in ("retrieval", "ranker")) > 0.9


@pytest.mark.parametrize("recipe", ["dlrm", "dlrm-dynamic"])
def test_a_run_from_two_ranks_resumes_on_three_and_serves(
    click_log, started, serve, tmp_path, recipe
):
    click_log().write_csv(tmp_path / "log.csv")
    run = tmp_path / "run"
    train = "rankline", "train", tmp_path / "log.csv", "--out", run, "--recipe", recipe
    settings = "--set", "eval_steps=25", "--set", "epochs=4", "--set", "refit=false"
    with started(*train, *settings, "--nproc", 2) as job:
        job.wait_for(run / "checkpoints/dlrm.safetensors")
        job.rank(1).kill()
        assert job.process.wait(100) in (1, 128 + signal.SIGKILL)
    with started(*train, *settings, "--nproc", 3, "--resume") as job:
        log = job.finish()
    assert "continuing after" in log and ("sharded by TorchRec" in log) == (recipe == "dlrm")
    last, rows = record(run)["training"]["curves"]["dlrm"][-1], record(run)["data"]["rows"]["train"]
    assert last["steps"] == 4 * -(-rows // record(run)["recipe"]["batch_size"])

    rankline.export(run, tmp_path / "repository")
    fresh = click_log(1000, seed=1)
    with (
        serve(tmp_path / "repository", "--engine", "local") as server,
        rankline.Client(server.url) as client,
    ):
        assert roc_auc_score(fresh["click"], client.score(fresh.to_dicts()).scores) > 0.8


def test_two_agents_form_one_job(ring_log, started, torchrun, tmp_path):
    ring_log().write_csv(tmp_path / "log.csv")
    train = "-m", "rankline", "train", tmp_path / "log.csv", "--out", tmp_path / "run"
    agent = (
        *torchrun(1, nodes=2),
        *train,
        "--recipe",
        "two-tower",
        "--set",
        "retrieval={epochs: 8, tables: {}}",
    )
    with started(*agent) as first, started(*agent) as second:
        assert (first.finish() + second.finish()).count("Report: ") == 1
    assert record(tmp_path / "run")["training"]["ranks"] == 2
    assert rankline.evaluate(tmp_path / "run")["metrics"]["retrieval"]["hr@10"] > 0.8
    rankline.export(tmp_path / "run", tmp_path / "repository")
    assert "i8" in rankline.load(tmp_path / "repository").recommend(history=["i5", "i6", "i7"]).ids


def test_a_mistake_under_nproc_is_one_line(ring_log, started, tmp_path):
    ring_log().write_csv(tmp_path / "log.csv")
    with started("rankline", "train", tmp_path / "log.csv", "--out", tmp_path, "--nproc", 2) as job:
        assert job.process.wait(400) == 2
    assert "not an empty folder" in job.log.read_text() and "Traceback" not in job.log.read_text()
