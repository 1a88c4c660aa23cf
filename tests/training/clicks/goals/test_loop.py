"""From the impression log to a ranker."""

import shutil
import time

import polars as pl
import pytest

import rankline
from benchmarks import feed as simulation
from rankline_client import Event, ItemChange
from rankline_contract.recommender.history import pseudonym, user_digest
from rankline_training.clicks.data import describe


def test_a_ranker_from_the_dump_beats_the_order_that_produced_it(tmp_path):
    left_out = {"ranker": (), "no position": ("position",)}
    found = simulation.close_the_loop(tmp_path, 0, 2_000, left_out)
    assert found["ranker"] > 1.2 * found["the order that was shown"]
    assert found["ranker"] > found["no position"]


@pytest.fixture(scope="module")
def traffic(first_run, serve, tmp_path_factory):
    root = tmp_path_factory.mktemp("traffic")
    rankline.export(shutil.copytree(first_run, root / "run"), root / "repository", quiet=True)
    options = "--engine", "local", "--shown-log", f"{root / 'shown'}/"
    with serve(root / "repository", *options) as server, rankline.Client(server.url) as client:
        context = {"tab": "=home", "topic": "news", "tags": ["a", "b"]}
        first = client.recommend("u1", k=3, cursor="", context=context)
        client.change_items([ItemChange(first.ids[0], {"price": 99.5})])
        second = client.recommend("u1", k=3, cursor=first.next_cursor)
        again = client.rank([first.ids[0], "unknown"], user_id="quiet")
        guest = client.trending(session_id="guest", k=2, context={"tab": 7})
        bought = {"user_id": "u1", "type": "purchase"}
        client.add_events(
            [
                first.event(first.ids[1], user_id="u1"),
                first.event(first.ids[1], "click", user_id="u1"),
                first.event(first.ids[1], value=5, **bought),
                first.event(first.ids[1], value=2.5, **bought),
                first.event(first.ids[2], "add_to_cart", user_id="u1", value=40),
                first.event(first.ids[0], "click", user_id="u1", time=time.time() + 200),
                first.event("not shown", "click", user_id="u1"),
                guest.event(guest.ids[0], "click", session_id="guest"),
                Event(second.ids[0], user_id="u1"),
            ]
        )
    return root, (first, second, again, guest)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_the_dump_has_what_was_shown_as_it_was_and_what_followed(
    feed, traffic, command, tmp_path, suffix
):
    root, out = shutil.copytree(traffic[0], tmp_path / "copy"), tmp_path / f"rows{suffix}"
    lists, read = traffic[1], pl.read_csv if suffix == ".csv" else pl.read_parquet
    dump = "impressions", "dump", "--repository", root / "repository", "--out", out
    result = command(*dump, "--window", "1m")
    assert result.returncode == 0 and "10 row(s)" in result.stdout, result.stderr
    rows = read(out)
    assert rows["item_id"].to_list() == [id_ for each in lists for id_ in each.ids]
    assert rows["position"].to_list() == [1, 2, 3, 4, 5, 6, 1, 2, 1, 2]
    assert rows["click"].to_list() == [0, 1, 0, 0, 0, 0, 0, 0, 1, 0]
    assert rows["purchase"].arg_max() == 1 and rows["value"].to_list()[:3] == [0, 7.5, 0]
    assert rows["user_id"][5:9].to_list() == ["u1", *[pseudonym(user_digest("quiet"))] * 2, None]
    price = dict(feed.items.select("item_id", "price").rows())[lists[0].ids[0]]
    assert rows["price"].gather([0, 6, 7]).to_list() == [price, 99.5, None]
    assert rows["topic"][0] == "news" and rows["item.topic"][0].startswith("t")
    assert rows["retrieval_score"].is_null().to_list() == [False] * 6 + [True] * 4
    found = describe(out)
    assert found["columns"]["label"] == "click" and found["types"]["tags"] == "multi"
    assert {"purchase", "add_to_cart", "value", "request_id"} <= found["left_out"].keys()

    assert rankline.erase(users=["u1", "quiet"], repository=root / "repository") == []
    assert read(out)["item_id"].to_list() == lists[3].ids
    assert "=home" not in "".join(file.read_text() for file in (root / "shown").iterdir())
    assert "2 row(s)" in command(*dump).stdout
    assert "0 row(s)" in command(*dump, "--route", "similar").stdout


def test_a_dump_needs_a_log(first_run, command, tmp_path):
    rankline.export(first_run, tmp_path / "repository", quiet=True)
    options = "--repository", tmp_path / "repository", "--out", tmp_path / "rows.csv"
    assert "Serve with --shown-log" in command("impressions", "dump", *options).stderr
