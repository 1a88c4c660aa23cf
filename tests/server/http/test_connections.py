"""Slow clients, too many of them, and stopping."""

import contextlib
import http.client
import json
import signal
import socket
import time

import pytest

BODY = b'{"history": ["i1"]}'
HEAD = b"POST /v1/recommend HTTP/1.1\r\nhost: shop\r\ncontent-length: %d\r\n\r\n" % len(BODY)
OFFER = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read())


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


@pytest.fixture(scope="module")
def strict(gateway):
    with gateway("--client-timeout", "1", "--max-connections", "20") as started:
        yield started


def test_slow_clients_are_cut_off_and_hold_nobody_up(strict):
    with strict.connect() as in_head, strict.connect() as in_body, strict.connect() as idle:
        in_head.sendall(HEAD[:30])
        in_body.sendall(HEAD + BODY[:5])
        assert strict.ask(history=["i1"])["source"] == "model"
        for connection in (in_head, in_body):
            assert reply_on(connection)[0] == 408 and is_closed(connection)
        idle.sendall(HEAD + BODY)
        assert reply_on(idle)[0] == 200
    assert strict.metric("connections_dropped_total", reason="slow") >= 2


def test_a_trickle_does_not_extend_the_time(strict):
    with strict.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(HEAD.replace(b"%d" % len(BODY), b"100000"))
        for _ in range(1200):
            connection.sendall(b" ")
            time.sleep(0.05)


def test_a_client_that_never_reads_is_cut_off(strict, eventually):
    before = strict.metric("connections_dropped_total", reason="slow")
    body = json.dumps({"exclude": [f"{number:0300}" for number in range(10_000)]}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", strict.port))
        with contextlib.suppress(ConnectionError):
            connection.sendall((HEAD.replace(b"%d" % len(BODY), b"%d" % len(body)) + body) * 3)
        eventually(lambda: strict.metric("connections_dropped_total", reason="slow") > before)


def test_a_body_that_was_cut_short_is_not_acted_on(shop, eventually):
    body = json.dumps({"events": [{"user_id": "cut", "item_id": "i1"}]}).encode()
    with shop.connect() as connection:
        connection.sendall(b"POST /v1/events HTTP/1.1\r\ncontent-length: 999\r\n\r\n" + body)
    eventually(lambda: shop.metric("requests_total", route="/v1/events", status="499"))
    assert shop.seen(user_id="cut") == set()


def in_chunks(body, trailers=b"", headers=b"", path=b"/v1/recommend"):
    head = b"POST %b HTTP/1.1\r\n%btransfer-encoding: chunked\r\n\r\n" % (path, headers)
    return head + b"%x\r\n%b\r\n0\r\n%b\r\n" % (len(body), body, trailers)


def field(size):
    return b"x: " + b"a" * size + b"\r\n"


OVERSIZED = {
    "a URL": (b"GET /v1/items/" + b"a" * 70_000 + b"/similar HTTP/1.1\r\n\r\n", 414),
    "a query": (b"GET /v1/items/i1/similar?" + b"exclude=a&" * 300_000 + b" HTTP/1.1\r\n\r\n", 414),
    "an endless URL": (b"GET /" + b"a" * 70_000, 414),
    "a header": (b"GET /health/live HTTP/1.1\r\n" + field(70_000) + b"\r\n", 431),
    "many headers": (b"GET /health/live HTTP/1.1\r\n" + field(1) * 12_000 + b"\r\n", 431),
    "an endless header": (b"GET /health/live HTTP/1.1\r\nx: " + b"a" * (2 << 20), 431),
    "a trailer": (in_chunks(BODY, field(70_000)), 431),
    "many trailers": (in_chunks(BODY, field(1_000) * 32_000), 431),
    "an endless trailer": (in_chunks(BODY, field(2 << 20))[:-4], 431),
    "headers with trailers": (in_chunks(BODY, field(40_000), field(40_000)), 431),
    "trailers after an offer": (in_chunks(BODY, field(70_000), OFFER), 431),
    "an endless chunk extension": (in_chunks(BODY)[:-4] + b";" + b"a" * (2 << 20), 431),
}


@pytest.mark.parametrize("what", OVERSIZED)
def test_what_surrounds_a_body_has_one_limit(shop, what):
    (sent, status), before = OVERSIZED[what], shop.metric("connections_dropped_total")
    with shop.connect() as connection:
        connection.sendall(HEAD + BODY)
        assert reply_on(connection)[0] == 200
        connection.sendall(sent)
        found, problem = reply_on(connection)
        assert found == status and "65,536 bytes" in problem["detail"] and is_closed(connection)
    assert shop.metric("connections_dropped_total") == before + 1


def test_neither_a_body_nor_an_earlier_request_counts_against_that_limit(shop):
    padded = BODY + b" " * 100_000
    in_bytes = in_chunks(b"x").replace(
        b"1\r\nx\r\n", b"".join(b"1\r\n%c\r\n" % byte for byte in padded[:30_000])
    )
    requests = [in_chunks(padded, field(30_000), field(30_000)), in_bytes] * 3
    with shop.connect() as connection:
        connection.sendall(b"".join(requests) + b"GET /docs HTTP/1.1\r\nconnection: close\r\n\r\n")
        content = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert content.count(b"HTTP/1.1 200 OK") == 7


def test_a_trailer_is_no_header_and_a_refused_write_is_not_acted_on(shop):
    def status(user, trailers):
        body = json.dumps({"events": [{"user_id": user, "item_id": "i1"}]}).encode()
        with shop.connect() as connection:
            connection.sendall(in_chunks(body, trailers, path=b"/v1/events"))
            return reply_on(connection)[0]

    assert status("trailing", b"sec-fetch-site: cross-site\r\n") == 200
    assert status("overlong", field(70_000)) == 431
    assert (shop.seen(user_id="trailing"), shop.seen(user_id="overlong")) == ({"i1"}, set())


def test_idle_connections_make_room_for_new_ones(strict):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(strict.connect()) for _ in range(40)]
        assert strict.ask()["items"]
        assert all(map(is_closed, idle[:20]))
        idle[-1].sendall(HEAD + BODY)
        assert reply_on(idle[-1])[0] == 200


