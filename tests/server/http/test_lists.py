"""Rules, pages, reasons and placements through a real gateway, on a part of Online Retail."""

import asyncio
import json
import multiprocessing
import re
import shlex
import shutil
import time
from pathlib import Path

import polars as pl
import pytest

import rankline
from rankline_client import ApiError, Client, Event, ItemChange
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import RequestError
from rankline_server.store import changes
from rankline_server.store.changes import placement_entry
from rankline_server.store.sqlite import file
from rankline_training.recommender.run import Run

PAGE = Path(__file__).parents[3] / "docs" / "guides" / "lists.md"
USER, TIME = "12348", 1_323_500_000
CHEAP = {"UnitPrice": {"max": 1}}
RULES = {
    "boost": [{"filter": CHEAP, "factor": 30}],
    "pin": [{"id": "22423", "position": 2}],
    "max_per": {"UnitPrice": 2},
    "max_seen": 3,
    "diversity": 0.2,
    "explain": True,
    "titles": True,
    "attributes": ["UnitPrice"],
}


@pytest.fixture(scope="module")
def retail(gateway, repositories, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    repository = shutil.copytree(repositories["onnx"], folder / "model_repository")
    options = "--workers", 2, "--shown-log", folder / "shown.jsonl"
    with (
        gateway(*options, repository=repository) as started,
        Client(started.url, timeout=60) as client,
    ):
        started.client = client
        yield started


@pytest.fixture(scope="module")
def learned(retail_run):
    """As the run has it, which is without its test."""
    snapshot, ids = Run.open(retail_run).snapshot(), Catalogue.open(retail_run).ids
    rows = [
        (user, ids[item], time)
        for user, past in ((user, snapshot.find(user)) for user in snapshot.user_ids())
        for item, time in zip(past.items.tolist(), past.times.tolist(), strict=True)
    ]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


@pytest.fixture(scope="module")
def baskets(learned):
    return [set(items) for items in learned.group_by("user", "time").agg("item")["item"]]


def test_the_recipes_run_as_they_are_written(retail, command, monkeypatch, learned, eventually):
    monkeypatch.chdir(retail.repository.parent)
    lists, last = [], {}
    for script in re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL):
        for line in re.split(r"\n(?=curl|rankline)", script):
            for name in ("request_id", "next_cursor"):
                line = line.replace(name.upper(), last.get(name) or "")
            program, *words = shlex.split(line)
            if program == "rankline":
                assert (done := command(*words)).returncode == 0, done.stderr
                continue
            body = words[words.index("-d") + 1] if "-d" in words else None
            method = words[1] if words[0] == "-X" else "POST" if body else "GET"
            (path,) = (w.removeprefix("localhost:8080") for w in words if w.startswith("localhost"))
            last = retail.http.request(method, path, content=body).raise_for_status().json()
            lists += [{item["id"]: item for item in last["items"]}] if "items" in last else []

    home, similar, together, cart, first, second = lists
    bought = set(learned.filter(user=USER)["item"])
    assert list(map(len, lists)) == [12, 6, 6, 4, 20, 20]
    assert list(home)[1] == "22423" and home["22423"]["title"] == "REGENCY CAKESTAND 3 TIER"
    assert len(bought & home.keys()) <= 4 and len({"22086", "22910"} & home.keys()) == 1
    for row in (similar, together):
        assert any("REGENCY" in item["title"] for item in row.values())
    assert cart["22698"]["reason"]["kind"] == "goes_with"
    assert len({*first, *second} - bought) == 40
    mail = pl.read_csv("mail.csv", infer_schema=False)
    assert mail.columns[4:] == ["title", "reason", "reason_item_id", "UnitPrice"]
    assert mail.height == 3 * learned["user"].n_unique()
    audience = pl.read_csv("cake-stand.csv", infer_schema=False)
    assert audience.height == 100 and audience["score"].cast(float).is_sorted(descending=True)
    assert set(audience["user_id"]).isdisjoint(learned.filter(item="22423")["user"])

    assert retail.metric("placement_lists_total", placement="feed", result="full") == 2
    eventually(lambda: Path("shown.jsonl").read_text().count('"placement"') == 6)
    where = "--repository", "model_repository", "--shown-log", "shown.jsonl", "--any-item"
    found = json.loads(command("variants", "report", *where, "--json").stdout)["placements"]
    earned = {name: rows[0]["value"]["total"] for name, rows in found.items()}
    assert earned == {"cart": 2.95, "feed": 0, "home": 0, "product": 0}


