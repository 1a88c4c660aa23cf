import asyncio
import inspect
import pickle
import subprocess
import sys
import threading
from datetime import date, datetime, timezone
from urllib.parse import parse_qs, parse_qsl

import numpy as np
import pandas as pd
import polars as pl
import pytest

from rankline_client import (
    ApiError,
    AsyncClient,
    Client,
    Event,
    ItemChange,
    Recommendations,
    ScoredItem,
    Scores,
)
from rankline_contract.errors import ConfigError, RanklineError, RequestError, ServingError


@pytest.fixture(params=["blocking", "asyncio"])
def call(request):
    def blocking(url, method, *args, timeout=30, **options):
        with Client(url, timeout=timeout) as client:
            return getattr(client, method)(*args, **options)

    async def awaiting(url, method, *args, timeout=30, **options):
        async with AsyncClient(url, timeout=timeout) as client:
            return await getattr(client, method)(*args, **options)

    if request.param == "blocking":
        return blocking
    return lambda *args, **options: asyncio.run(awaiting(*args, **options))


@pytest.mark.parametrize("method", ["recommend", "retrieve"])
def test_every_option_reaches_its_route(server, call, method):
    noon = datetime(2011, 12, 9, 12, tzinfo=timezone.utc)
    history = ["é", np.int64(7), Event("b"), Event(8, np.int64(5)), Event("c", noon)]
    call(server.url, method, 17, history=history, k=3, exclude={"x"}, exclude_seen=False, time=0)
    timed = [{"item_id": "8", "time": 5}, {"item_id": "c", "time": "2011-12-09T12:00:00+00:00"}]
    expected = {"user_id": "17", "history": ["é", "7", "b", *timed], "k": 3, "time": 0}
    assert server.seen == [(f"/v1/{method}", {**expected, "exclude": ["x"], "exclude_seen": False})]


def test_unset_options_are_left_to_the_server_but_an_empty_history_is_sent(server, call):
    call(server.url, "recommend", "u")
    call(f"{server.url.removeprefix('http://')}/shop/", "recommend", history=[])
    assert server.seen == [
        ("/v1/recommend", {"user_id": "u"}),
        ("/shop/v1/recommend", {"history": []}),
    ]


def test_rank_keeps_unknown_candidates_and_ignores_new_fields(server, call):
    items = [{"id": "a", "score": 0.5, "why": "new"}, {"id": "z", "score": None}]
    server.answer = lambda *_: (200, server.listing([], items=items, unknown_items=["z"], new=1))
    reply = call(server.url, "rank", np.array(["z", "a"]), user_id="u")
    assert server.seen == [("/v1/rank", {"user_id": "u", "candidates": ["z", "a"]})]
    scored = (ScoredItem("a", 0.5), ScoredItem("z", None))
    assert reply == Recommendations(scored, "3", "model", ("z",), "r1")
    assert reply.ids == ["a", "z"]


@pytest.mark.parametrize("method", ["recommend", "retrieve", "rank"])
def test_rules_and_a_session_reach_every_list(server, call, method):
    items = [{"id": "a", "score": 1, "attributes": {"size": 9}}]
    server.answer = lambda *_: (200, server.listing([], items=items, degraded=["events"]))
    rules = {"filter": {"size": np.array([9]), "day": {"min": date(2024, 1, 31)}}, "exclude": [1]}
    reply = call(
        server.url,
        method,
        *[["a"]] * (method == "rank"),
        session_id=5,
        attributes=["size"],
        **rules,
    )
    expected = {"session_id": "5", "exclude": ["1"], "attributes": ["size"]}
    expected["filter"] = {"size": [9], "day": {"min": "2024-01-31"}}
    assert expected.items() <= server.seen[0][1].items()
    assert (reply.items[0].attributes, reply.degraded) == ({"size": 9}, ("events",))


def test_similar_puts_any_id_in_the_path(server, call):
    call(server.url, "similar", "../é", k=2, exclude=["a&b", 7], filter={"x": [1]}, attributes=True)
    path, _, query = server.seen[0][0].partition("?")
    assert path == "/v1/items/%2E%2E%2F%C3%A9/similar"
    expected = {
        "k": ["2"],
        "exclude": ["a&b", "7"],
        "filter": ['{"x": [1]}'],
        "attributes": ["true"],
    }
    assert parse_qs(query) == expected


def test_rows_from_a_data_frame_are_scored(server, call):
    server.answer = lambda *_: (200, {"scores": [0.25], "release": "3", "request_id": "r"})
    reply = call(server.url, "score", [{"a": np.float32("nan"), "b": np.int64(2), "c": ("x",)}])
    assert server.seen == [("/v1/score", {"rows": [{"a": None, "b": 2, "c": ["x"]}]})]
    assert reply == Scores((0.25,), "3", "r")
    rows = [{"a": 1, "b": "x"}, {"a": None, "b": None}]
    for frame in (pl.DataFrame(rows), pd.DataFrame(rows).convert_dtypes()):
        call(server.url, "score", frame)
        assert server.seen[-1] == ("/v1/score", {"rows": rows})


