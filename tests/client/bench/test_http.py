"""The generator against real sockets. Times are only bounded from below, by the server's sleeps."""

import itertools
import math
import socket
import threading
import time
from collections import Counter

import pytest

from rankline_client.bench import HttpTarget, answers, sweep
from rankline_contract.errors import ConfigError, DataError, ServingError

BODIES = [{"history": [f"é{number}"]} for number in range(5)]


def until_it_has(server, requests, measure):
    """A busy machine may do next to nothing in a short run."""
    for window in (60, 400, 2500):
        server.seen.clear()
        (result,) = measure(window)
        if result.requests >= requests and result.throughput:
            return result
    pytest.fail(f"The server saw only {len(server.seen)} requests.")


def test_concurrency_is_held_and_bodies_take_turns_on_kept_connections(server, quick):
    together = threading.Barrier(4)
    calls = itertools.count()

    def answer(path, body):
        if 1 <= next(calls) <= 4:
            together.wait(20)
        time.sleep(0.005)
        return 200, server.listing(["a"])

    server.answer = answer
    target = HttpTarget(f"{server.url}/v1/retrieve", BODIES)
    (result,) = sweep(target, concurrency=[4], method=quick(measurement_interval_ms=100))
    assert (result.errors, result.fallbacks, result.wrong) == (0, 0, 0)
    # One more request goes first, to see that the server answers.
    assert result.requests == len(server.seen) - 1
    assert len(server.peers) == 4
    assert {path for path, _ in server.seen} == {"/v1/retrieve"}
    turns = Counter(body["history"][0] for _, body in server.seen[1:])
    assert max(turns.values()) - min(turns.values()) <= 1
    assert 5 <= result.p50_ms <= result.p90_ms <= result.p95_ms <= result.p99_ms <= result.max_ms
    assert result.throughput <= 4 / 0.005 * 1.05


@pytest.mark.parametrize("max_in_flight", [1, 256])
def test_a_stall_delays_every_request_that_was_due_in_it(server, quick, max_in_flight):
    """With one in flight, a clock started at the actual send would see one slow request."""
    calls, worker = itertools.count(), threading.Lock()

    def answer(path, body):
        with worker:
            time.sleep(0.8 if next(calls) == 5 else 0)
        return 200, server.listing(["a"])

    server.answer = answer
    method = quick(measurement_interval_ms=330, max_in_flight=max_in_flight)
    (result,) = sweep(HttpTarget(server.url, BODIES), rates=[50], method=method)
    assert result.errors == 0
    assert result.max_ms >= 800
    # Of some fifty requests, twenty were due in the first half of the stall.
    assert result.p90_ms >= 400
    assert any("waited in the generator" in w for w in result.warnings) == (max_in_flight == 1)


def test_a_stall_that_outlasts_the_last_window_is_counted(server, quick):
    calls = itertools.count()
    server.answer = lambda *_: time.sleep(0.7 * (next(calls) == 1)) or (200, server.listing([]))
    (result,) = sweep(HttpTarget(server.url, BODIES), concurrency=[1], method=quick())
    assert 700 <= result.max_ms < math.inf


def test_a_rate_beyond_the_server_is_called_overload_and_ends(server, quick):
    calls = itertools.count()
    server.answer = lambda *_: time.sleep(0.05 * bool(next(calls))) or (200, server.listing([]))
    method = quick(max_in_flight=1, max_trials=1000, timeout_ms=700, measurement_interval_ms=100)
    (result,) = sweep(HttpTarget(server.url, BODIES), rates=[400], method=method)
    assert result.overloaded and not result.stable
    assert result.error_reasons["never sent"] > 0


