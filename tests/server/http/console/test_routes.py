import pytest

READER = {"x-api-key": "reader-key"}


def pairs(items):
    return [(item["id"], item["score"]) for item in items]


def assert_as_the_read_routes(keyed, release, variant, **question):
    shown = keyed.post("/console/answer", release=release, **question)
    for name, route in (("ranked", "recommend"), ("retrieved", "retrieve")):
        reply = keyed.post(f"/v1/{route}", variant=variant, **question)
        assert pairs(shown[name]) == pairs(reply["items"]) != []
        assert (shown["source"], shown["unknown_items"]) == (
            reply["source"],
            reply["unknown_items"],
        )
    return shown


@pytest.mark.parametrize(
    "question",
    [
        {"user_id": "u1"},
        {"user_id": "u2", "k": 25, "exclude_seen": False},
        {"user_id": "nobody"},
        {"history": ["i3", "gone", "i4"], "k": 3, "exclude_seen": True},
    ],
)
@pytest.mark.parametrize(
    ("release", "variant", "engine"),
    [("1", "live", "local"), ("2", "b", "local"), ("3", "live", "console")],
)
def test_it_shows_what_the_read_routes_answer(keyed, release, variant, engine, question):
    shown = assert_as_the_read_routes(keyed, release, variant, **question)
    assert (shown["release"], shown["engine"]) == (release, engine)


def test_it_times_each_stage_and_gives_the_places_before_ranking(keyed):
    shown = keyed.post("/console/answer", release="1", user_id="u1", exclude_seen=True)
    stages = ["store", "history", "retrieve", "features", "rank", "select"]
    assert list(shown["milliseconds"]) == stages and min(shown["milliseconds"].values()) > 0
    deep = keyed.post("/v1/retrieve", user_id="u1", k=16, exclude_seen=True, variant="live")
    order = [item["id"] for item in deep["items"]]
    places = [item["retrieved_at"] for item in shown["ranked"]]
    assert places == [order.index(item["id"]) + 1 for item in shown["ranked"]] != sorted(places)


@pytest.mark.parametrize(
    ("release", "user", "first", "last"), [("1", "u3", "i7", "i8"), ("3", "u4", "i9", "i10")]
)
def test_posted_events_and_item_changes_reach_every_release(
    keyed, shop, release, user, first, last
):
    best = keyed.post("/console/answer", release=release, user_id=user)["ranked"][0]["id"]
    # Long ago, so that the scores do not move with the clock between two requests.
    events = [{"item_id": first, "time": 1_500_000_000}, {"item_id": last, "time": 1_750_000_000}]
    keyed.post("/v1/events", events=[event | {"user_id": user} for event in events])
    keyed.http.put("/v1/items", json={"items": [{"id": best, "available": False}]})
    try:
        shown = assert_as_the_read_routes(keyed, release, "live", user_id=user)
    finally:
        keyed.http.put("/v1/items", json={"items": [{"id": best, "available": True}]})
    assert best not in [item["id"] for item in shown["ranked"]]
    logged = [(item, False) for item in shop.history(user)]
    events = [(event["id"], event["posted"]) for event in shown["history"]["events"]][::-1]
    # Without refitting, the snapshot ends before the held-out events.
    assert events == [(first, True), *logged[: len(events) - 2], (last, True)] and len(events) > 4


def test_an_erased_customer_appears_nowhere(keyed):
    def examples():
        return [customer["id"] for customer in keyed.post("/console/overview")["customers"]]

    user = next(id_ for id_ in examples() if id_[1:].isdigit() and int(id_[1:]) > 9)
    assert keyed.post("/console/answer", release="3", user_id=user)["history"]["count"]
    assert keyed.http.delete(f"/v1/users/{user}").is_success
    assert user not in examples()
    for release in "123":
        shown = keyed.post("/console/answer", release=release, user_id=user)
        assert (shown["history"]["events"], shown["source"]) == ([], "popular")


def test_a_read_key_learns_no_customer_and_no_history(keyed):
    def post(name, **body):
        return keyed.http.post(f"/console/{name}", json=body, headers=READER)

    overview = post("overview").json()
    assert overview["customers"] == [] and "may only read" in overview["locked"]
    question = {"release": "1", "user_id": "u1", "k": 30, "exclude_seen": False}
    shown, whole = post("answer", **question).json(), keyed.post("/console/answer", **question)
    assert shown["history"] is None and pairs(shown["ranked"]) == pairs(whole["ranked"])
    assert not any(item["seen"] for item in shown["ranked"] + shown["retrieved"])
    assert any(item["seen"] for item in whole["ranked"])
    assert post("answer", release="2", user_id="u1").status_code == 200
    assert post("answer", release="3", user_id="u1").status_code == 403
    for name in ("overview", "search", "answer"):
        reply = keyed.http.post(f"/console/{name}", json={}, headers={"x-api-key": "wrong"})
        assert reply.status_code == 401


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"release": "9", "user_id": "u1"}, 404),
        ({"release": "../1", "user_id": "u1"}, 422),
        ({"release": "1\n", "user_id": "u1"}, 422),
        ({"release": "1"}, 422),
        ({"release": "1", "user_id": "u1", "k": 0}, 422),
        ({"release": "1", "history": ["i1"] * 201}, 422),
    ],
)
def test_a_bad_question_is_refused(keyed, body, status):
    assert keyed.http.post("/console/answer", json=body).status_code == status


def test_it_is_in_no_experiment_shown_log_or_public_schema(keyed, eventually):
    def counts():
        lines = keyed.http.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith(("rankline_variant", "rankline_answers"))]

    first = keyed.post("/v1/recommend", user_id="u5")["request_id"]
    before = counts()
    for release in "123":
        keyed.post("/console/answer", release=release, user_id="u6")
    assert counts() == before and any("variant" in line for line in before)
    last = keyed.post("/v1/recommend", user_id="u5")["request_id"]
    eventually(lambda: keyed.shown.exists() and last in keyed.shown.read_text())
    assert first in keyed.shown.read_text().splitlines()[-2]
    assert not [
        path for path in keyed.http.get("/openapi.json").json()["paths"] if "console" in path
    ]


def test_search_follows_a_changed_title(keyed, shop):
    def found(text):
        return [item["id"] for item in keyed.post("/console/search", text=text)["items"]]

    def rename(title):
        keyed.http.put("/v1/items", json={"items": [{"id": "i9", "attributes": {"title": title}}]})

    assert found("zebra") == [] and found("TEAPOT 19 grosse") == ["i19"]
    rename("Zebra\ncushion")
    assert found("zebra cushion") == ["i9"]
    rename(shop.titles["i9"])
    assert found("zebra") == []


def test_the_server_names_the_page_which_needs_no_key(keyed):
    assert f"The console is at {keyed.url}/\n" in keyed.log.read_text()
    page = keyed.http.get("/", headers={"x-api-key": "wrong"})
    policy = page.headers["content-security-policy"]
    assert page.status_code == 200 and "default-src 'none'" in policy and "unsafe" not in policy
    assert keyed.http.get("/console/routes.py").status_code == 404
