"""Pipes, full disks and interruptions."""

import json
import resource
import subprocess
from contextlib import contextmanager

import polars as pl
import pytest
import torch

import rankline
from rankline_training.clicks.data import Features, Holdout, open_rows, survey
from rankline_training.fit.checkpoint import write_tensors
from rankline_training.runs.stored import StoredRun


@contextmanager
def piped(frame, path):
    frame.write_csv(path)
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as process:
        yield f"/dev/fd/{process.stdout.fileno()}"


def read(run):
    return json.loads((run / "run.json").read_text())


def test_choosing_the_recipe_takes_nothing_from_a_pipe(ring_log, click_log, tmp_path):
    events, brief = ring_log(30), {"ranker": None, "retrieval": {"epochs": 1, "width": 8}}
    with piped(events, tmp_path / "events.csv") as pipe:
        run = rankline.train(pipe, tmp_path / "events", settings=brief)
    assert read(run)["data"]["events"] == len(events)
    options = {"columns": rankline.Columns(label="click"), "settings": {"epochs": 1}}
    with piped(click_log(500), tmp_path / "clicks.csv") as pipe:
        run = rankline.train(pipe, tmp_path / "clicks", **options)
    assert sum(read(run)["data"]["rows"].values()) == 500


def test_a_pipe_that_needs_a_second_pass_says_so(click_log, monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "HEAD_ROWS", 100)
    log = click_log(500).with_columns(price=pl.when(pl.int_range(500) > 150).then("price"))
    with (
        piped(log, tmp_path / "log.csv") as pipe,
        pytest.raises(rankline.RanklineError, match="pipe"),
    ):
        open_rows(pipe, rankline.Columns(), Features(), Holdout(), 0, tmp_path / "rows")


def test_a_checkpoint_that_does_not_fit_is_explained_and_keeps_the_last(tmp_path):
    path, limits = tmp_path / "state.safetensors", resource.getrlimit(resource.RLIMIT_FSIZE)
    write_tensors(path, {"weights": torch.ones(1)})
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(rankline.RanklineError, match="Make room"):
            write_tensors(path, {"weights": torch.ones(1 << 19)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [found.read_bytes() for found in tmp_path.iterdir()] == [before]


def test_a_warm_start_on_disk_that_is_stopped_in_its_last_save_resumes(
    click_log, offline, monkeypatch, tmp_path
):
    def interrupt(*_):
        raise KeyboardInterrupt

    tables = {"sparse_table_class": "DownpourSparseSSDTable", "sparse_ssd_unseenday_threshold": 0}
    settings, log = {"epochs": 1, "tables": tables}, click_log(600, seed=1, first_user=5)
    first = rankline.train(click_log(600), tmp_path / "a", recipe="dlrm-dynamic", settings=settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoredRun, "seal", interrupt)
        rankline.train(log, tmp_path / "stopped", warm_start=first)
    runs = [
        rankline.train(log, tmp_path / name, warm_start=first, resume=True)
        for name in ("stopped", "whole")
    ]
    stopped, whole = (offline(run, log.to_dicts()).tolist() for run in runs)
    assert stopped == whole
