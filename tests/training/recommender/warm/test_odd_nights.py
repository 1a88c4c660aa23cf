"""Nights that are unusual, and must neither crash nor be refused."""

import json
from dataclasses import replace

import polars as pl
import pytest

import rankline
from rankline_contract.base.files import checksum
from rankline_contract.recommender.history import erased_to_json, user_digest
from rankline_training.export.gate import findings
from rankline_training.export.gate.figures import Figures
from rankline_training.recommender.run import Run
from rankline_training.runs.provenance import Provenance
from rankline_training.runs.record import RunRecord


def provenance(run, change=lambda record: None):
    record = Run.open(run).record.to_json()
    change(record)
    return Provenance.of(run, RunRecord(**record), run)


def test_a_smaller_input_is_a_fall_only_if_its_new_part_is_smaller_too(first_run):
    def night(events, new):
        warm = {"run": "", "events": events, "new": new}
        return Figures.of(1, provenance(first_run, lambda r: r["data"].update(warm_start=warm)))

    def falls(live, new):
        return any(finding.fall for finding in findings.volume([live], new, 1))

    everything, day = night(9000, 100), night(100, 100)
    assert not falls(everything, day)
    assert falls(day, night(20, 20)) and falls(replace(everything, new=None), day)


def test_bad_luck_with_a_few_users_is_no_fall(first_run):
    def unlucky(record):
        record["evaluation"].update(users=2, standard_error=0.0)
        for name, figures in record["evaluation"]["metrics"].items():
            figures["ndcg@10"] = 0.15 * (name == "popularity")

    live = replace(provenance(first_run).test, score=0.3)
    assert not findings.own_tests(live, provenance(first_run, unlucky).test, False).fall


@pytest.mark.parametrize(
    "settings", [{"gaps": None}, {"event_types": {"names": ["a", "b"], "targets": [True, False]}}]
)
def test_tests_without_times_or_with_other_targets_are_not_alike(settings, first_run):
    other = provenance(first_run, lambda record: record["settings"].update(settings))
    assert other.test.conditions != provenance(first_run).test.conditions


def test_a_live_release_that_fails_when_run_is_replaced(live, first_run, command):
    folder, model = live / "recommend/1", "r1_rank/1/model.onnx"
    (live / model).write_bytes(b"for another runtime")
    recorded = json.loads((folder / "provenance.json").read_text()) | {"run_checksum": "other"}
    (folder / "provenance.json").write_text(json.dumps(recorded))
    manifest = json.loads((folder / "manifest.json").read_text())
    for name in (model, "recommend/1/provenance.json"):
        manifest["checksums"][name] = checksum(live / name)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    ended = command("export", first_run, "--repository", live)
    assert ended.returncode == 0 and "Release 1 fails when it is run" in ended.stderr


def test_erasures_that_leave_nothing_are_named(live, days, train, tmp_path):
    erased = {user_digest(user): 2_000_000_000 for user in days(0, 99)["user"]}
    (live / "erased.json").write_text(json.dumps(erased_to_json(erased)))
    with pytest.raises(rankline.RanklineError, match="of erased users"):
        train(days(70, 77), tmp_path / "run", warm_start=live)


def test_a_log_left_with_nothing_to_predict_says_so(days, train, tmp_path):
    log, columns = days(0, 15).with_columns(kind=pl.lit("buy")), rankline.Columns(event="kind")
    quick = {"ranker": None, "retrieval.epochs": 1}
    first, dump = train(log, tmp_path / "first", quick, columns=columns), tmp_path / "dump.csv"
    dump.write_text("user_id,item_id,time,type,session\nnew,i1,2021-01-01T00:00:00Z,view,\n")
    erased = {user_digest(user): 2_000_000_000 for user in log["user"]}
    (tmp_path / "dump.csv.erased.json").write_text(json.dumps(erased_to_json(erased)))
    with pytest.raises(rankline.RanklineError, match="nothing to learn"):
        train(dump, tmp_path / "run", warm_start=first)


def test_a_repository_with_nothing_live_cannot_be_continued(live, days, train, tmp_path):
    (live / "live.json").unlink()
    with pytest.raises(rankline.RanklineError, match="has no live release"):
        train(days(70, 77), tmp_path / "run", warm_start=live)
