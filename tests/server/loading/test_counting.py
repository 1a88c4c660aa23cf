"""Live counts and new items, on real gateways."""

import time

import polars as pl
import pytest

import rankline

NOW = int(time.time()) - 3_600


def crowd(item, size, at=NOW, name="reader", **fields):
    return [{"user_id": f"{name}{n}", "item_id": item, "time": at, **fields} for n in range(size)]


def settled(eventually, started, leaders):
    """The list, once it starts with these."""

    def listed():
        found = started.trending(k=30)
        return list(found)[: len(leaders)] == leaders and found

    return eventually(listed)


def test_counts_follow_events_and_outlive_restarts_switches_and_erasures(
    gateway, unpack, store_address, eventually
):
    repository, store = unpack(), ("--store", store_address)
    with gateway(*store, repository=repository) as first, gateway(*store) as second:
        first.post(*crowd("i3", 6), *crowd("fresh", 3, NOW + 1)).raise_for_status()
        second.post(*crowd("i9", 5, NOW + 2), *crowd("i3", 6)).raise_for_status()
        before = settled(eventually, first, ["i3", "i9", "fresh"])
        eventually(lambda: second.trending(k=30) == before)
        assert first.ids(user_id="stranger", k=3) == ["i3", "i9", "fresh"]

    with gateway(*store, "--workers", "2", repository=repository) as first:
        assert all(first.trending(k=30) == before for _ in range(6))
        number = rankline.export(repository.parent / "run", repository, quiet=True)
        eventually(lambda: all(first.ask()["release"] == str(number) for _ in range(6)))
        assert all(first.trending(k=30) == before for _ in range(6))

        with gateway(*store) as second:
            first.post(*crowd("i5", 8, NOW + 3, "leaver")).raise_for_status()
            settled(eventually, second, ["i5"])
            for n in range(8):
                first.http.delete(f"/v1/users/leaver{n}").raise_for_status()
            eventually(lambda: first.trending(k=30) == second.trending(k=30) == before)


def test_a_warm_start_does_not_count_the_posted_events_again(gateway, command, eventually):
    with gateway() as shop:
        root, folder = shop.repository, shop.repository.parent
        shop.post(*crowd("i3", 40), *crowd("i9", 30, NOW + 60)).raise_for_status()
        command("events", "dump", "--repository", root, "--out", folder / "posted.csv")
        run = rankline.train(
            folder / "posted.csv", folder / "next", warm_start=folder / "run", quiet=True
        )
        rankline.export(run, root, force=True, quiet=True)
        eventually(lambda: shop.ask()["release"] == "2")
        alone = rankline.load(root).trending(k=20).items
        assert shop.trending(k=20) == {item.id: item.score for item in alone}
        assert [item.id for item in alone[:2]] == ["i3", "i9"]
        shop.post(*crowd("i9", 20, NOW + 90, "later")).raise_for_status()
        settled(eventually, shop, ["i9", "i3"])


@pytest.fixture(scope="module")
def news(gateway, eventually):
    with gateway() as started:
        started.post(*crowd("i3", 9), *crowd("i9", 7)).raise_for_status()
        settled(eventually, started, ["i3", "i9"])
        yield started


def test_one_user_views_and_dislikes_lift_nothing(news, eventually):
    fan = [{"user_id": "fan", "item_id": "i1", "time": NOW + n} for n in range(500)]
    unknown = [event | {"item_id": "the fan's own"} for event in fan]
    others = crowd("i2", 50, type="view") + crowd("i4", 50, name="critic", type="dislike")
    news.post(*fan, *unknown, *others, *crowd("i7", 5)).raise_for_status()
    assert "the fan's own" not in settled(eventually, news, ["i3", "i9", "i7"])
    assert "i4" not in news.trending(k=30, user_id="critic1")


def test_trending_takes_the_rules_of_similar_and_a_time(news):
    news.put({"id": "i9", "attributes": {"desk": "sport"}}).raise_for_status()
    with rankline.Client(news.url) as client:
        reply = client.trending(k=1, exclude=["i3"], attributes=True)
        assert (reply.source, reply.items[0].attributes["desk"]) == ("popular", "sport")
        assert client.trending(filter={"desk": ["sport"]}).ids == ["i9"]
        then = rankline.load(news.repository).trending(time="2020-09-15").ids
        assert client.trending(time="2020-09-15").ids == then != client.trending().ids
    assert news.http.get("/v1/trending?time=soon").status_code == 422


def test_a_new_item_is_recommended_ranked_filtered_and_read_with_no_export(gateway):
    with gateway() as shop:
        reply = shop.put({"id": "new", "attributes": {"price": 3}}).json()
        assert reply["unknown_items"] == []
        for route in ("recommend", "retrieve"):
            assert shop.ids(route, user_id="u1", filter={"price": [3]}) == ["new"]
            assert "new" in shop.ids(route, history=["i1"], k=30)
        (ranked,) = shop.ask("rank", user_id="u1", candidates=["new"])["items"]
        assert ranked["score"] is not None
        read = shop.ask(history=["i1", "new"], k=30, exclude_seen=True)
        assert read["unknown_items"] == [] and len(read["items"]) == 19
        assert shop.http.get("/v1/items/new/similar").status_code == 200
        shop.put({"id": "new", "available": False}).raise_for_status()
        assert "new" not in shop.ids(history=["i1"], k=30) + list(shop.trending(k=30))


def test_where_an_item_file_is_the_catalogue_only_a_change_adds_an_item(
    gateway, unpack, eventually
):
    def export_without(*withdrawn):
        listed = pl.DataFrame({"item": [f"i{n}" for n in range(20) if n not in withdrawn]})
        rankline.export(repository.parent / "run", repository, items=listed, quiet=True)

    repository = unpack()
    export_without(19)
    with gateway(repository=repository) as shop:
        events = crowd("stray", 9) + crowd("i19", 9) + crowd("i3", 4)
        assert shop.post(*events).json()["unknown_items"] == ["stray"]
        shop.put({"id": "i19", "available": True}).raise_for_status()
        assert not {"stray", "i19"} & set(settled(eventually, shop, ["i3"]))
        shop.put({"id": "stray", "available": True}).raise_for_status()
        settled(eventually, shop, ["stray", "i3"])
        export_without(18, 19)
        eventually(lambda: "stray" not in shop.trending(k=30))
