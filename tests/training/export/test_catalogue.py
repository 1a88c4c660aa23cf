"""Real releases of the retail run: with its attributes, with an index, and in int8."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_contract.errors import ConfigError, RequestError, ServingError, StorageError
from rankline_contract.manifest.release import Release
from rankline_training.export import index, quantise, recommender
from rankline_training.reading import read_attributes
from rankline_training.recommender.data.item_file import stored_table
from rankline_training.recommender.run import Run

ITEMS = Path(rankline.__file__).parent / "data" / "online-retail" / "items.csv.xz"


@pytest.fixture(scope="module")
def exact(repositories):
    return rankline.load(repositories["onnx"])


@pytest.fixture(scope="module")
def users(retail_run):
    return list(Run.open(retail_run).snapshot().user_ids())[:40]


@pytest.fixture(scope="module")
def indexed(retail_run, tmp_path_factory):
    """As a large catalogue is exported by default: with an index and mapped ids."""
    repository = tmp_path_factory.mktemp("indexed") / "repository"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "LARGE_CATALOGUE", 100)
        patch.setattr(index, "_MOST_USEFUL_SCAN", 1)
        patch.setattr(recommender, "_MAPPED_IDS", 100)
        rankline.export(retail_run, repository)
    return repository


def measurements(repository):
    return json.loads((repository / "recommend" / "1" / "measurements.json").read_text())


def agreement(first, second, users, **options):
    pairs = [[set(one.retrieve(user, **options).ids) for one in (first, second)] for user in users]
    return np.mean([len(a & b) / len(a) for a, b in pairs])


def test_a_run_keeps_the_item_file(retail_run):
    read, stored = (
        read_attributes(ITEMS, "item"),
        stored_table(Run.open(retail_run).eager().pipeline.catalogue),
    )
    rows = list(map({id_: row for row, id_ in enumerate(read.ids)}.get, stored.ids))
    assert stored.title == read.title == "Description"
    assert stored.text == {"Description": [read.text["Description"][row] for row in rows]}
    np.testing.assert_array_equal(stored.numeric["UnitPrice"], read.numeric["UnitPrice"][rows])


def test_the_recommender_filters_and_returns_attributes(exact, users):
    options = {"filter": {"UnitPrice": {"min": 10}}, "attributes": ["UnitPrice"]}
    first = exact.recommend(users[0]).ids[0]
    for reply in (
        exact.recommend(users[0], **options),
        exact.retrieve(users[0], **options),
        exact.recommend("a stranger", **options),
        exact.similar(first, **options),
    ):
        assert [item.attributes["UnitPrice"] >= 10 for item in reply.items] == [True] * 10
    dear = reply.ids[0]
    cheap = exact.retrieve(users[0], filter={"UnitPrice": {"max": 1}}).ids[0]
    assert exact.rank([cheap, dear], user_id=users[0], **options).ids == [dear]
    assert first not in exact.similar(first, k=1_000).ids
    with pytest.raises(RequestError, match="'Description', 'UnitPrice'"):
        exact.recommend(users[0], filter={"colour": ["red"]})
    with pytest.raises(RequestError, match="no item 'nothing'"):
        exact.similar("nothing")


def test_an_index_has_the_recall_that_export_recorded(indexed, exact, users, repositories):
    recorded = measurements(indexed)["index"]
    assert recorded["real_users"] and recorded["lists_read"] < recorded["lists"]
    found = agreement(exact, rankline.load(indexed), users, k=100, exclude_seen=False)
    assert 0.95 <= found < 1 and found == pytest.approx(recorded["recall@100"], abs=0.02)
    assert list(Release.live(indexed).manifest.tensor_models) == ["encode", "rank"]
    assert measurements(repositories["onnx"])["index"] is None


def test_triton_and_the_gateway_search_the_index_alike(indexed, serve, users):
    local = rankline.load(indexed)
    history = local.recommend(users[0], k=3).ids
    expected = local.recommend(history=history).ids
    with serve(indexed, "--engine", "triton") as server:
        with rankline.Client(server.url) as client:
            assert client.recommend(history=history).ids == expected
        with triton.InferenceServerClient(server.grpc_url) as client:
            ids = triton.InferInput("history", [1, 3], "BYTES")
            ids.set_data_from_numpy(np.array([history], object))
            reply = client.infer("recommend", [ids])
    assert [id_.decode() for id_ in reply.as_numpy("item_ids")[0]] == expected


def test_only_a_release_with_an_index_needs_faiss(indexed, repositories, monkeypatch):
    script = (
        "import sys, pathlib; from rankline_contract.manifest.release import Release;"
        "Release.live(pathlib.Path(sys.argv[1])); sys.exit('faiss' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, repositories["onnx"]]).returncode == 0
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ServingError, match="pip install faiss-cpu"):
        Release.live(indexed)


def test_an_index_that_would_save_little_is_left_out(retail_run, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "LARGE_CATALOGUE", 100)
    rankline.export(retail_run, tmp_path / "repository", recall=1)
    assert Release.live(tmp_path / "repository").pipeline.catalogue.search_index is None


@pytest.mark.parametrize(
    ("model_format", "search"),
    [("onnx", "exact"), ("torchscript", "exact"), ("torchscript", "faiss")],
)
def test_int8_is_smaller_and_answers_nearly_alike(
    retail_run, repositories, exact, users, tmp_path, model_format, search
):
    repository = tmp_path / "repository"
    rankline.export(retail_run, repository, format=model_format, index=search, int8=True)
    before, after = map(Release.live, (repositories[model_format], repository))
    size = after.model_file(after.pipeline.settings.first_stage).stat().st_size
    assert size < 0.5 * before.model_file("retrieve").stat().st_size
    served, recorded = rankline.load(repository), measurements(repository)["int8"]
    assert agreement(exact, served, users) > 0.95
    assert 0.95 < recorded["top10_kept"] <= 1
    # The rounding may be too small to change a list, but it reaches the scores.
    tops = [[one.retrieve(user).items[0].score for user in users] for one in (served, exact)]
    assert tops[0] != pytest.approx(tops[1], rel=1e-5)
    assert recorded["ndcg@10_int8"] == pytest.approx(recorded["ndcg@10_float32"], rel=0.05)
    # The model scores a plain list, and the pipeline scores what a narrow filter keeps.
    best = served.retrieve(users[0], attributes=["Description"]).items[-1]
    alone = served.retrieve(users[0], filter={"Description": [best.attributes["Description"]]})
    assert (alone.ids[0], alone.items[0].score) == (best.id, pytest.approx(best.score, abs=1e-5))


def test_a_quantisation_that_does_harm_is_not_published(retail_run, tmp_path, monkeypatch):
    monkeypatch.setattr(quantise, "_LIMIT", 0.55)
    with pytest.raises(StorageError, match="int8 keeps only"):
        rankline.export(retail_run, tmp_path / "repository", int8=True)
    assert not (tmp_path / "repository" / "live.json").exists()


@pytest.mark.parametrize("option", [{"index": "hnsw"}, {"recall": 95}, {"recall": float("nan")}])
def test_a_wrong_option_is_refused(retail_run, tmp_path, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        rankline.export(retail_run, tmp_path / "repository", **option)