def test_the_gateway_python_and_predict_agree_on_live_data(retail, command, tmp_path):
    client, local = retail.client, rankline.load(retail.repository)
    events = [Event(item, TIME, user_id="newcomer") for item in ("22697", "22699", "85123A")]
    client.add_events([*events, Event("22698", TIME, "dislike", user_id="newcomer")])
    client.change_items(
        [ItemChange("21212", {"UnitPrice": 0.01}), ItemChange("84879", available=False)]
    )
    client.put_placement("all", k=8, **RULES)
    candidates = client.trending(k=40).ids
    for user in (USER, "newcomer", "stranger"):
        for name, *first in (
            ("recommend",),
            ("retrieve",),
            ("trending",),
            ("rank", [*candidates, "22423", "unknown"]),
            ("similar", "22699"),
            ("together", "22699"),
        ):
            asked = {"user_id": user, "placement": "all", "basket": ["22720"]}
            asked |= {} if first == ["22699"] else {"time": TIME}
            served, own = (getattr(way, name)(*first, **asked) for way in (client, local))
            assert served.items == own.items, (user, name)
            assert name == "rank" or len(served.ids) == 8
            assert served.ids[1] == "22423" and {"22720", "84879"}.isdisjoint(served.ids)
            assert user != "newcomer" or "22698" not in served.ids

    options = "--placement", "all", "--filter", '{"UnitPrice": {"max": 20}}', "-k", 5
    out = tmp_path / "lists.parquet"
    done = command("predict", "--repository", retail.repository, "--out", out, *options)
    assert done.returncode == 0, done.stderr
    asked = {"placement": "all", "filter": {"UnitPrice": {"max": 20}}, "k": 5}
    for table in (pl.read_parquet(out), local.recommend_many(["newcomer", int(USER)], **asked)):
        for user in (USER, "newcomer"):
            rows = (
                table.filter(user_id=user).select("item_id", "title", "reason", "UnitPrice").rows()
            )
            served = client.recommend(user, **asked).items
            assert rows == [
                (i.id, i.title, i.reason["kind"], i.attributes["UnitPrice"]) for i in served
            ]
    client.change_items([ItemChange("84879", available=True)])


