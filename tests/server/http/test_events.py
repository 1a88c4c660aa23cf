import time
from functools import partial

import pytest

import rankline
from rankline_client import Event
from rankline_contract.manifest.release import Release


def test_the_next_request_reflects_an_event_as_if_it_were_in_the_history(shop, eventually):
    release = Release.live(shop.repository)
    past, ids = release.open_snapshot().find("u1"), release.pipeline.catalogue.ids
    events = zip(past.items, past.times.tolist(), past.types, strict=True)
    history = [
        {"item_id": ids[i], "time": t, "type": ("purchase", "view")[k]} for i, t, k in events
    ]
    best = shop.ids(user_id="u1")[0]
    new = [{"item_id": best, "time": history[-1]["time"] + 600}]
    new += [{"item_id": "i5", "time": history[2]["time"] + 5, "type": "view"}]
    assert shop.post(*({"user_id": "u1", **event} for event in new)).json()["accepted"] == 2

    def agree(route, **more):
        ask = partial(shop.ask, route, user_id="u1", time=new[0]["time"] + 600, **more)
        return ask()["items"] == ask(history=history + new)["items"]

    assert agree("retrieve")
    # The ranker reads the counts, which may move between two requests.
    eventually(lambda: agree("recommend") and agree("rank", candidates=["i1", "i2"]))
    assert best not in shop.ids(user_id="u1")


def test_a_new_user_is_known_from_the_first_event_and_a_retry_counts_once(shop):
    assert shop.ask(user_id=77)["source"] == "popular"
    event = {"user_id": 77, "item_id": "i3", "event_id": "order-1", "request_id": "r"}
    assert shop.post(event).json()["accepted"] == 1
    ask = partial(shop.ask, "retrieve", user_id="77", time=int(time.time()) + 600)
    once = ask()
    retried = shop.post(event, event).json()
    assert (retried["accepted"], retried["duplicates"]) == (0, 2)
    assert once["source"] == "model" and ask()["items"] == once["items"]


def test_events_without_times_keep_their_order(shop):
    shop.post(*({"session_id": "order", "item_id": item} for item in ("i9", "i2", "i5")))
    shop.post(*({"session_id": "other order", "item_id": item} for item in ("i5", "i2", "i9")))
    for session, items in (("order", ["i9", "i2", "i5"]), ("other order", ["i5", "i2", "i9"])):
        ask = partial(shop.ids, "retrieve", time=4_000_000_000)
        assert ask(session_id=session) == ask(history=items) != ask(history=items[::-1])


@pytest.mark.parametrize("login", ["event", "request"])
def test_a_session_becomes_the_user_s_at_login(shop, login):
    session, user = {"session_id": f"visit-{login}"}, {"user_id": f"visit-{login}"}
    shop.post(session | {"item_id": "i1"}, user | {"item_id": "i2"})
    assert (shop.seen(**session), shop.seen(**user)) == ({"i1"}, {"i2"})
    if login == "event":
        shop.post(session | user | {"item_id": "i2", "type": "view"})
    else:
        assert shop.seen(**session, **user) == {"i1", "i2"}
    assert (shop.seen(**session), shop.seen(**user)) == (set(), {"i1", "i2"})


def test_what_the_release_lacks_is_stored_and_reported(shop):
    events = [Event("new", user_id="early"), Event("i1", type="wish", user_id="early")]
    with rankline.Client(shop.url) as client:
        stored = client.add_events(events)
        reply = client.recommend("early")
    assert (stored.accepted, stored.unknown_items, stored.unknown_types) == (2, ("new",), ("wish",))
    assert (reply.source, reply.unknown_items) == ("popular", ("new",))


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"user_id": None}, "needs a user_id or a session_id"),
        ({"user_id": ""}, "user_id must have 1 to"),
        ({"item_id": "x" * 1025}, "item_id must have 1 to"),
        ({"time": time.time() + 86_400}, "in the future"),
        ({"time": 10**30}, "not a time"),
        ({"item": "i1"}, "events[1].item is not a field"),
    ],
)
def test_one_bad_event_is_named_and_nothing_is_stored(shop, event, cause):
    good = {"user_id": "careless", "item_id": "i1"}
    reply = shop.post(good, good | event)
    assert reply.status_code == 422
    assert cause in reply.json()["detail"] and "events[1]" in reply.json()["detail"]
    assert shop.seen(user_id="careless") == set()


def test_without_a_store_writes_are_refused_and_reads_are_whole(gateway):
    with gateway("--store", "none") as started:
        reply = started.post({"user_id": "u1", "item_id": "i1"})
        assert reply.status_code == 409 and "--store" in reply.json()["detail"]
        assert "degraded" not in started.ask(user_id="u1", session_id="s")
        assert not list(started.repository.glob("store*"))
