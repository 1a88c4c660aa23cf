"""What may be offered outlives exports, rollbacks and variants, however it is asked for."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_client import ItemChange
from rankline_contract.errors import StorageError

FORMATS = Path(__file__).parents[2] / "formats"
ITEMS = {f"i{number}" for number in range(20)}
EVERYTHING = {"history": ["i1", "i2"], "k": 30, "exclude_seen": False}


def listing(without=(), **prices):
    ids = sorted(ITEMS - set(without))
    return pl.DataFrame({"item": ids, "price": [prices.get(id_, 1.5) for id_ in ids]})


@pytest.fixture(scope="module")
def run(ring_log, tmp_path_factory):
    settings = {"retrieval": {"epochs": 1, "width": 8, "max_length": 8}, "ranker": None}
    out = tmp_path_factory.mktemp("offer") / "run"
    return rankline.train(ring_log(40, 20), out, items=listing(), settings=settings, quiet=True)


@pytest.fixture(scope="module")
def _exported(run, tmp_path_factory):
    rankline.export(run, root := tmp_path_factory.mktemp("offer") / "repository", quiet=True)
    return root


@pytest.fixture
def root(_exported, tmp_path):
    return shutil.copytree(_exported, tmp_path / "repository")


def missing(recommender, **more):
    """What no kind of list holds. All kinds must agree."""
    lists = (
        recommender.recommend(**EVERYTHING, **more).ids,
        recommender.recommend("a stranger", k=30, **more).ids,
        recommender.rank(sorted(ITEMS), history=["i1"], **more).ids,
        [*recommender.similar("i1", k=30, **more).ids, "i1"],
    )
    (gone,) = {frozenset(ITEMS - set(ids)) for ids in lists}
    return gone


def missing_over_grpc(server):
    with triton.InferenceServerClient(server.grpc_url) as client:
        history, k = triton.InferInput("history", [1, 1], "BYTES"), [[30]]
        inputs = [
            history.set_data_from_numpy(np.array([["i1"]], object)),
            triton.InferInput("k", [1, 1], "INT32").set_data_from_numpy(np.array(k, np.int32)),
        ]
        found = client.infer("recommend", inputs).as_numpy("item_ids")[0]
    return ITEMS - {"i1", *(id_.decode() for id_ in found)}


def missing_from_mailings(command, root):
    out = root.parent / "mailing.parquet"
    ended = command("predict", "--repository", root, "--out", out, "-k", 30, "--include-seen")
    assert ended.returncode == 0, ended.stderr
    return ITEMS - set(pl.read_parquet(out)["item_id"])


def test_a_withdrawn_item_stays_out_until_an_item_file_lists_it(
    run, root, serve, command, eventually
):
    where, notebook = ("--repository", root), rankline.load(root)
    assert not command("variants", "set", "old", "--release", 1, *where).returncode
    with serve(root, "--engine", "triton") as server, rankline.Client(server.url) as client:

        def everywhere(number):
            eventually(lambda: client.releases()["serving"] == str(number))
            (gone,) = {
                missing(client),
                missing(client, variant="old"),
                missing(notebook),
                missing(rankline.load(root)),
                frozenset(missing_over_grpc(server)),
                frozenset(missing_from_mailings(command, root)),
            }
            return gone

        assert everywhere(rankline.export(run, root, items=listing(["i7"]), quiet=True)) == {"i7"}
        assert everywhere(rankline.export(run, root, quiet=True)) == {"i7"}
        for number in (2, 1):
            command("releases", "rollback", *where)
            assert everywhere(number) == {"i7"}
        command("releases", "resume", *where)
        assert everywhere(rankline.export(run, root, items=listing(["i8"]), quiet=True)) == {"i8"}
        command("releases", "promote", 2, *where)
        assert everywhere(2) == {"i8"}


def test_an_item_file_counts_during_a_hold_but_not_when_it_is_refused(run, root, command):
    with pytest.raises(rankline.NotPromotedError, match="Recommendable items"):
        rankline.export(run, root, items=listing()[:5], quiet=True)
    assert missing(rankline.load(root)) == set()
    rankline.export(run, root, quiet=True)
    command("releases", "rollback", "--repository", root)
    with pytest.raises(rankline.NotPromotedError, match="rollback"):
        rankline.export(run, root, items=listing(["i7"]), quiet=True)
    command("releases", "prune", "--repository", root, "--keep", 1)
    assert missing(rankline.load(root)) == {"i7"}


def test_an_unavailable_item_is_in_no_list_once_the_change_is_acknowledged(
    run, root, serve, command, tmp_path
):
    notebook, gone = rankline.load(root), {"i3", "i4"}
    options = "--engine", "triton", "--store", tmp_path / "elsewhere.sqlite"
    with serve(root, *options) as server, rankline.Client(server.url) as client:
        client.change_items([ItemChange(item, available=False) for item in (*gone, "i5")])
        assert missing(notebook) == missing_over_grpc(server) == {*gone, "i5"}
        client.change_items([ItemChange("i5", available=True)])
        assert missing(client) == missing(notebook) == missing_over_grpc(server) == gone
    rankline.export(run, root, items=listing(), quiet=True)
    assert missing(rankline.load(root)) == missing_from_mailings(command, root) == gone
    with serve(root, "--store", "none", "--engine", "local") as server:
        assert missing(rankline.Client(server.url)) == gone


def test_a_changed_price_holds_until_the_item_file_changes_its_own(run, root, serve, eventually):
    with serve(root, "--engine", "local") as server, rankline.Client(server.url) as client:

        def prices_after(**prices):
            number = rankline.export(run, root, items=listing(**prices), quiet=True)
            eventually(lambda: client.releases()["serving"] == str(number))
            items = client.rank(["i3", "i4", "i5"], history=["i1"], attributes=True).items
            return {item.id: item.attributes["price"] for item in items}

        changes = [ItemChange(item, {"price": 9}) for item in ("i3", "i4")]
        client.change_items([*changes, ItemChange("i5", available=False)])
        assert prices_after(i6=2) == {"i3": 9, "i4": 9}
        assert prices_after(i3=2, i5=2) == {"i3": 2, "i4": 9}
        assert prices_after() == {"i3": 1.5, "i4": 9}
        client.change_items(changes)
        assert prices_after() == {"i3": 9, "i4": 9}
    with serve(root, "--engine", "local") as server:
        cheap = rankline.Client(server.url).recommend(**EVERYTHING, filter={"price": {"max": 5}})
    assert ITEMS - set(cheap.ids) == {"i3", "i4", "i5"}


def test_a_stored_release_s_withdrawals_outlive_it(serve, tmp_path):
    with tarfile.open(FORMATS / "run2-release3-history1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    root, listed = tmp_path / "repository", pl.read_csv(tmp_path / "items.csv")[:, 0]
    gone = ITEMS - set(listed)
    with serve(root, "--engine", "triton") as server, rankline.Client(server.url) as client:
        client.change_items([ItemChange(listed[-1], available=False)])
        assert missing_over_grpc(server) == {*gone, listed[-1]} - {"i1"}
    rankline.export(tmp_path / "run", root, quiet=True)
    offered = rankline.load(root).recommend(**EVERYTHING).ids
    assert gone and ITEMS - set(offered) == {*gone, listed[-1]}


@pytest.mark.parametrize("name", ["withdrawn.json", "unavailable.json"])
@pytest.mark.parametrize(
    "content", ["[", {"format_version": 2}, {"format_version": 1, "version": 1, "ids": [7]}]
)
def test_a_damaged_list_is_refused_by_name_and_its_last_content_stands(root, name, content):
    (root / name).write_text('{"format_version": 1, "version": 1, "ids": ["i7"]}')
    notebook = rankline.load(root)
    (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert missing(notebook) == {"i7"}
    with pytest.raises(StorageError, match=name):
        rankline.load(root)
