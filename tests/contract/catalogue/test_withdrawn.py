"""Releases whose item file lacks most of the run's items."""

import shutil

import numpy as np
import polars as pl
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_client import ItemChange
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.manifest.release import Release


@pytest.fixture(scope="module")
def whole(repositories):
    return rankline.load(repositories["onnx"])


@pytest.fixture(scope="module")
def kept(retail_run):
    return list(Catalogue.open(retail_run).ids)[3::5]


@pytest.fixture(scope="module")
def gone(whole, kept):
    """The most popular of the others."""
    return [item for item in whole.recommend("a stranger", k=20).ids if item not in kept]


@pytest.fixture(scope="module")
def churned(retail_run, kept, tmp_path_factory):
    """Exports with a file of ids alone, once for each set of options."""
    made = {}

    def export(**options):
        if (key := str(options)) not in made:
            made[key] = tmp_path_factory.mktemp("churned") / "repository"
            rankline.export(retail_run, made[key], items=pl.DataFrame({"id": kept}), **options)
        return made[key]

    return export


@pytest.mark.parametrize(
    "options",
    [{}, {"index": "faiss"}, {"int8": True}, {"format": "torchscript", "int8": True}],
    ids=str,
)
def test_no_list_has_a_withdrawn_item_and_all_are_full(churned, whole, kept, gone, options):
    served, history = rankline.load(churned(**options)), [*gone[:3], kept[0]]
    for k in (10, 1_000):
        for reply in (
            served.recommend(history=history, k=k, exclude_seen=False),
            served.retrieve(history=history, k=k, exclude_seen=False),
            served.retrieve(history=history, k=k, filter={"UnitPrice": {"min": 0}}),
            served.recommend("a stranger", k=k),
            served.similar(gone[0], k=k),
        ):
            assert len(set(reply.ids) & set(kept)) == len(reply.ids) == min(k, len(kept))
            assert not reply.unknown_items
    reply = served.rank([gone[0], kept[1]], history=history)
    assert (reply.ids, reply.unknown_items) == ([kept[1]], ())
    # The first offered item stands for withdrawn ones inside the graph, and must not be hidden.
    for seen in (history, gone[:3]):
        found = served.retrieve(history=seen, k=20, exclude_seen=True).items
        everything = whole.retrieve(history=seen, k=1_000, exclude_seen=True).items
        expected = [item.score for item in everything if item.id in kept][:20]
        assert [item.score for item in found] == pytest.approx(
            expected, abs=0.02 * bool(options) + 1e-5
        )


def test_withdrawn_items_are_not_searched(churned, kept):
    import onnx

    index = Release.live(churned(index="faiss")).pipeline.catalogue.search_index
    assert index._index.ntotal == len(kept)
    exact = Release.live(churned())
    shapes = [tuple(t.dims) for t in onnx.load(exact.model_file("retrieve")).graph.initializer]
    items, size = exact.pipeline.catalogue.vectors.shape
    assert (size, len(kept)) in shapes and (size, items) not in shapes


def test_http_grpc_and_predict_agree_whatever_changes_at_run_time(
    churned, kept, gone, serve, command, tmp_path
):
    repository = shutil.copytree(churned(), tmp_path / "repository")
    expected = rankline.load(repository).recommend(history=gone[:3]).ids
    options = "--engine", "triton", "--store", tmp_path / "store.sqlite"
    with serve(repository, *options) as server, rankline.Client(server.url) as client:
        client.change_items([ItemChange(item, available=True) for item in gone])
        assert client.recommend(history=gone[:3]).ids == expected
        assert not client.rank(gone, history=gone[:3]).ids
        client.change_items([ItemChange(expected[0], available=False)])
        after = client.recommend(history=gone[:3]).ids
        assert len(set(after) & set(kept) - {expected[0]}) == 10
        with triton.InferenceServerClient(server.grpc_url) as grpc:
            ids = triton.InferInput("history", [1, 3], "BYTES")
            reply = grpc.infer("recommend", [ids.set_data_from_numpy(np.array([gone[:3]], object))])
    assert [id_.decode() for id_ in reply.as_numpy("item_ids")[0]] == after
    command("predict", "--repository", repository, "--out", tmp_path / "all.parquet")
    assert set(pl.read_parquet(tmp_path / "all.parquet")["item_id"]) <= set(kept) - {expected[0]}


def test_export_counts_withdrawals(retail_run, kept, gone, command, tmp_path):
    repository, size = tmp_path / "repository", len(Catalogue.open(retail_run))
    arguments = "export", retail_run, "--repository", repository
    pl.DataFrame({"StockCode": kept[:1]}).write_csv(tmp_path / "items.csv")
    said = command(*arguments, "--items", tmp_path / "items.csv").stderr
    assert f"Added 0 new items and withdrew {size - 1:,} of the run's {size:,}" in said
    assert rankline.load(repository).recommend(history=gone).ids == kept[:1]