def test_python_reads_the_store_from_a_notebook_and_after_a_fork(retail):
    local = rankline.load(retail.repository)
    retail.client.add_events([Event("22699", user_id="forked")])

    def source():
        return local.recommend("forked").source

    async def in_a_loop():
        return source()

    assert asyncio.run(in_a_loop()) == "model"
    child = multiprocessing.get_context("fork").Process(
        target=lambda: exit(local.trending(user_id="forked", k=1000, max_seen=0).ids.count("22699"))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert rankline.load(retail.repository, store="none").recommend("forked").source == "popular"


def test_a_store_on_a_read_only_disk_is_read_and_followed(unpack, on_store, monkeypatch):
    repository = unpack()

    def put(k):
        entry = placement_entry("home", {"k": k})
        on_store(repository / "store.sqlite", lambda store: store.put_changes([entry]))

    put(3)
    monkeypatch.setattr(changes, "LEASE_SECONDS", 0.01)
    # Root may write anywhere.
    monkeypatch.setattr(file.os, "access", lambda path, mode: path != repository)
    local = rankline.load(repository)
    assert len(local.trending(placement="home").ids) == 3 and not list(repository.glob("*-wal"))
    put(4)
    time.sleep(0.02)
    assert len(local.trending(placement="home").ids) == 4


def test_pages_are_one_long_list_and_outlast_events_and_a_switch(gateway, eventually):
    with gateway() as shop, Client(shop.url, timeout=60) as client:
        asked = {"history": ["i1"], "exclude_seen": False, "pin": [{"id": "i9", "position": 5}]}
        first = client.recommend(k=4, cursor="", **asked)
        second = client.recommend(k=4, cursor=first.next_cursor, **asked)
        assert first.ids + second.ids == client.recommend(k=8, **asked).ids
        assert second.ids[0] == "i9" and "next_cursor" not in shop.ask()

        shown, cursor = [], ""
        while cursor is not None:
            page = client.recommend("reader", k=6, exclude_seen=False, cursor=cursor)
            shown, cursor = shown + page.ids, page.next_cursor
            client.add_events(Event(item, user_id="reader") for item in page.ids)
            if len(shown) == 6:
                rankline.export(shop.repository.parent / "run", shop.repository, quiet=True)
                eventually(lambda: client.trending().release == "2")
        assert sorted(shown) == sorted(f"i{n}" for n in range(20))
        page = client.trending(k=15, cursor="")
        assert len({*page.ids, *client.trending(k=15, cursor=page.next_cursor).ids}) == 20


def test_reasons_are_true_and_change_no_list(retail, learned):
    kinds, trending = set(), retail.client.trending(k=100, time=TIME).ids
    for user in learned["user"].unique().sort()[10:40]:
        own = set(learned.filter(user=user)["item"])
        for ask in (retail.client.recommend, retail.client.retrieve):
            reply = ask(user, k=30, explain=True, time=TIME)
            assert reply.ids == ask(user, k=30, time=TIME).ids
            for item in reply.items:
                kind, other = item.reason["kind"], item.reason.get("item_id")
                kinds.add(kind)
                assert (kind == "bought_before") == (item.id in own)
                assert other in own if kind in ("follows", "goes_with", "similar") else not other
                assert kind != "trending" or item.id in trending
                if kind in ("follows", "goes_with"):
                    times = [learned.filter(item=each) for each in (other, item.id)]
                    both = times[0].join(times[1], "user")
                    assert (
                        (both["time"] < both["time_right"]).any()
                        if kind == "follows"
                        else len(both)
                    )
    assert {"bought_before", "follows", "goes_with", "similar"} <= kinds


def test_a_view_is_not_called_a_purchase(shop):
    history = [{"item_id": "i1", "type": "view"}, {"item_id": "i2", "type": "purchase"}]
    items = shop.ask(history=history, k=20, exclude_seen=False, explain=True)["items"]
    kinds = {item["id"]: item["reason"]["kind"] for item in items}
    assert (kinds["i1"], kinds["i2"]) == ("seen_before", "bought_before")
    assert len(shop.ids(history=["i1"], basket=["i2", 7], k=20, exclude_seen=False)) == 19


def test_together_is_about_the_item_and_not_about_popularity(retail, baskets):
    def lift(item, other):
        counts = [
            sum(wanted <= basket for basket in baskets) for wanted in ({item, other}, {other})
        ]
        return counts[0] / sum(item in basket for basket in baskets) / (counts[1] / len(baskets))

    assert set(retail.client.together("22699", k=2).ids) == {"22697", "22698"}
    assert min(lift("85099B", other) for other in retail.client.together("85099B", k=5).ids) > 3
    assert len(retail.client.together("22699", k=500).ids) == 500
    with pytest.raises(ApiError, match="404"):
        retail.client.together("unknown")


def test_rare_and_new_items_are_similar_by_their_text(retail, learned):
    counts = learned["item"].value_counts()
    rare, shared = counts.filter(pl.col("count") <= 2)["item"].sort()[::20], []
    local = rankline.load(retail.repository)
    for item in rare:
        words = set((local.rank([item], titles=True).items[0].title or "").split())
        shared += [
            bool(words & set(i.title.split()))
            for i in local.similar(item, k=5, titles=True).items
            if i.title
        ]
    assert sum(shared) > 0.8 * len(shared)
    retail.client.change_items([ItemChange("new", {"Description": "Velvet hot water bottle"})])
    retail.client.change_items([ItemChange("odd", {"Description": "zzz"})])
    assert retail.client.together("odd").source == "popular"
    reply = retail.client.similar("new", k=5, titles=True)
    assert reply.source == "model" and all("BOTTLE" in item.title for item in reply.items)


def test_placements_are_stored_listed_overridden_and_deleted(gateway, store_address):
    with gateway("--store", store_address) as shop, Client(shop.url, timeout=60) as client:
        fields = {"k": 3, "exclude": ["i1"], "pin": [{"id": "i7", "position": 1}]}
        assert client.put_placement("home", **fields) == fields == client.placements()["home"]
        assert shop.http.get("/v1/placements/home").json()["fields"] == fields
        assert shop.ids(placement="home", pin=None)[::3] == ["i7"]
        assert len(shop.ids(placement="home", k=20)) == 19
        assert len(shop.ids(placement="home", k=20, exclude=[])) == 20
        for name, bad, cause in (
            ("a b", {}, "letters"),
            ("home", {"user_id": "u"}, "user_id is not a field"),
            ("home", {"max_per": {"brnad": 1}}, "brnad"),
            ("home", {"filter": {"brnad": [1]}}, "brnad"),
        ):
            with pytest.raises(ApiError, match=f"422.*{cause}"):
                client.put_placement(name, **bad)
        repository = shop.repository
    with gateway("--store", store_address, repository=repository) as shop:
        with pytest.warns(UserWarning, match="store is elsewhere"):
            without = rankline.load(repository)
        with pytest.raises(RequestError, match="no placement"):
            without.trending(placement="home")
        assert rankline.load(repository, store_address).trending(placement="home").ids[0] == "i7"
        assert shop.ids(placement="home")[0] == "i7"
        assert [shop.http.delete("/v1/placements/home").status_code for _ in "12"] == [200, 200]
        assert shop.http.get("/v1/placements/home").status_code == 404
        refusal = shop.http.post("/v1/recommend", json={"placement": "home"})
        assert refusal.status_code == 422 and "placements are: none" in refusal.text


def test_the_fallback_keeps_the_rules(in_process, repository):
    async def ask():
        async with in_process(repository) as (gateway, http):
            gateway.runtime.releases.current.engine._sessions.clear()
            return (await http.post("/v1/recommend", json={"user_id": USER, **RULES})).json()

    reply = asyncio.run(ask())
    assert reply["degraded"] == ["model"] and reply["items"][1]["id"] == "22423"
    assert {item["reason"]["kind"] for item in reply["items"]} == {"pinned", "boosted", "trending"}


def pins(count):
    return [{"id": n, "position": n + 1} for n in range(count)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"boost": [{"filter": CHEAP, "factor": 2}] * 17}, "at most 16"),
        ({"boost": [{"filter": CHEAP, "factor": 1001}]}, "boost[0].factor"),
        ({"boost": [{"filter": CHEAP, "factor": 0}]}, "boost[0].factor"),
        ({"boost": [{"filter": {}, "factor": 2}]}, "boost[0].filter is empty"),
        ({"boost": [{"filter": {"UnitPrice": 3}, "factor": 2}]}, "boost[0].filter: 'UnitPrice'"),
        ({"boost": [{"filter": {"unitprice": [3]}, "factor": 2}]}, "Did you mean"),
        ({"pin": pins(101)}, "at most 100"),
        ({"pin": [{"id": "a", "position": 0}]}, "pin[0].position"),
        ({"pin": [{"id": "a", "position": 5001}]}, "5000"),
        ({"pin": pins(1) * 2}, "same position"),
        ({"max_per": {"UnitPrice": 0}}, "max_per.UnitPrice"),
        ({"max_per": dict.fromkeys("abcdefghi", 1)}, "at most 8"),
        ({"max_per": {"brand": 1}}, "No item has the attribute"),
        ({"max_seen": -1}, "max_seen"),
        ({"diversity": 1.5}, "diversity"),
        ({"basket": list(range(1001))}, "at most 1000"),
        ({"cursor": "abc"}, "damaged"),
        ({"cursor": "a" * 70_001}, "at most 70000"),
        ({"placement": "nowhere"}, "no placement 'nowhere'"),
        ({"candidates": list(range(1001)), "diversity": 0.1}, "at most 1,000"),
        ({"events": [{"user_id": "u", "item_id": "i", "value": 1e13}]}, "events[0].value"),
        ({"events": [{"user_id": "u", "item_id": "i", "value": "9.95"}]}, "events[0].value"),
    ],
)
def test_each_field_has_a_limit(retail, fields, cause):
    route = "rank" if "candidates" in fields else "events" if "events" in fields else "recommend"
    reply = retail.http.post(f"/v1/{route}", json=fields)
    assert reply.status_code == 422 and cause in reply.json()["detail"]


@pytest.mark.parametrize("recipe", [None, "buy-again"])
def test_an_audience_is_those_who_buy_it(recipe, repository, learned, tmp_path):
    if recipe:
        run = rankline.train(learned, tmp_path / "run", recipe=recipe, quiet=True)
        rankline.export(run, repository := tmp_path / "baseline", quiet=True)
    local, buyers = rankline.load(repository), set(learned.filter(item="22699")["user"])
    best = local.audience("22699", k=20)
    assert (
        len(buyers & set(best["user_id"])) >= 15
        and 0 < best["score"].min() <= best["score"].max() <= 1
    )
    one = best["user_id"][3]
    assert local.audience("22699", user_ids=[one])["score"][0] == pytest.approx(
        best["score"][3], rel=1e-3
    )
    with pytest.raises(RequestError, match="no available item"):
        local.audience("unknown")
