"""No hang, no 500, no lost event, and recovery without help."""

import contextlib
import itertools
import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
from redis import Redis


def assert_refused(reply):
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1"), reply.text


def test_when_redis_is_down_or_frozen_reads_degrade_and_writes_are_refused(
    gateway, start_redis, eventually
):
    redis, event = start_redis(), {"user_id": "new", "item_id": "i1", "event_id": "once"}
    with gateway("--store", redis.url) as started:
        logged = started.ask(user_id="u1")
        started.post(event).raise_for_status()
        changes = {"id": "i4", "available": False}, {"id": "i6", "attributes": {"sale": True}}
        started.put(*changes).raise_for_status()
        started.http.delete("/v1/users/u2").raise_for_status()
        freeze, thaw = (
            lambda number=number: redis.process.send_signal(number)
            for number in (signal.SIGSTOP, signal.SIGCONT)
        )
        for harm, mend in ((redis.kill, redis.start), (freeze, thaw)):
            harm()
            reply = started.ask(user_id="u1")
            assert (reply["source"], reply["degraded"]) == (logged["source"], ["events"])
            assert "degraded" not in started.ask(history=["i1"])
            assert started.seen(user_id="u2") == {"i4"}
            assert_refused(started.post(event))
            eventually(
                lambda: started.http.get("/health/ready").json().get("degraded") == ["events"]
            )
            assert started.metric("store_up") == 0
            mend()
            eventually(lambda: "degraded" not in started.ask(user_id="u1"))
            assert started.post(event).json()["duplicates"] == 1
            assert started.seen(user_id="new") == {"i1", "i4"}

        # A worker that starts during an outage cannot know the item changes, and says so.
        redis.kill()
        assert_refused(started.put({"id": "i5", "available": False}))
        assert_refused(started.http.delete("/v1/users/u3"))
        started.workers()[0].kill()
        reply = started.ask(user_id="u2")
        assert (reply["source"], reply["degraded"]) == ("popular", ["events", "item_changes"])
        on_sale = {"filter": {"sale": [True]}}
        assert_refused(started.http.post("/v1/recommend", json=on_sale))
        redis.start()
        eventually(lambda: "degraded" not in started.ask())
        assert started.seen() == {"i4"} and started.ids(**on_sale) == ["i6"]


def test_a_full_redis_shows_in_the_gauge_and_still_serves_and_erases(
    gateway, start_redis, eventually
):
    server, event = start_redis(), {"user_id": "new", "item_id": "i1"}
    with gateway("--store", server.url) as started, Redis.from_url(server.url) as client:
        started.post(event).raise_for_status()
        client.config_set("maxmemory", 1)
        eventually(lambda: started.metric("store_up") == 0)
        assert started.http.get("/health/ready").json()["degraded"] == ["writes"]
        assert_refused(started.post(event))
        assert started.seen(user_id="new") == {"i1"}
        eventually(lambda: started.http.delete("/v1/users/new").status_code == 200)
        assert started.seen(user_id="new") == set()
        client.config_set("maxmemory", 0)
        eventually(lambda: started.metric("store_up") == 1)


def test_while_sqlite_is_locked_reads_go_on_and_writes_are_refused(shop, eventually):
    event = {"user_id": "patient", "item_id": "i1"}
    shop.post(event | {"item_id": "i2"})

    def reads_during_a_write():
        with ThreadPoolExecutor(1) as thread:
            write, reads = thread.submit(shop.post, event), 0
            while not write.done():
                assert shop.seen(user_id="patient") == {"i2"}
                reads += 1
        assert_refused(write.result())
        return reads

    with contextlib.closing(
        sqlite3.connect(shop.repository / "store.sqlite", timeout=60)
    ) as database:
        database.execute("BEGIN EXCLUSIVE")
        eventually(lambda: reads_during_a_write() > 2)
    shop.post(event).raise_for_status()
    assert shop.seen(user_id="patient") == {"i1", "i2"}


def test_on_a_full_disk_writes_are_refused_until_there_is_room(gateway, eventually):
    with gateway() as started:
        started.post({"user_id": "new", "item_id": "i1"}).raise_for_status()
        (worker,) = started.workers()
        usual = worker.rlimit(resource.RLIMIT_FSIZE)
        worker.rlimit(resource.RLIMIT_FSIZE, (1, usual[1]))
        assert_refused(started.post({"user_id": "new", "item_id": "i2"}))
        assert_refused(started.put({"id": "i4", "available": False}))
        assert_refused(started.http.delete("/v1/users/new"))
        assert started.seen(user_id="new") == {"i1"}
        assert started.metric("requests_total", status="503") == 3
        eventually(lambda: started.metric("store_up") == 0)
        worker.rlimit(resource.RLIMIT_FSIZE, usual)
        eventually(lambda: started.metric("store_up") == 1)
        started.post({"user_id": "new", "item_id": "i3"}).raise_for_status()
        assert started.seen(user_id="new") == {"i1", "i3"}


def test_no_acknowledged_event_is_lost_when_the_gateway_is_killed(
    gateway, store_address, eventually
):
    acknowledged, numbers = [], itertools.count()

    def write(started):
        with contextlib.suppress(httpx.TransportError):
            while (number := next(numbers)) < 20_000:
                events = [
                    {"user_id": number, "item_id": f"i{n}", "event_id": f"{number}-{n}"}
                    for n in (1, 2)
                ]
                started.post(*events).raise_for_status()
                acknowledged.append(number)

    options = "--store", store_address
    with gateway(*options, "--workers", "2") as started, ThreadPoolExecutor(6) as threads:
        writers = [threads.submit(write, started) for _ in range(6)]
        eventually(lambda: len(acknowledged) > 60)
        for process in (started.process, *started.workers()):
            process.kill()
        for writer in writers:
            writer.result()
    with gateway(*options) as started:
        for number in range(next(numbers)):
            seen = started.seen(user_id=number)
            # A write that was cut off is whole or absent.
            assert seen == {"i1", "i2"} or (not seen and number not in acknowledged)
