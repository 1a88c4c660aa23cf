"""An event counts once however it is retried, and two equal events count twice."""

import asyncio
import dataclasses
import pickle
import threading

import pytest

from rankline_client import ApiError, AsyncClient, Client, Event
from rankline_contract.errors import ConfigError, ServingError

HANG_UP, BUSY = None, (503, {"title": "Busy"})


@pytest.fixture
def gateway(server):
    """Stores by id, as the real one does, and then loses the reply as `faults` says."""
    server.stored, server.faults = [], []

    def answer(_, body):
        ids = [event.get("event_id", object()) for event in body["events"]]
        new = [id_ for id_ in dict.fromkeys(ids) if id_ not in server.stored]
        server.stored += new
        if server.faults:
            fault = server.faults.pop(0)
            return fault() if callable(fault) else fault
        counts = {"accepted": len(new), "duplicates": len(ids) - len(new)}
        return 200, counts | {"unknown_items": [], "unknown_types": []}

    server.answer = answer
    return server


@pytest.fixture(params=["blocking", "asyncio"])
def add(request, gateway):
    """Each call opens a client of its own."""

    def blocking(events, **options):
        with Client(gateway.url, **options) as client:
            return client.add_events(events)

    async def awaiting(events, **options):
        async with AsyncClient(gateway.url, **options) as client:
            return await client.add_events(events)

    if request.param == "blocking":
        return blocking
    return lambda events, **options: asyncio.run(awaiting(events, **options))


@pytest.fixture
def fail(gateway, add):
    def once(events):
        gateway.faults.append(HANG_UP)
        with pytest.raises(ServingError):
            add(events, retries=0)

    return once


def view():
    return Event("a", type="view", user_id="u")


@pytest.mark.parametrize("fault", [HANG_UP, BUSY])
def test_the_client_retries_a_lost_reply(gateway, add, fault):
    gateway.faults = [fault]
    add(view() for _ in range(2))
    assert (len(gateway.seen), len(gateway.stored)) == (2, 2)


def test_a_refusal_is_not_retried_and_retries_end(gateway, add):
    gateway.faults = [(422, {}), BUSY, BUSY]
    for status, calls in ((422, 1), (503, 3)):
        with pytest.raises(ApiError) as caught:
            add([view()], retries=1)
        assert (caught.value.status, len(gateway.seen)) == (status, calls)
    with pytest.raises(ConfigError, match="retries"):
        add([], retries=-1)


def test_the_same_objects_count_once_even_from_a_queue(gateway, add):
    events = [view(), view()]
    queued = pickle.dumps(events)
    assert add(events).accepted == 2
    assert add(events[::-1]).duplicates == add(pickle.loads(queued)).duplicates == 2


def test_equal_events_stay_apart(gateway, add):
    event = view()
    add([event, event, view()])
    add([view(), dataclasses.replace(event), Event(**dataclasses.asdict(event))])
    assert len(gateway.stored) == 6


def test_a_retry_that_builds_its_events_anew_counts_once(gateway, add, fail):
    fail([view(), view()])
    fail([view()] * 2)
    assert add([view(), Event("b", user_id="u"), view()]).duplicates == 2
    assert add([view()]).accepted == 1
    assert len(gateway.stored) == 4


def test_an_equal_event_between_a_failure_and_its_retry_is_not_lost(gateway, add, fail):
    fail(kept := [view()])
    add([view()])
    add(kept)
    add(kept)
    assert len(gateway.stored) == 2


def test_a_failure_is_forgotten_in_time(gateway, add, fail, monkeypatch):
    fail([view()])
    monkeypatch.setattr("rankline_client.protocol.event_ids.RETRY_SECONDS", 0)
    assert add([view()]).accepted == 1


def test_a_retry_after_the_callers_own_time_limit_counts_once(gateway):
    arrived, released = threading.Event(), threading.Event()
    gateway.faults = [lambda: arrived.set() or (released.wait(30) and None)]

    async def cancel_and_retry():
        async with AsyncClient(gateway.url) as client:
            task = asyncio.ensure_future(client.add_events([view()]))
            await asyncio.to_thread(arrived.wait, 30)
            task.cancel()
            await asyncio.wait([task])
            released.set()
            await client.add_events([view()])

    asyncio.run(cancel_and_retry())
    assert (len(gateway.seen), len(gateway.stored)) == (2, 1)


@pytest.mark.parametrize("fault", [HANG_UP, BUSY])
def test_reads_and_idempotent_writes_are_retried(server, fault):
    answers = [fault, (200, server.listing(["a"], scores=[], serving="3"))] * 4
    server.answer = lambda *_: answers.pop(0)
    with Client(server.url) as client:
        assert client.recommend("u").ids == client.together("i").ids == ["a"]
        assert (client.score([]).scores, client.releases()["serving"]) == ((), "3")
    assert not answers


def test_a_read_is_not_retried_after_its_timeout_or_a_refusal(server):
    released = threading.Event()
    server.answer = lambda *_: released.wait(30) and None
    with Client(server.url, timeout=0.2) as client, pytest.raises(ServingError, match="in time"):
        client.recommend("u")
    released.set()
    server.answer = lambda *_: (422, {"title": "No"})
    with Client(server.url) as client, pytest.raises(ApiError):
        client.recommend("u")
    assert len(server.seen) <= 2
