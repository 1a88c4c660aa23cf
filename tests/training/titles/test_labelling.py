"""`rankline label`, against a teacher of our own on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest

import rankline
from rankline_training.titles import teacher as teaching


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            server.seen.append((self.path, self.headers["authorization"], body))
            fault = server.fault(len(server.seen))
        if fault == "hang up":
            return
        asked = json.loads(body["messages"][-1]["content"])
        if "item" in asked:
            answer = {"title": f"{asked['profile']} {asked['item']['title']}{server.extra(asked)}"}
        else:
            answer = {"profile": asked["history"][-1].split()[0]}
        text = (
            "Sorry."
            if fault == "chat"
            else f"<think>{{}}</think>```json\n{json.dumps(answer)}\n```"
        )
        content = json.dumps({"choices": [{"message": {"content": text}}]}).encode()
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("retry-after", "0")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def teacher(monkeypatch):
    monkeypatch.setattr(teaching, "_FIRST_PAUSE", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lock = [], threading.Lock()
        server.fault, server.extra = lambda call: None, lambda asked: ""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def repository(shop_run):
    rankline.export(shop_run, shop_run.parent / "repository", quiet=True)
    return shop_run.parent / "repository"


@pytest.fixture
def label(teacher, repository, command, tmp_path):
    def run(*options, out="labels.parquet"):
        url = f"http://127.0.0.1:{teacher.server_port}/v1/"
        where = "--repository", repository, "--out", tmp_path / out
        return command("label", *where, "--url", url, "--model", "big", "--users", 40, *options)

    return run


def test_labels_survive_passing_faults_and_train_a_model(
    label, teacher, train_titles, tmp_path, monkeypatch
):
    monkeypatch.setenv("RANKLINE_TEACHER_KEY", "secret")
    teacher.fault = {3: 429, 9: 503, 20: "hang up", 30: "chat"}.get
    teacher.extra = lambda asked: " organic" * ("oak" in asked["item"]["title"])
    done, rows = label(), pl.read_parquet(tmp_path / "labels.parquet")
    assert done.returncode == 0 and f"Left out {40 - len(rows)} titles: a claim" in done.stderr
    for row in rows.iter_rows(named=True):
        assert row["response"] == f"{row['item_id_list'][-1].split('-')[0]} {row['original_title']}"
    assert {call[:2] for call in teacher.seen} == {("/v1/chat/completions", "Bearer secret")}
    assert not any(f'"{user}' in str(teacher.seen) for user in rows["user_id"])
    assert not (tmp_path / "labels.parquet").stat().st_mode & 0o007
    settings = {"epochs": 1, "user_epochs": 0}
    run = train_titles(tmp_path / "run", settings, tmp_path / "labels.parquet")
    assert rankline.evaluate(run)["rows"] == round(len(rows) / 10)


def test_an_outage_loses_nothing_and_resuming_asks_only_for_the_rest(label, teacher, tmp_path):
    teacher.fault = lambda call: 500 if call > 30 else None
    stopped = label("--parallel", 1)
    assert stopped.returncode == 2 and "--resume" in stopped.stderr
    assert len(pl.read_parquet(tmp_path / "labels.parquet")) == 15
    assert "exists" in label().stderr
    teacher.fault, teacher.seen = lambda call: None, []
    assert label("--resume").returncode == 0 and len(teacher.seen) == 50
    assert label(out="whole.parquet").returncode == 0
    assert pl.read_parquet(tmp_path / "labels.parquet").equals(
        pl.read_parquet(tmp_path / "whole.parquet")
    )


def test_a_refusal_is_not_retried_and_leaves_no_file(label, teacher, tmp_path):
    teacher.fault = lambda call: 401
    done = label("--parallel", 1)
    assert done.returncode == 2 and "answered 401" in done.stderr and len(teacher.seen) <= 2
    assert not list(tmp_path.iterdir())
    assert ".parquet" in label(out="labels.csv").stderr


def test_an_erasure_reaches_the_labels(label, repository, tmp_path):
    label()
    users = pl.read_parquet(tmp_path / "labels.parquet")["user_id"].to_list()
    assert rankline.erase(users=users[3], repository=repository) == []
    assert (
        pl.read_parquet(tmp_path / "labels.parquet")["user_id"].to_list() == users[:3] + users[4:]
    )