def test_pipelined_requests_and_replies_with_no_body_all_arrive(shop):
    with shop.connect() as connection:
        last = b"HEAD /docs HTTP/1.1\r\n\r\nGET /health/live HTTP/1.1\r\nconnection: close\r\n\r\n"
        connection.sendall((HEAD + BODY) * 3 + last)
        content = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert content.count(b"HTTP/1.1 200 OK") == 5 and content.endswith(b'{"status":"live"}')


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http2_is_declined_and_its_body_is_read(shop, chunked):
    head, body = HEAD.replace(b"host", OFFER + b"host"), BODY
    if chunked:
        head = head.replace(b"content-length: %d" % len(BODY), b"transfer-encoding: chunked")
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
    with shop.connect() as connection:
        for first, rest in ((head + body, b""), (head + body[:7], body[7:]), (HEAD, BODY)):
            connection.sendall(first)
            shop.ask()
            connection.sendall(rest)
            assert reply_on(connection)[1]["source"] == "model"
        connection.sendall(b"GET /health/live HTTP/1.1\r\n" + OFFER + b"\r\n")
        assert reply_on(connection)[0] == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"GET /v1/items/a b/similar HTTP/1.1\r\n\r\n", 400), (HEAD[:-4] + b"000000\r\n\r\n{", 413)],
    ids=["a space in the path", "a body that will be too large"],
)
def test_a_hopeless_request_gets_its_problem_at_once(shop, sent, status):
    with shop.connect() as connection:
        connection.sendall(sent)
        assert reply_on(connection)[1]["status"] == status


def test_stopping_answers_every_request_that_has_begun(gateway, eventually):
    def refuses_connections():
        with contextlib.suppress(ConnectionError), started.connect():
            return False
        return True

    with gateway("--client-timeout", "60") as started, contextlib.ExitStack() as stack:
        request = HEAD + BODY
        cuts = {stack.enter_context(started.connect()): cut for cut in (10, -5, len(request)) * 5}
        idle = stack.enter_context(started.connect())
        eventually(lambda: started.metric("connections") >= 16)
        for connection, cut in cuts.items():
            connection.sendall(request[:cut])
        started.process.send_signal(signal.SIGTERM)
        eventually(refuses_connections)
        for connection, cut in cuts.items():
            connection.sendall(request[cut:])
            assert reply_on(connection)[0] == 200
        assert is_closed(idle) and started.process.wait(60) == 0


def test_large_bodies_are_bounded_together_and_leave_room_for_small_ones(gateway, eventually):
    head, large = HEAD.replace(b"%d" % len(BODY), b"%d" % (4 << 20)), BODY + b" " * (3 << 20)

    def status_of_a_large_one():
        return started.http.post("/v1/recommend", content=large).status_code

    def hold(count):
        for _ in range(count):
            stack.enter_context(started.connect()).sendall(head + b" " * ((4 << 20) - 1))

    with gateway("--client-timeout", "600") as started:
        with contextlib.ExitStack() as stack:
            hold(31)
            assert status_of_a_large_one() == 200
            # A held body that is still arriving may be refused in place of the one that asks.
            eventually(lambda: hold(1) or status_of_a_large_one() == 503)
            assert started.ask(history=["i1"])["source"] == "model"
        eventually(lambda: status_of_a_large_one() == 200)


def test_the_idle_limit_is_an_option(gateway):
    with gateway("--idle-timeout", "0.3") as started, started.connect() as connection:
        connection.sendall(HEAD + BODY)
        assert reply_on(connection)[0] == 200 and is_closed(connection)
