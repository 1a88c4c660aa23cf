import json
import re
import signal

import pytest
from sklearn.metrics import roc_auc_score

import rankline

ONE_RANK_FAILS = """
from rankline import RanklineError, cli
from rankline_training.fit.distributed import ranks

def app(prog_name):
    with ranks.joined("cpu"):
        if not ranks.leads():
            raise RanklineError("Rank 1 has no room")
        ranks.gather(None)

cli.app = app
cli.main()
"""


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
    with started(
        *torchrun(2),
        "--max-restarts=1",
        *train,
        "--set",
        "ranker={keep: always, epochs: 2, max_users: 300}",
    ) as job:
        job.wait_for(run / "checkpoints/retrieval.safetensors")
        job.rank(1).kill()
        log = job.finish()
    assert re.search(r"continuing after step \d+ of epoch", log) and log.count("Report: ") == 1
    steps = [found["steps"] for found in record(run)["training"]["curves"]["retrieval"]]
    assert steps == sorted(set(steps)) and record(run)["training"]["ranks"] == 2
    metrics = rankline.evaluate(run)["metrics"]
    assert min(metrics[stage]["hr@10"] for stage in ("retrieval", "ranker")) > 0.9


@pytest.mark.parametrize(("recipe", "killed"), [("dlrm", "rank"), ("dlrm-dynamic", "launcher")])
def test_a_run_from_two_ranks_resumes_on_three_and_serves(
    needs_torchrec, click_log, started, serve, tmp_path, recipe, killed
):
    click_log().write_csv(tmp_path / "log.csv")
    run = tmp_path / "run"
    train = "rankline", "train", tmp_path / "log.csv", "--out", run, "--recipe", recipe
    changes = "eval_steps=10", "epochs=4", "batch_size=200", "refit=false"
    settings = [part for change in changes for part in ("--set", change)]
    with started(*train, *settings, "--nproc", 2) as job:
        job.wait_for(run / "checkpoints/dlrm.safetensors")
        first, second = job.rank(0), job.rank(1)
        if killed == "rank":
            second.kill()
            assert job.process.wait(100) == 128 + signal.SIGKILL
            assert "Rank 1 ended by SIGKILL" in job.log.read_text()
        else:
            job.process.kill()
        job.outlive(first, second)
        assert "Traceback" not in job.log.read_text() and not (run / "run.json").exists()
    with started(*train, *settings, "--nproc", 3, "--resume") as job:
        log = job.finish()
    assert "Warning" not in log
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


def test_two_ranks_share_one_tree_through_its_second_round(ring_log, started, tmp_path):
    ring_log().write_csv(tmp_path / "log.csv")
    train = "rankline", "train", tmp_path / "log.csv", "--out", tmp_path / "run", "--recipe", "tdm"
    settings = "retrieval={epochs: 3, width: 16, tree: {beam: 4, recluster: true}}"
    with started(*train, "--set", settings, "--nproc", 2) as job:
        job.finish()
    assert record(tmp_path / "run")["training"]["ranks"] == 2
    assert rankline.evaluate(tmp_path / "run")["metrics"]["retrieval"]["hr@10"] > 0.8


def test_a_mistake_under_nproc_is_one_line(ring_log, started, tmp_path):
    ring_log().write_csv(tmp_path / "log.csv")
    with started("rankline", "train", tmp_path / "log.csv", "--out", tmp_path, "--nproc", 2) as job:
        assert job.process.wait(400) == 2
    assert "not an empty folder" in job.log.read_text() and "Traceback" not in job.log.read_text()


def test_the_one_rank_at_fault_is_heard(started, torchrun, tmp_path):
    (tmp_path / "job.py").write_text(ONE_RANK_FAILS)
    with started(*torchrun(2), tmp_path / "job.py") as job:
        assert job.process.wait(400)
    assert "Error: Rank 1 has no room" in job.log.read_text()
