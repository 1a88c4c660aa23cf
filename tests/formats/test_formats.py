"""Stored data keeps opening. Each archive was written by the release that introduced its format,
and holds a run, its repository and the answers given then. Never write one again."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_contract.manifest import release
from rankline_contract.recommender import history
from rankline_releases.files import runs
from rankline_releases.repository import Repository
from rankline_server.engines.engine import LocalEngine
from rankline_server.http.lists import query_of
from rankline_server.http.schemas import ListRequest
from rankline_server.loading.release import LoadedRelease
from rankline_training.recommender.run import Run

HERE = Path(__file__).parent


def unpacked(path, folder):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(params=sorted(HERE.glob("run*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return unpacked(request.param, tmp_path)


@pytest.fixture(params=sorted(HERE.glob("click*.tar.xz")), ids=lambda path: path.name)
def stored_clicks(request, tmp_path):
    """A run of each recipe, with its repository. The dynamic one's live release is a delta."""
    return unpacked(request.param, tmp_path)


def cases_of(stored):
    return json.loads((stored / "answers.json").read_text())


def assert_answers_as_then(stored):
    """Where a request had no time, the pipeline took one shortly after its history."""
    live = release.Release.live(stored / "repository")
    loaded = LoadedRelease(live, engine := LocalEngine(live))
    for case in cases_of(stored):
        query = query_of(loaded, ListRequest.model_validate(case["request"]))
        query.time = case["request"].get("time")
        (answer,) = engine.run_now(loaded.pipeline.recommend([query]))
        # Popular items with equal scores may change places.
        then = dict(zip(case["ids"], case["scores"], strict=True))
        assert [then.get(id_) for id_ in answer.item_ids] == case["scores"]
        assert answer.scores == pytest.approx(case["scores"], abs=1e-4)


def test_the_current_formats_have_an_archive():
    versions = runs.FORMAT_VERSION, release.FORMAT_VERSION, history.FORMAT_VERSION
    assert (HERE / "run{}-release{}-history{}.tar.xz".format(*versions)).exists()
    assert (HERE / f"click-run{versions[0]}-release{versions[1]}.tar.xz").exists()


def test_a_stored_run_evaluates_and_exports(stored):
    assert rankline.evaluate(stored / "run")["metrics"]["ranker"]["ndcg@10"] > 0
    items = next(stored.glob("items.csv"), None)
    before = int(rankline.load(stored / "repository").release)
    assert rankline.export(stored / "run", stored / "repository", items=items) == before + 1
    assert_answers_as_then(stored)


def test_what_came_with_the_second_format_of_histories_opens(tmp_path):
    folder = unpacked(HERE / "run2-release3-history2.tar.xz", tmp_path)
    live, log = release.Release.live(folder / "repository"), Run.open(folder / "run").log().data
    live.follow_offer()
    catalogue = live.pipeline.catalogue
    assert (catalogue.withdrawn_ids, catalogue.unavailable_ids) == ({"i18", "i19"}, {"i5"})
    assert catalogue.attributes.revised["price"].nonzero()[0].tolist() == [catalogue.index["i3"]]
    assert live.open_snapshot().find("u1").ids.tolist() == [0] * 8 + [1002, 1003]
    assert log.origins[:10].tolist() == [history.LOCAL] * 8 + [history.POSTED] * 2
    assert log.posted_type == "order"


def test_a_stored_release_serves_on_both_engines(stored, serve):
    assert_answers_as_then(stored)
    recommender = rankline.load(stored / "repository")
    with serve(stored / "repository", "--engine", "triton") as server:
        with rankline.Client(server.url) as client:
            for request in (case["request"] for case in cases_of(stored)):
                assert client.recommend(**request).ids == recommender.recommend(**request).ids
            expected = client.recommend(history=["i3"]).ids
        with triton.InferenceServerClient(server.grpc_url) as client:
            ids = triton.InferInput("history", [1, 1], "BYTES")
            result = client.infer(
                "recommend", [ids.set_data_from_numpy(np.array([["i3"]], object))]
            )
    assert [id_.decode() for id_ in result.as_numpy("item_ids")[0]] == expected


@pytest.mark.parametrize("recipe", ["dlrm", "dlrm-dynamic"])
def test_a_stored_click_model_scores_exports_and_trains_on(stored_clicks, click_log, recipe):
    folder = stored_clicks / recipe
    then = json.loads((folder / "answers.json").read_text())

    def scores():
        return rankline.load(folder / "repository").score(then["rows"]).scores

    assert scores() == pytest.approx(then["scores"], abs=1e-5)
    rankline.export(folder / "run", folder / "repository", base=True)
    assert scores() == pytest.approx(then["scores"], abs=1e-5)
    run = rankline.train(
        click_log(1000, seed=7), folder / "next", warm_start=folder / "run", quiet=True
    )
    assert rankline.evaluate(run)["metrics"]["dlrm"]["auc"] > 0.7
    rankline.export(run, folder / "repository")
    assert scores() != pytest.approx(then["scores"], abs=1e-5)


def test_a_stored_second_stage_answers_and_its_log_and_dump_are_read(command, tmp_path):
    folder = unpacked(HERE / "ranker-release6-users1-items1.tar.xz", tmp_path)
    repository, (case,) = folder / "repository", cases_of(folder)
    for _ in range(2):
        reply = rankline.load(repository).recommend(**case["request"])
        assert reply.ids == case["ids"]
        assert [item.score for item in reply.items] == pytest.approx(case["scores"], abs=1e-5)
        rankline.export(folder / "run", repository, ranker=folder / "ranker", quiet=True)
    options = "--shown-log", folder / "shown.jsonl", "--store", "none", "--out", folder / "new.csv"
    assert command("impressions", "dump", "--repository", repository, *options).returncode == 0
    assert (folder / "new.csv").read_text() == (folder / "dump.csv").read_text()
    assert '"label": "click"' in command("inspect", folder / "dump.csv", "--json").stdout


def test_a_rollback_to_a_stored_click_release_serves_under_the_newer_config(serve, tmp_path):
    folder = unpacked(HERE / "click-run2-release3.tar.xz", tmp_path) / "dlrm"
    rankline.export(folder / "run", folder / "repository", quiet=True)
    Repository.at(folder / "repository").roll_back()
    assert "label_names" in (folder / "repository/score/config.pbtxt").read_text()
    cells = np.full((1, len(rankline.load(folder / "repository").columns)), b"", object)
    rows = triton.InferInput("rows", list(cells.shape), "BYTES").set_data_from_numpy(cells)
    with (
        serve(folder / "repository", "--engine", "triton") as server,
        triton.InferenceServerClient(server.grpc_url) as client,
    ):
        found = client.infer("score", [rows]).as_numpy("scores")[0]
    assert found == pytest.approx(rankline.load(folder / "repository").score([{}]).scores, abs=1e-5)
