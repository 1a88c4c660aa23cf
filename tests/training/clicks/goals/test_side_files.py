import shutil

import httpx
import numpy as np
import polars as pl
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_client import ItemChange
from rankline_contract.clicks.users import read_users
from rankline_contract.recommender.history import user_digest
from rankline_training.clicks.data import Features, Holdout, describe, open_rows
from rankline_training.clicks.data.side_files import SideSources


def opened(rows, folder, users=None, items=None, **features):
    asked = (
        rankline.Columns(),
        Features(ignore=["revenue", *features.pop("ignore", ())], **features),
    )
    return open_rows(rows, *asked, Holdout(), 0, folder, sides=SideSources(users, items))


def test_side_files_give_the_rows_that_a_join_would(feed, tmp_path):
    log, users = feed.log[:3000], feed.users[20:]
    joined = log.join(users, "user_id", "left").join(feed.items, "item_id", "left")
    apart = opened(log, tmp_path / "apart", users.reverse(), feed.items, categorical="tab")
    whole = opened(joined, tmp_path / "whole", categorical="tab")
    assert apart.fingerprint == whole.fingerprint
    assert apart.schema.user_columns == ("age", "segment")
    assert set(apart.schema.item_columns) == set(whole.schema.item_columns)
    assert set(apart.schema.item_columns) == {"topic", "tags", "price", "length"}
    assert "segment" not in apart.sample[0] and apart.schema.position == "position"


def test_names_that_clash_and_columns_that_only_repeat_the_id(feed):
    users = feed.users.with_columns(email=pl.col("user_id") + "@example.org", time="segment")
    items = feed.items.with_columns(segment="topic")
    found = describe(feed.log[:2000].drop("revenue"), items=items, users=users)
    assert {"segment", "item.segment", "user.time"} <= found["types"].keys()
    assert "email" not in found["types"] and "email" in found["left_out"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda users: users.with_columns(user_id="x" + pl.col("user_id")), "shares no id"),
        (lambda users: users.rename({"user_id": "who"}), "no user id column"),
        (
            lambda users: users.with_columns(users["age"].cast(pl.String).scatter(range(9), "old")),
            "row 1: column 'age' holds 'old'",
        ),
    ],
)
def test_a_fault_of_a_side_file_is_named(feed, tmp_path, change, cause):
    with pytest.raises(rankline.RanklineError, match=cause):
        opened(feed.log[:2000], tmp_path, change(feed.users))


def test_ids_that_are_no_features_still_join(feed, tmp_path):
    settings = {"features.ignore": "user_id,item_id", "epochs": 1, "refit": False}
    run = feed.train(tmp_path / "run", feed.log[:4000], settings=settings)
    assert "gauc" in rankline.evaluate(run)["metrics"]["dlrm"]
    rankline.export(run, tmp_path / "repository", quiet=True)
    model, rows = rankline.load(tmp_path / "repository"), feed.log[:9]
    bare = model.score(feed.joined(rows).drop("user_id", "item_id").to_dicts()).scores
    assert model.score(rows).scores == pytest.approx(bare, abs=1e-6)


def test_a_request_needs_only_ids_and_follows_changes_and_erasures(
    feed, goal_runs, offline, serve, tmp_path
):
    run, repository = shutil.copytree(goal_runs["dlrm"], tmp_path / "run"), tmp_path / "repository"
    rankline.export(run, repository, quiet=True)
    ids = [{"user_id": "u3", "item_id": f"i{n}"} for n in range(4)] + [{"item_id": "new"}]
    known = feed.joined(pl.DataFrame(ids)).with_columns(tab=pl.lit("search"), position=1)
    rows = known.join(feed.log.select("item_id", "length").unique(), "item_id", "left").to_dicts()

    def table(reply):
        return np.array(list(reply.labels.values())).T

    def expected(rows):
        return pytest.approx(offline(run, rows), abs=1e-5, rel=1e-5)

    def over_grpc():
        cells = {
            "rows": [[row.get("user_id", ""), row["item_id"], "search"] for row in ids],
            "columns": [["user_id", "item_id", "tab"]] * len(ids),
        }
        inputs = [
            triton.InferInput(name, [len(ids), 3], "BYTES").set_data_from_numpy(
                np.array(own, object)
            )
            for name, own in cells.items()
        ]
        return grpc.infer("score", inputs)

    with (
        serve(repository, "--engine", "triton") as server,
        rankline.Client(server.url) as client,
        triton.InferenceServerClient(server.grpc_url) as grpc,
    ):
        assert table(client.score(ids, context={"tab": "search"})) == expected(rows)
        assert over_grpc().as_numpy("labels") == expected(rows)
        assert over_grpc().as_numpy("label_names")[0, 1] == b"like"
        body = {"columns": {"item_id": ["i0", "i1"]}, "user_id": "u3", "context": {"tab": "search"}}
        reply = httpx.post(f"{server.url}/v1/score", json=body).json()
        assert expected(rows[:2]) == np.array(list(reply["labels"].values())).T
        for bad, cause in (
            ({"rows": [], "context": {"tabs": 1}}, "context has the unknown column 'tabs'"),
            ({"rows": [], "context": {"price": "low"}}, "context: column 'price'"),
            ({"rows": [], "context": {"tab": {"a": 1}}}, "a value or a list"),
            ({"rows": [], "context": {"tab": "x" * 20_000}}, "at most 16,384 bytes"),
            ({"columns": {"tab": ["a"], "item_id": []}}, "fewer values"),
            ({}, "either rows or columns"),
        ):
            reply = httpx.post(f"{server.url}/v1/score", json=bad)
            assert reply.status_code == 422 and cause in reply.json()["detail"]

        with pytest.raises(rankline.RanklineError, match=r"items\[0\]: column 'price'"):
            client.change_items([ItemChange("i1", {"price": "low"})])
        changes = {"i1": {"price": 3.5, "tags": ["cheerful"]}, "i2": {"topic": None}}
        changes["new"] = {"topic": "t1", "price": 9}
        assert not client.change_items(
            [ItemChange(*pair) for pair in changes.items()]
        ).unknown_items
        changed = [row | changes.get(row["item_id"], {}) for row in rows]
        assert table(client.score(ids, context={"tab": "search"})) == expected(changed)
        assert table(rankline.load(repository).score(ids, context={"tab": "search"})) == expected(
            changed
        )
        assert over_grpc().as_numpy("labels") == expected(changed)

        assert not client.erase_user("u3").pending
        nobody = {"segment": None, "age": None}
        assert table(client.score(ids, context={"tab": "search"})) == expected(
            [r | nobody for r in changed]
        )
        assert over_grpc().as_numpy("labels") == expected([row | nobody for row in changed])

    # A newer file ends the PUT of what it changes, and brings no erased user back.
    items = feed.items.with_columns(price=pl.col("price") + 1)
    rankline.export(run, repository, items=items, users=feed.users, quiet=True)
    now = changed[1] | nobody | {"price": items["price"][1]}
    assert table(rankline.load(repository).score(ids[1:2], context={"tab": "search"})) == expected(
        [now]
    )
    for file in (run / "users.safetensors", repository / "r1.users", repository / "r2.users"):
        digests = read_users(file)["digests"]
        assert len(digests) == 199 and user_digest("u3") not in digests
        assert not file.stat().st_mode & 0o007
