import fcntl
import json
import os
from pathlib import Path

import pytest

from rankline_contract.errors import ConfigError
from rankline_server.experiments import impression_log
from rankline_server.experiments.impression_log import ImpressionLog, prepare_impression_log

DAY = 86_400


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(impression_log, "_PAUSE_SECONDS", 0.002)
    logs = []

    def started(path):
        dropped = []
        logs.append(ImpressionLog(path, {}, lambda: dropped.append(1)))
        logs[-1].dropped = dropped
        logs[-1].start()
        return logs[-1]

    yield started
    for log in logs:
        log.stop()


def ids_in(path):
    return [json.loads(text)["request_id"] for text in path.read_text().splitlines()]


def test_writers_share_a_file_and_lose_nothing_at_the_stop(start, line, tmp_path):
    logs = [start(tmp_path / "log") for _ in range(4)]
    for number in range(1_000):
        logs[number % 4].add(0, line(str(number), items=["x" * 9_000]))
    for log in logs:
        log.stop()
    assert sorted(map(int, ids_in(tmp_path / "log"))) == list(range(1_000))
    assert not (tmp_path / "log").stat().st_mode & 0o007


def test_a_folder_gets_a_file_a_day(start, line, tmp_path):
    log = start(prepare_impression_log(f"{tmp_path}/new/shown/"))
    for request_id, time in [("a", DAY - 0.001), ("b", DAY), ("c", DAY + 5)]:
        log.add(time, line(request_id, time=time))
    log.stop()
    assert ids_in(tmp_path / "new/shown/1970-01-01.jsonl") == ["a"]
    assert ids_in(tmp_path / "new/shown/1970-01-02.jsonl") == ["b", "c"]


def test_a_file_can_be_moved_and_a_torn_line_spoils_no_other(start, line, tmp_path, eventually):
    path, torn = tmp_path / "log", line("torn")[:50]
    path.write_bytes(torn)
    log = start(prepare_impression_log(str(path)))
    log.add(0, line("a"))
    eventually(lambda: path.read_bytes() == torn + b"\n" + line("a"))
    path.rename(tmp_path / "log.1")
    log.add(0, line("b"))
    log.stop()
    assert ids_in(path) == ["b"]


def test_a_failing_disk_is_counted_and_said_once(start, line, tmp_path, eventually, caplog):
    log = start(tmp_path / "gone" / "log")
    for count in (1, 2, 3):
        log.add(0, line("lost"))
        eventually(lambda count=count: len(log.dropped) == count)
    (tmp_path / "gone").mkdir()
    log.add(0, line("kept"))
    log.stop()
    assert ids_in(tmp_path / "gone" / "log") == ["kept"] and len(log.dropped) == 3
    assert caplog.messages == ["shown_log_failed"]


def test_a_stalled_disk_holds_up_nobody(start, line, tmp_path, monkeypatch):
    monkeypatch.setattr(impression_log, "_MOST_BYTES_WAITING", 10 * len(line("a")))
    with (tmp_path / "log").open("w") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        log = start(tmp_path / "log")
        for _ in range(500):
            log.add(0, line("a"))
        assert len(log.dropped) == 490
    log.stop()
    assert len(ids_in(tmp_path / "log")) == 10


@pytest.mark.parametrize(
    ("given", "cause"),
    [("", "empty"), ("no/log", "No such"), ("pipe", "ordinary"), ("events.csv", "something else")],
)
def test_an_unfit_path_is_refused_at_the_start(tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    Path("events.csv").write_text("user,item\n")
    with pytest.raises(ConfigError, match=cause):
        prepare_impression_log(given)
    assert Path("events.csv").read_text() == "user,item\n"


def test_a_folder_that_was_moved_away_is_made_again(start, line, tmp_path):
    log = start(folder := prepare_impression_log(f"{tmp_path}/shown/"))
    folder.rename(tmp_path / "last-test")
    log.add(0, line("a"))
    log.stop()
    assert ids_in(folder / "1970-01-01.jsonl") == ["a"]
