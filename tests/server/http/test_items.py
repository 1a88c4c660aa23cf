import json

import pytest

import rankline
from rankline_client import ApiError, ItemChange

ALL = [f"i{number}" for number in range(20)]


def every_list(shop, **rules):
    """What each route and the popular list let through."""
    query = {k: json.dumps(v) if k == "filter" else v for k, v in rules.items()}
    similar = shop.http.get("/v1/items/i0/similar", params={"k": 20, **query}).json()
    lists = [shop.ids(route, history=["i0"], k=20, **rules) for route in ("recommend", "retrieve")]
    lists += [shop.ids("rank", history=["i0"], candidates=ALL, **rules), shop.ids(k=20, **rules)]
    return {frozenset(ids) - {"i0"} for ids in [*lists, [item["id"] for item in similar["items"]]]}


def test_availability_is_in_force_on_every_worker_once_acknowledged(shop):
    for available in (False, True):
        reply = shop.put({"id": "i4", "available": available}, {"item_id": 9, "available": False})
        assert (reply.json()["updated"], reply.json()["unknown_items"]) == (2, ["9"])
        expected = frozenset(ALL[1:]) - (set() if available else {"i4"})
        for _ in range(4):
            assert every_list(shop) == {expected}


def test_filters_and_exclusions_hold_on_every_route(shop):
    shop.put(*({"id": f"i{n}", "attributes": {"price": n, "odd": bool(n % 2)}} for n in range(20)))
    rules = {"filter": {"price": {"max": 7}, "odd": [True]}, "exclude": ["i3", "gone"]}
    assert every_list(shop, **rules) == {frozenset({"i1", "i5", "i7"})}
    shop.put({"id": "i5", "attributes": {"price": 8}}, {"id": "i7", "attributes": {"odd": None}})
    assert every_list(shop, **rules) == {frozenset({"i1"})}
    misspelt = shop.http.post("/v1/recommend", json={"filter": {"prize": [1]}})
    assert misspelt.status_code == 422 and "'price'" in misspelt.json()["detail"]


def test_attributes_come_back_on_request(shop):
    with rankline.Client(shop.url) as client:
        client.change_items([ItemChange("i8", {"title": "<b>é", "tags": ["a", 1]})])
        only = {"filter": {"title": ["<b>é"]}}
        assert client.recommend(**only).items[0].attributes is None
        assert client.rank(["i8"], attributes=True).items[0].attributes["tags"] == ["a", 1]
        (item,) = client.similar("i1", attributes=["title"], **only).items
        assert (item.id, item.attributes) == ("i8", {"title": "<b>é"})


@pytest.mark.parametrize("odd", ["a/b", "/", "a b+c", "100%", "%2F", "é😀", "..", "?#", "a\nb"])
def test_any_id_works_in_a_path(shop, odd):
    with rankline.Client(shop.url) as client, pytest.raises(ApiError) as caught:
        client.similar(odd)
    assert (caught.value.status, caught.value.detail) == (404, f"Release 1 has no item {odd!r}.")


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("i1/similar?k=0", 422, "k: "),
        ("i1/similar?k=many", 422, "whole number"),
        ("i1/similar?k=1&k=2", 422, "twice"),
        ("i1/similar?filter={", 422, "must be JSON"),
        ("i1/similar?size=1", 422, "size is not a field"),
        ("i1/similar?attributes=nothing", 422, "No item has"),
        ("i1/similar?exclude=%FF", 400, "UTF-8"),
        ("%ED%A0%80/similar", 400, "UTF-8"),
    ],
)
def test_a_bad_query_is_explained(shop, path, status, cause):
    reply = shop.http.get(f"/v1/items/{path}")
    assert reply.status_code == status and cause in reply.json()["detail"]


@pytest.mark.parametrize(
    "body", [[{"id": "i1"}], {"i1": {}}, {"items": {"i1": {}}}, {"items": [{"id": 1, "price": 2}]}]
)
def test_a_body_of_another_shape_is_shown_the_right_one(shop, body):
    reply = shop.http.put("/v1/items", json=body)
    assert reply.status_code == 422 and '"attributes": {"price"' in reply.json()["detail"]


def test_one_bad_change_stores_none(shop):
    reply = shop.put({"id": "i4", "available": False}, {"id": "i5", "attributes": {"a": {"b": 1}}})
    assert reply.status_code == 422 and "'i5'" in reply.json()["detail"]
    assert "i4" in shop.ids(k=20)


def test_replicas_share_events_changes_and_erasures_through_redis(gateway, start_redis, eventually):
    store = "--store", start_redis().url
    with gateway(*store) as first, gateway(*store) as second:
        first.post({"user_id": "new", "item_id": "i1"})
        assert second.seen(user_id="new") == {"i1"}
        first.put({"id": "i4", "available": False})
        assert "i4" not in second.ids(k=20)
        assert second.ask(user_id="u1")["source"] == "model"
        first.http.delete("/v1/users/u1").raise_for_status()
        assert second.ask(user_id="u1")["source"] == "popular"
        history = [started.repository / "r1.history" for started in (first, second)]
        eventually(lambda: history[0].read_bytes() == history[1].read_bytes())
