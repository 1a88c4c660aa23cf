import asyncio
import fcntl
import json
import os
import re
import time
from datetime import datetime
from functools import partial
from pathlib import Path

import pytest

from rankline_server.common.options import GatewayOptions
from rankline_server.http.runtime import Runtime
from rankline_server.loading.switching import Assignment, Releases
from rankline_server.telemetry import logs
from rankline_server.telemetry.ledger import Ledger, counts_file, prune_ledgers, read_ledgers
from rankline_server.telemetry.metrics import Meter, exposition


def test_counts_are_exact_across_workers_and_outlive_them(gateway, eventually):
    with gateway("--workers", "2") as started:
        eventually(lambda: started.metric("workers") == 2)
        for worker in started.workers():
            # The other one has to answer.
            worker.suspend()
            for _ in range(5):
                started.ask(history=["i1", "i2", "i3", "unknown"])
            # A request is counted just after its reply, and so before the next is read.
            started.http.get("/health/live")
            worker.kill()
            eventually(lambda worker=worker: not worker.is_running())
        route = {"route": "/v1/recommend", "release": "1"}
        assert started.metric("requests_total", status="200", **route) == 10
        assert started.metric("request_seconds_bucket", le="+Inf", **route) == 10
        assert started.metric("answers_total", source="model", **route) == 10
        assert (started.metric("unknown_items_total"), started.metric("item_ids_total")) == (10, 40)
        for stage in ("parse", "queue", "retrieve", "rank"):
            assert started.metric("stage_seconds_count", stage=stage) == 10
        created = started.http.get("/v1/releases").json()["releases"][0]["created"]
        age = time.time() - datetime.fromisoformat(created).timestamp()
        assert started.metric("release_age_seconds", release="1") == pytest.approx(age, abs=120)
        eventually(
            lambda: started.metric("worker_restarts_total") == started.metric("workers") == 2
        )


def test_no_label_comes_from_a_request(shop):
    for path in ("/v1/items/private/similar", "/private"):
        assert shop.http.get(path).status_code == 404
    assert shop.metric("requests_total", route="other", status="404")
    assert "private" not in shop.http.get("/metrics").text


def test_the_series_of_old_releases_are_dropped(tmp_path):
    for release in "123456789":
        Meter(Ledger(counts_file(tmp_path, release)), release).succeeded("/", 0.003)
    prune_ledgers(tmp_path, "2")
    text = exposition(read_ledgers(tmp_path)).decode()
    assert set(re.findall(r'release="(\d)"', text)) == set("26789")
    assert 'le="0.0025",release="2",route="/"} 0.0' in text
    assert 'le="0.005",release="2",route="/"} 1.0' in text


def test_old_counts_leave_the_disk_even_if_nobody_scrapes(unpack, tmp_path):
    for release in "56789":
        Ledger(counts_file(tmp_path, release))
    options = GatewayOptions(metrics_folder=tmp_path)
    runtime = Runtime(partial(Releases, Assignment(unpack())), options)

    async def load_once_more():
        async with runtime.running():
            runtime._prepare(runtime.served.release, runtime.served.engine)

    asyncio.run(load_once_more())
    assert {path.stem[-1] for path in tmp_path.glob("*.counts")} == set("7891")


def test_every_metric_is_documented():
    names = re.findall(r"# TYPE rankline_(\w+)", exposition([]).decode())
    page = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    assert len(names) > 20 and [name for name in names if f"`{name}`" not in page] == []


def test_a_problem_is_logged_as_json_with_its_ids_and_none_of_its_data(shop, eventually):
    def logged():
        headers = {"x-request-id": 'from "the" proxy'}
        reply = shop.http.post("/v1/recommend", json={"time": "my birthday"}, headers=headers)
        ids.append(reply.json()["request_id"])
        lines = shop.log.read_text().splitlines()
        return [line for line in lines if any(request_id in line for request_id in ids)]

    ids = []
    line = json.loads(eventually(logged)[0])
    assert (line["level"], line["route"], line["status"]) == ("warning", "/v1/recommend", 422)
    assert (
        line["client_request_id"] == 'from "the" proxy' and "birthday" not in shop.log.read_text()
    )


@pytest.mark.skipif(not hasattr(fcntl, "F_SETPIPE_SZ"), reason="Linux sets a pipe's size")
def test_a_full_pipe_drops_lines_and_blocks_nothing(monkeypatch):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    monkeypatch.setattr(logs, "_STANDARD_ERROR", writer)
    log = logs.Log()
    log.start()
    for number in range(30_000):
        log.write("info", "test", {"number": number, "detail": "\ud800"})
    log.stop()
    assert log.dropped > 9_000
    with open(reader) as lines:  # noqa: PTH123
        numbers = [json.loads(lines.readline())["number"] for _ in range(30_000 - log.dropped)]
    os.close(writer)
    assert numbers[:100] == list(range(100))
