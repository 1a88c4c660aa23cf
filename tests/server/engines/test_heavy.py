"""Heavy requests take turns. `benchmarks.heavy_caller` measures what that saves the others."""

import asyncio
import contextlib
import http.client
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import pytest

from rankline_server.engines import heavy
from rankline_server.engines.heavy import Lane
from rankline_server.engines.shedding import LoadShedder, Overloaded

LONG = [f"i{number % 20}" for number in range(4_000)]
HEAVY = {
    "k": {"history": ["i1"], "k": 1_000},
    "history": {"history": LONG},
    "filter": {"history": ["i1"], "filter": {"size": {"not": list(range(4_000))}}},
    "stored events": {"user_id": "long", "time": 4_000_000_000},
}


@pytest.fixture(scope="module")
def logging(gateway):
    with gateway("--log", "all") as started:
        started.put({"id": "i1", "attributes": {"size": -1}}).raise_for_status()
        started.post(*({"user_id": "long", "item_id": id_} for id_ in LONG)).raise_for_status()
        yield started


@pytest.mark.parametrize("kind", HEAVY)
def test_a_light_request_passes_the_heavy_ones_before_it(logging, eventually, kind):
    """The worker is paused while they pile up. Its log has them in the order of their replies."""
    bodies = [HEAVY[kind]] * 12 + [{"history": ["i1"]}]
    expected, (worker,) = logging.ask(**HEAVY[kind])["items"], logging.workers()
    with contextlib.ExitStack() as stack:
        connections = [http.client.HTTPConnection("127.0.0.1", logging.port, 60) for _ in bodies]
        for connection in connections:
            stack.callback(connection.close)
            connection.request("GET", "/health/live")
            connection.getresponse().read()
        worker.suspend()
        try:
            for connection, body in zip(connections, bodies, strict=True):
                connection.request("POST", "/v1/recommend", json.dumps(body))
        finally:
            worker.resume()
        *heavies, light = (json.load(connection.getresponse()) for connection in connections)
    for reply in heavies:
        assert [item["id"] for item in reply["items"]] == [item["id"] for item in expected]
    ids = [reply["request_id"] for reply in (*heavies, light)]
    eventually(lambda: all(id_ in logging.log.read_text() for id_ in ids))
    assert sorted(ids, key=logging.log.read_text().index).index(light["request_id"]) < 6


def test_every_route_weighs_its_requests_and_a_long_history_is_ordinary(logging):
    def is_heavy(method, route, **sent):
        before = logging.metric("heavy_requests_total")
        logging.http.request(method, f"/v1/{route}", **sent).raise_for_status()
        return logging.metric("heavy_requests_total") > before

    event = {"item_id": "i1", "time": "2011-12-09T12:50:00Z", "type": "purchase"}
    assert not is_heavy("POST", "recommend", json={"history": [event] * 1_000, "k": 100})
    assert is_heavy("POST", "retrieve", json={"exclude": ["x" * 1_000] * 200})
    assert is_heavy("POST", "retrieve", json={"k": 800, "attributes": True})
    assert is_heavy("POST", "rank", json={"candidates": LONG[:1_000]})
    assert is_heavy("GET", "items/i1/similar", params={"exclude": LONG})
    assert is_heavy("POST", "events", json={"events": [event | {"user_id": "many"}] * 1_000})
    assert is_heavy("PUT", "items", json={"items": [{"id": "x", "available": True}] * 2_000})


def test_reads_are_answered_in_the_middle_of_the_largest_change_of_items(gateway):
    ids = ["i1", *(f"new{number}" for number in range(9_998)), "i2"]
    items = [{"id": id_, "attributes": {f"a{n}": n for n in range(10)}} for id_ in ids]

    def changed():
        ranked = shop.ask("rank", candidates=["i1", "i2"], attributes=True)["items"]
        return frozenset(item["id"] for item in ranked if "a9" in item["attributes"])

    with gateway() as shop, ThreadPoolExecutor() as pool:
        putting, seen = pool.submit(shop.put, *items), set()
        while not putting.done():
            seen.add(changed())
        assert putting.result().status_code == 200 and changed() == {"i1", "i2"}
    assert {"i1"} in seen


def in_a_lane(scenario, busy=True, deadline=60.0):
    """With `busy`, ordinary requests never stop."""

    async def run():
        shedder = LoadShedder(1, deadline)
        await scenario(Lane(shedder, monotonic if busy else lambda: -math.inf), shedder)

    asyncio.run(run())


async def settled(*tasks):
    for _ in range(10):
        await asyncio.sleep(0)
    return [task.done() for task in tasks]


def test_the_lane_rests_in_proportion_but_only_beside_ordinary_requests(monkeypatch):
    rests = []

    async def beside(lane, _):
        monkeypatch.setattr(
            asyncio.get_running_loop(), "call_later", lambda rest, _: rests.append(rest)
        )
        for seconds in (0.001, 0.102, 60):
            await lane.enter(1)
            lane.leave(seconds)
        assert await lane.run(threading.get_ident) != threading.get_ident()

    async def resting(lane, _):
        monkeypatch.setattr(heavy, "LONGEST_REST", 60)
        await lane.enter(1)
        second = asyncio.create_task(lane.enter(1))
        assert await settled(second) == [False]
        lane.leave(60)
        assert await settled(second) == [False]

    async def alone(lane, _):
        turns = [asyncio.create_task(lane.enter(1)) for _ in range(3)]
        assert await settled(*turns) == [True, True, False]
        lane.leave(60)
        assert await settled(*turns) == [True, True, True]
        assert await lane.run(threading.get_ident) == threading.get_ident()

    in_a_lane(beside)
    assert rests == pytest.approx([0, 0.4, 2])
    in_a_lane(resting)
    in_a_lane(alone, busy=False)


def test_a_lighter_request_passes_only_those_that_came_lately(monkeypatch):
    async def scenario(lane, _):
        async def turn(name, values):
            await lane.enter(values)
            order.append(name)
            lane.leave(0)

        order = []
        await lane.enter(1)
        early = [asyncio.create_task(turn(*t)) for t in (("heaviest", 10**6), ("lighter", 4_000))]
        await settled()
        monkeypatch.setattr(heavy, "monotonic", lambda: monotonic() + 30)
        late = asyncio.create_task(turn("late", 4_000))
        await settled()
        lane.leave(0)
        await asyncio.gather(*early, late)
        assert order == ["lighter", "heaviest", "late"]

    in_a_lane(scenario)


def test_those_that_wait_fill_no_queue_and_leave_no_trace():
    async def scenario(lane, shedder):
        await lane.enter(1)
        shedder.inside = count = heavy.LONGEST_LINE + 1
        turns = [asyncio.create_task(lane.enter(1)) for _ in range(count)]
        await asyncio.sleep(0)
        assert (shedder.inside, lane.waiting) == (1, heavy.LONGEST_LINE)
        turns[0].cancel()
        cancelled, *late, refused = await asyncio.gather(*turns, return_exceptions=True)
        assert isinstance(cancelled, asyncio.CancelledError) and "too many" in str(refused)
        assert all(isinstance(error, Overloaded) and "deadline" in str(error) for error in late)
        assert (shedder.inside, lane.waiting) == (count, 0)

    in_a_lane(scenario, deadline=0.05)