def test_errors_fallbacks_and_wrong_answers_are_counted_apart(server, quick):
    replies = {
        "right": (200, server.listing(["a", "b"])),
        "busy": (503, {"detail": "Queue\x1b[2J full"}),
        "fallback": (200, server.listing(["z"], source="a source from the future")),
        "wrong": (200, server.listing(["b", "a"])),
        "garbled": (200, b"<html>"),
        "hang up": None,
    }
    server.answer = lambda _, body: replies[body["user_id"]]
    target = HttpTarget(server.url, [{"user_id": name} for name in replies])
    expected = [{"item_ids": ["a", "b"]}] * len(replies)

    def measure(window):
        method = quick(measurement_interval_ms=window)
        return sweep(target, concurrency=[2], method=method, expected=expected)

    result = until_it_has(server, 12, measure)
    sent = Counter(body["user_id"] for _, body in server.seen[1:])
    assert result.error_reasons == {
        "HTTP 503": sent["busy"],
        "unreadable reply": sent["garbled"],
        "connection closed before the reply": sent["hang up"],
    }
    assert (result.fallbacks, result.wrong) == (sent["fallback"], sent["wrong"])
    assert 0 < round(result.throughput * result.seconds) <= sent["right"]
    warnings = "\n".join(result.warnings)
    assert "HTTP 503: Queue [2J full" in warnings
    assert "sample 4: item_ids is ['b', 'a'], not ['a', 'b']" in warnings


def test_a_server_that_stops_answering_times_out(server, quick):
    calls, released = itertools.count(), threading.Event()
    server.answer = lambda *_: (next(calls) and released.wait(30), (200, {}))[1]
    try:
        method = quick(timeout_ms=1000)
        (result,) = sweep(HttpTarget(server.url, BODIES), concurrency=[2], method=method)
    finally:
        released.set()
    assert result.error_reasons == {"timeout": result.requests}
    assert (result.throughput, result.p99_ms, result.to_json()["p99_ms"]) == (0, math.inf, None)


def test_a_server_that_closes_each_connection_gives_no_errors(server, quick):
    server.extra_headers = {"Connection": "close"}
    (result,) = sweep(HttpTarget(server.url, BODIES), concurrency=[2], method=quick())
    assert result.errors == 0
    assert len(server.seen) == result.requests + 1


def test_headers_go_out_and_a_reply_may_come_in_pieces():
    reply = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    reply += b'9\r\n{"scores"\r\n7\r\n:[0.5]}\r\n0\r\n\r\n'
    received = []

    def serve(listener):
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for _ in range(2):
                received.append(connection.recv(4096))
                for start in range(0, len(reply), 7):
                    connection.sendall(reply[start : start + 7])
                    time.sleep(0.001)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        target = HttpTarget(f"http://me:s%40fe@{address}/é", [{}], headers={"X-Key": "k"})
        assert answers(target) == [{"scores": [0.5]}]
    assert target.name == f"http://{address}/é"
    assert received[0].decode().split("\r\n") == [
        "POST /%C3%A9 HTTP/1.1",
        f"host: {address}",
        "content-type: application/json",
        "authorization: Basic bWU6c0BmZQ==",
        "x-key: k",
        "content-length: 2",
        "",
        "{}",
    ]


def test_a_server_that_is_down_or_refuses_the_data_is_named_at_once(server, refusing_address):
    with pytest.raises(ServingError, match="cannot connect"):
        sweep(HttpTarget(refusing_address, BODIES), concurrency=[1])
    server.answer = lambda *_: (422, {"detail": "history is too long"})
    with pytest.raises(ServingError, match="HTTP 422: history is too long"):
        sweep(HttpTarget(server.url, BODIES), rates=[10])
    assert len(server.seen) == 3


def test_bad_arguments_are_refused_before_any_request(server):
    target = HttpTarget(server.url, BODIES)
    for load in ({}, {"concurrency": [1, 0]}, {"concurrency": [1.5]}, {"rates": [math.nan]}):
        with pytest.raises(ConfigError):
            sweep(target, **load)
    with pytest.raises(DataError, match="5 samples and 1 expected"):
        sweep(target, concurrency=[1], expected=[{"item_ids": []}])
    for headers in ({"a": "b\r\nc: d"}, {"a b": "c"}, {"Content-Length": "1"}):
        with pytest.raises(ConfigError):
            HttpTarget(server.url, BODIES, headers=headers)
    for bodies in ([], [{"history": {"a set"}}]):
        with pytest.raises(DataError):
            HttpTarget(server.url, bodies)
    assert server.seen == []
