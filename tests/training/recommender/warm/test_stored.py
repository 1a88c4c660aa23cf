"""Stored runs can be continued, and stored releases compared with. Never rewrite an archive."""

import json
import tarfile
from pathlib import Path

import polars as pl
import pytest

import rankline
from rankline_training.recommender.data import run_events
from rankline_training.recommender.run import Run
from rankline_training.runs import provenance

FORMATS = Path(__file__).parents[3] / "formats"
CURRENT = f"warm-log{run_events.FORMAT_VERSION}-provenance{provenance.FORMAT_VERSION}.tar.xz"
NEW = pl.DataFrame(
    {
        "user": "u1",
        "item": ["i3", "novelty"],
        "time": [1_700_000_000, 1_700_100_000],
        "do": "purchase",
    }
)


def continued(archive, folder, earlier, **more):
    with tarfile.open(FORMATS / archive) as opened:
        opened.extractall(folder, filter="data")
    options = {"columns": rankline.Columns(event="do"), "warm_start": folder / earlier}
    return rankline.train(NEW, folder / "next", quiet=True, **options, **more)


@pytest.mark.parametrize(
    ("archive", "earlier"), [("run2-release2-history1.tar.xz", "run"), (CURRENT, "repository")]
)
def test_a_stored_run_is_continued_and_passes_the_gate(archive, earlier, tmp_path):
    run = continued(archive, tmp_path, earlier)
    assert Run.open(run).record.data.events == 640 + NEW.height
    assert rankline.export(run, tmp_path / "repository", quiet=True) == 2
    findings = (tmp_path / "repository/recommend/2/gate.txt").read_text()
    assert "640" in findings and ("own test" in findings) == (archive == CURRENT)


def test_a_run_that_recorded_no_user_codes_takes_a_user_file_only_afresh(tmp_path):
    old = "run2-release2-history1.tar.xz", tmp_path, "run"
    users = pl.DataFrame({"user": ["u1", "u2"], "land": "x"})
    with pytest.raises(rankline.RanklineError, match="Add --afresh this once, with --users"):
        continued(*old, users=users)
    run = continued(*old, afresh=True, users=users, settings={"retrieval.epochs": 1})
    assert Run.open(run).record.data.events == 640 + NEW.height


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 1}, "format version 1, which no Rankline release wrote"),
        ({"checksums": {"../run.json": ""}}, "damaged: it lacks a valid checksums"),
        ({"models": None}, "damaged: it lacks a valid models"),
        ({"data": {"events": "many"}}, "damaged: it lacks a valid data.events"),
    ],
)
def test_a_record_that_cannot_be_read_is_explained(first_run, tmp_path, change, message):
    record = Run.open(first_run).record.to_json()
    (tmp_path / "run.json").write_text(json.dumps(record | change))
    with pytest.raises(rankline.RanklineError, match=message):
        rankline.evaluate(tmp_path)
