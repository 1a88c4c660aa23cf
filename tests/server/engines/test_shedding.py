import asyncio
import contextlib
import http.client
import json
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from rankline_contract.errors import ServingError
from rankline_server.engines.batcher import RequestBatcher
from rankline_server.engines.shedding import ALWAYS_ROOM_FOR, LoadShedder, Overloaded


def test_a_backlog_in_the_sockets_is_refused_before_parsing(gateway):
    """The worker is paused, as a long batch would hold it, while the requests pile up."""
    with gateway("--max-wait", "0.001") as started, contextlib.ExitStack() as s:
        started.ask(history=["i1"])
        (worker,) = started.workers()
        connections = [
            http.client.HTTPConnection("127.0.0.1", started.port, 60) for _ in range(150)
        ]
        worker.suspend()
        try:
            for place, connection in enumerate(connections):
                s.callback(connection.close)
                body = b'{"history": ["i1"]}' if place < 100 else b"not JSON"
                connection.request("POST", "/v1/recommend", body)
        finally:
            worker.resume()
        replies = [connection.getresponse() for connection in connections]
        good, bad = (Counter(r.status for r in part) for part in (replies[:100], replies[100:]))
        assert set(good) == {200, 503} and good[200] >= ALWAYS_ROOM_FOR and bad[503]
        refused = [reply for reply in replies if reply.status == 503]
        assert {reply.headers["retry-after"] for reply in refused} == {"1"}
        assert started.metric("shed_total") == len(refused)
        assert started.ask(history=["i1"])["source"] == "model"


def outcomes(run, jobs, healthy=True, waited=0.0):
    async def submit_all():
        engine = SimpleNamespace(parallel_batches=2, healthy=healthy)
        batcher = RequestBatcher(run, engine, LoadShedder(1, 60), lambda _: None)
        futures = [batcher.submit((job, time.monotonic() - waited)) for job in jobs]
        return await asyncio.gather(*futures, return_exceptions=True)

    return asyncio.run(submit_all())


@pytest.mark.parametrize("error", [IndexError("bad"), ServingError("Triton refused the batch")])
def test_one_bad_job_never_fails_its_batch_mates(error):
    async def run(jobs):
        if "bad" in jobs:
            raise error
        return [job.upper() for job in jobs]

    assert outcomes(run, ["a", "bad", "b"]) == ["A", error, "B"]


def test_a_dead_engine_is_not_tried_for_each_job_and_a_late_job_is_not_run():
    calls = []

    async def run(jobs):
        calls.append(jobs)
        raise ServingError("down")

    assert {str(error) for error in outcomes(run, "abc", healthy=False)} == {"down"}
    assert {type(error) for error in outcomes(run, "abc", waited=61)} == {Overloaded}
    assert calls == [list("abc")]


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_when_the_local_engine_fails_popular_items_follow_the_same_rules(in_process, unpack, fault):
    rules = {"history": ["i19"], "exclude": ["i1"], "k": 20}

    async def ask():
        async with in_process(unpack()) as (app, client):
            engine = app.runtime.releases.current.engine
            sound = engine.call

            def broken(stage, inputs):
                assert fault == "nan"
                outputs = sound(stage, inputs)
                return outputs | {"scores": outputs["scores"] * np.nan}

            engine.call = broken
            routes = [await client.post(f"/v1/{r}", json=rules) for r in ("recommend", "retrieve")]
            return *routes, await client.get("/metrics")

    recommended, retrieved, metrics = asyncio.run(ask())
    reply = json.loads(recommended.text, parse_constant=pytest.fail)
    assert reply["source"] == "popular" and None not in [item["score"] for item in reply["items"]]
    assert {item["id"] for item in reply["items"]} == {f"i{n}" for n in (0, *range(2, 19))}
    assert (reply["degraded"], retrieved.status_code) == (["model"], 503)
    assert 'rankline_fallbacks_total{release="1"} 1.0' in metrics.text
