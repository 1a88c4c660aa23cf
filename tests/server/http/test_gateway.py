import httpx
import pytest

import rankline

CUSTOMER = "12348"


@pytest.fixture(scope="module")
def http(repositories, serve):
    with (
        serve(repositories["onnx"], "--engine", "local") as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        yield client


@pytest.fixture
def ask(http):
    def post(route="recommend", **body):
        reply = http.post(f"/v1/{route}", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    return post


def ids(reply):
    return [item["id"] for item in reply["items"]]


def test_a_reply_has_the_documented_shape(ask):
    reply, again = ask(user_id=CUSTOMER), ask(user_id=int(CUSTOMER))
    assert list(reply) == ["items", "release", "variant", "source", "unknown_items", "request_id"]
    assert (reply["release"], reply["source"], len(reply["items"])) == ("1", "model", 10)
    scores = [item["score"] for item in reply["items"]]
    assert scores == sorted(scores, reverse=True)
    assert again["items"] == reply["items"] and again["request_id"] != reply["request_id"]


@pytest.mark.parametrize("who", [{"user_id": "nobody"}, {"history": []}, {"history": ["?"]}, {}])
def test_a_stranger_gets_popular_items_marked_as_such(ask, who):
    reply = ask(**who)
    assert reply["source"] == "popular" and len(reply["items"]) == 10
    assert ids(ask(**who, exclude=ids(reply)[:1], k=9)) == ids(reply)[1:]


def test_unknown_items_are_reported_and_ignored(ask):
    reply = ask(history=["<b>é", "85123A", "<b>é", 22423], exclude=["gone"])
    assert reply["unknown_items"] == ["<b>é", "gone"]
    assert reply["items"] == ask(history=["85123A", "22423"])["items"]


def test_a_history_replaces_the_stored_one(ask):
    given = ask("retrieve", user_id=CUSTOMER, history=["85123A"])
    assert given["items"] == ask("retrieve", history=["85123A"])["items"]
    assert given["items"] != ask("retrieve", user_id=CUSTOMER)["items"]


def test_spellings_of_one_time_give_one_answer(ask):
    spellings = [1_310_000_000, 1.31e9, "2011-07-07T00:53:20", "2011-07-07T02:53:20+02:00"]
    replies = [ask(user_id=CUSTOMER, time=time)["items"] for time in spellings]
    assert all(reply == replies[0] for reply in replies)
    assert replies[0] != ask(user_id=CUSTOMER, time="2011-12-01")["items"]


@pytest.mark.parametrize("route", ["recommend", "retrieve"])
def test_lists_stay_full_past_the_shortlist(ask, route):
    best = ids(ask("retrieve", user_id=CUSTOMER, k=1000))
    rest = ids(ask(route, history=best[:300], exclude_seen=True, exclude=best[300:], k=700))
    assert len(set(rest)) == 700 and not set(rest) & set(best)


def test_rank_returns_every_candidate_with_unknown_ones_last(ask):
    listed = ask(user_id=CUSTOMER, k=3)
    reply = ask("rank", user_id=CUSTOMER, candidates=["new", *reversed(ids(listed))])
    assert ids(reply) == [*ids(listed), "new"] and reply["unknown_items"] == ["new"]
    expected = [pytest.approx(item["score"], abs=1e-4) for item in listed["items"]]
    assert [item["score"] for item in reply["items"]] == [*expected, None]
    assert ask("rank", user_id=CUSTOMER, candidates=[])["items"] == []


def test_the_notebook_api_gives_the_same_answers(ask, repositories):
    recommender = rankline.load(repositories["onnx"])
    assert recommender.recommend(CUSTOMER, k=4).ids == ids(ask(user_id=CUSTOMER, k=4))
    assert recommender.retrieve(history=[22423]).ids == ids(ask("retrieve", history=["22423"]))
    assert recommender.rank(["?", "22423"], user_id=CUSTOMER).ids == ["22423", "?"]
    with pytest.raises(rankline.RanklineError, match="k: "):
        recommender.recommend(CUSTOMER, k=0)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "Invalid JSON"),
        (b'{"user_id": "\xff"}', 400, "Invalid JSON"),
        (b"[" * 5000, 400, "Invalid JSON"),
        (b"[]", 422, "should be an object"),
        (b'{"userid": "1"}', 422, "userid is not a field"),
        (b'{"user_id": 1.5}', 422, "user_id must be a string or an integer"),
        (b'{"k": 0}', 422, "k: "),
        (b'{"k": true}', 422, "k: "),
        (b'{"history": "85123A"}', 422, "history: "),
        (b'{"history": ["a", null]}', 422, "history[1] must be"),
        (b'{"history": [{"id": "a"}]}', 422, "history[0].item_id"),
        (b'{"history": [' + b'"a",' * 10_000 + b'"a"]}', 422, "at most 10000"),
        (b'{"time": "yesterday"}', 422, "is not a time"),
        (b'{"time": 1700000000000}', 422, "milliseconds"),
        (b'{"time": NaN}', 422, "is not a time"),
        (b" " * (5 << 20), 413, "at most"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request_gets_a_problem_that_names_the_cause(http, body, status, cause):
    reply = http.post("/v1/recommend", content=body)
    assert reply.headers["content-type"] == "application/problem+json"
    assert reply.status_code == reply.json()["status"] == status
    assert cause in reply.json()["detail"]


def test_health_docs_and_wrong_routes(http):
    assert http.get("/health/live").status_code == http.get("/docs").status_code == 200
    assert http.head("/health/live").status_code == http.head("/health/ready").status_code == 200
    assert http.get("/health/ready").json() == {"status": "ready", "release": "1"}
    schema = http.get("/openapi.json").json()
    assert "candidates" in schema["components"]["schemas"]["RankRequest"]["required"]
    assert http.get("/v1/recommend").json()["status"] == 405
    assert http.post("/v1/nothing").json()["status"] == 404
