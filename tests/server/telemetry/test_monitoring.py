import asyncio
import fcntl
import gc
import json
import logging
import os
import re
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import Counter

from rankline_server.common.options import WorkerSetup
from rankline_server.supervisor.pool import WorkerPool
from rankline_server.telemetry import logs
from rankline_server.telemetry.metrics import METRICS, Meter, exposition


def test_counts_are_exact_across_workers_and_outlive_them(gateway, eventually):
    with gateway("--workers", "2", "--user-cache", "0") as started:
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


def test_the_series_of_old_releases_leave_the_disk_even_if_nobody_scrapes(tmp_path):
    pool = WorkerPool(WorkerSetup(tmp_path, tmp_path), None, 0, print)

    async def load_each():
        for release in "123456789":
            await pool.load(release, None)
            Meter(tmp_path, 0, release).series("request_seconds", "/").observe(0.003)
        await pool.keep_only(["2"])

    asyncio.run(load_each())
    assert {path.stem[-1] for path in tmp_path.iterdir()} == set("26789")
    text = exposition(tmp_path).decode()
    assert set(re.findall(r'release="(\d)"', text)) == set("26789")
    assert 'le="0.0025",release="2",route="/"} 0.0' in text
    assert 'le="0.005",release="2",route="/"} 1.0' in text


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.sampled_from([0, 0.0001, 0.005, 5, 6]) | st.floats(0, 10), min_size=1))
def test_gathered_times_give_the_library_s_own_histogram(tmp_path_factory, times):
    ours, theirs = folders = [tmp_path_factory.mktemp("metrics") for _ in range(2)]

    async def observe():
        gathering, direct = Meter(ours, 0, "1"), Meter(theirs, 0, "1")
        for seconds in times:
            gathering.time_stage("queue", seconds)
            direct.series("stage_seconds", "queue").observe(seconds)
        await asyncio.sleep(0)

    asyncio.run(observe())
    found, expected = (
        [float(line.split()[-1]) for line in exposition(f).splitlines() if b"queue" in line]
        for f in folders
    )
    assert found == pytest.approx(expected) and found[-1] == len(times)


def test_restarts_add_no_files_and_closed_releases_keep_none_open(tmp_path):
    for _ in range(3):
        Meter(tmp_path, 0, "1").series("fallbacks").inc()
        gc.collect()
    assert 'rankline_fallbacks_total{release="1"} 3.0' in exposition(tmp_path).decode()
    assert len(list(tmp_path.iterdir())) == 2
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_a_folder_that_cannot_be_written_stops_no_release_and_is_logged(tmp_path, caplog):
    Meter(tmp_path / "gone", 0, "1").series("requests", "/", "200").inc()
    assert "metrics will be missing" in caplog.text and all(
        line.startswith(b"#") for line in exposition(tmp_path / "gone").splitlines()
    )


def test_every_metric_is_documented():
    names = [name + "_total" * (kind is Counter) for name, (kind, _, _) in METRICS.items()]
    page = (Path(__file__).parents[3] / "docs/guides/monitoring.md").read_text()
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
    dropped = []
    with logs.JsonLog(lambda: dropped.append(1)).installed():
        for number in range(30_000):
            logs.log_event(logging.INFO, "test", number=number, detail="\ud800")
    assert len(dropped) > 9_000
    with open(reader) as lines:  # noqa: PTH123
        numbers = [json.loads(lines.readline())["number"] for _ in range(30_000 - len(dropped))]
    os.close(writer)
    assert numbers[:100] == list(range(100))


def test_other_libraries_warnings_become_lines_but_never_a_flood(tmp_path, monkeypatch, eventually):
    monkeypatch.setattr(logs, "time", SimpleNamespace(monotonic=lambda: 1))
    dropped, path = [], tmp_path / "log"
    with path.open("w") as file, logs.JsonLog(lambda: dropped.append(1)).installed():
        monkeypatch.setattr(logs, "_STANDARD_ERROR", file.fileno())
        for _ in range(25):
            logging.getLogger("asyncio").error("%s\n", "lost", exc_info=KeyError("cause"))
        eventually(lambda: path.read_text().count("\n") == 20)
    line = json.loads(path.read_text().splitlines()[0])
    assert list(line) == ["time", "level", "event", "detail", "trace", "worker"]
    assert (line["level"], line["event"], line["detail"]) == ("error", "server", "lost")
    assert "cause" in line["trace"] and len(dropped) == 5