@pytest.mark.parametrize(
    ("method", "first"),
    [("recommend", ()), ("retrieve", ()), ("rank", (["a"],)), ("similar", "a"), ("score", ([],))],
)
def test_a_variant_goes_out_and_comes_back(server, call, method, first):
    server.answer = lambda *_: (200, server.listing([], scores=[], variant="b", degraded=["x"]))
    reply = call(server.url, method, *first, user_id=0, session_id="s &", variant="b")
    ((path, body),) = server.seen
    sent = body or dict(parse_qsl(path.partition("?")[2]))
    assert {"user_id": "0", "session_id": "s &", "variant": "b"}.items() <= sent.items()
    assert (reply.variant, reply.degraded) == ("b", ("x",))


def test_a_list_makes_events_that_echo_it():
    reply = Recommendations((), "3", "model", (), "r1")
    assert reply.event(7, "view", user_id=1) == Event(7, None, "view", user_id=1, request_id="r1")


def test_each_write_reaches_its_route(server, call):
    handler = server.RequestHandlerClass
    server.RequestHandlerClass = type(
        "Writing", (handler,), dict.fromkeys(["do_PUT", "do_DELETE"], handler.do_POST)
    )
    counts = {"accepted": 1, "duplicates": 0, "updated": 1, "pending": ["lock"], "serving": "3"}
    server.answer = lambda *_: (200, counts | {"unknown_items": ["a"], "unknown_types": []})
    assert call(server.url, "add_events", [Event("a", 5, user_id=0, event_id=1)]).accepted == 1
    changed = call(server.url, "change_items", [ItemChange("a", available=False)])
    assert (changed.updated, changed.pending) == (1, ("lock",))
    assert call(server.url, "erase_user", 0).pending == ("lock",)
    assert call(server.url, "releases")["serving"] == "3"
    assert server.seen[:3] == [
        ("/v1/events", {"events": [{"item_id": "a", "time": 5, "user_id": "0", "event_id": "1"}]}),
        ("/v1/items", {"items": [{"item_id": "a", "available": False}]}),
        ("/v1/users/0", None),
    ]


def test_a_key_that_cannot_be_sent_is_refused_without_being_shown(server):
    with pytest.raises(ConfigError, match="line end") as caught:
        Client(server.url, api_key="secret\n")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("status", "reply", "message"),
    [
        (422, {"title": "Bad request", "detail": "k is 0."}, "422 Bad request: k is 0."),
        (502, b"upstream gone", "502 Bad Gateway: upstream gone"),
        (503, b"", "503 Service Unavailable"),
    ],
)
def test_error_replies_become_api_errors(server, call, status, reply, message):
    server.answer = lambda *_: (status, reply)
    with pytest.raises(RanklineError) as caught:
        call(server.url, "recommend", "u")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.status, str(error)) == (ApiError, status, message)


@pytest.mark.parametrize("reply", [b"<html>", [], {"items": [1]}, {"hello": 1}])
def test_another_kind_of_server_is_named_as_such(server, call, reply):
    server.answer = lambda *_: (200, reply)
    with pytest.raises(ServingError, match="Rankline gateway"):
        call(server.url, "recommend", "u")


def test_an_unreachable_server_is_reported_without_its_password(refusing_address, call):
    with pytest.raises(ServingError, match=f"Cannot reach http://{refusing_address}"):
        call(f"http://shop:secret@{refusing_address}", "recommend", "u")
    assert call(refusing_address, "ready") is False


def test_a_silent_server_times_out(server, call):
    released = threading.Event()
    server.answer = lambda *_: released.wait(30) and None
    with pytest.raises(ServingError, match="in time"):
        call(server.url, "recommend", "u", timeout=0.05)
    released.set()


@pytest.mark.parametrize(("status", "ready"), [(200, True), (503, False)])
def test_ready_follows_the_health_route(server, call, status, ready):
    server.answer = lambda *_: (status, {})
    assert call(server.url, "ready") is ready
    assert server.seen == [("/health/ready", None)]


@pytest.mark.parametrize(
    "options",
    [
        {"history": "85123A"},
        {"exclude": 7},
        {"history": [1.0]},
        {"user_id": True},
        {"time": float("nan")},
        {"k": 2.5},
        {"variant": 2},
        {"attributes": "title"},
        {"filter": {"price": {"max": float("inf")}}},
        {"user_id": "\ud800"},
    ],
)
def test_likely_slips_are_refused_before_sending(server, options):
    with Client(server.url) as client, pytest.raises(RequestError):
        client.recommend(**options)
    assert server.seen == []


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "127.0.0.1:port", "http://", "a b"])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(ConfigError, match="Write it like"):
        Client(url)


@pytest.mark.parametrize("method", ["__init__", *(name for name in dir(Client) if name[0] != "_")])
def test_both_clients_take_the_same_arguments(method):
    blocking, awaiting = (inspect.signature(getattr(c, method)) for c in (Client, AsyncClient))
    assert blocking == awaiting


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, rankline_client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rankline_client.bench", "grpc", "matplotlib", "numpy"} & set(loaded)
