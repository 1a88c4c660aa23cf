"""A shop's first nights, then an erasure, then a look at every file that was written."""

import gzip
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile

import httpx
import polars as pl

import rankline
from rankline_training.recommender.run import Run

GONE, STAYS, SESSION = "customer-7x", "customer-8x", "visit-of-the-seventh"
KILLED_EXPORT = """
import os, sys, rankline
from rankline_training.export import publish
publish._move_in = lambda *_: os.kill(os.getpid(), 9)
rankline.export(sys.argv[1], sys.argv[2], quiet=True)
"""


def hashed(text, size):
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


def content(file):
    if file.suffix == ".parquet":
        return pl.read_parquet(file).write_csv().encode()
    return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()


def holding(folder, *texts):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {f for f in files if any(text.encode() in content(f) for text in texts)}


def test_an_erased_user_is_in_no_file_and_others_can_read_nobody_s(
    ring_log, serve, command, eventually, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log = ring_log(users=60, items=30).with_columns(
        pl.col("user").str.replace("u", "customer-") + "x"
    )
    runs, repository, shown = tmp_path / "runs", tmp_path / "models", tmp_path / "shown"
    where = "--repository", repository
    small = {"retrieval": {"epochs": 1, "width": 16, "max_length": 8}, "ranker": None}
    people = log.select("user").unique().with_columns(town=pl.col("user").str.len_bytes())
    rankline.train(log, runs / "shop", users=people, settings=small, quiet=True)
    rankline.export(runs / "shop", repository, quiet=True)

    def run(*arguments):
        ended = command(*arguments)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def report():
        return json.loads(run("variants", "report", *where, "--shown-log", shown, "--json"))

    with (
        serve(repository, "--engine", "local", "--shown-log", f"{shown}/") as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):

        def visit(item, **who):
            reply = http.post("/v1/recommend", json=who).json()
            event = {"item_id": item, "request_id": reply["request_id"], **who}
            http.post("/v1/events", json={"events": [event]}).raise_for_status()

        visit("i1", session_id=SESSION)
        visit("i2", user_id=STAYS)
        run("events", "dump", *where, "--out", tmp_path / "monday.csv")
        run("train", tmp_path / "monday.csv", "--warm-start", repository, "--out", runs / "monday")
        run("export", runs / "monday", *where, "--force")
        (today,) = shown.iterdir()
        with gzip.open(shown / "2020-01-01.jsonl.gz", "wb") as rotated, today.open("rb") as lines:
            shutil.copyfileobj(lines, rotated)
        (shown / "2020-01-01.jsonl.gz").chmod(0o640)
        today.unlink()
        visit("i3", user_id=GONE, session_id=SESSION)
        visit("i4", user_id=GONE)
        dump = tmp_path / "tuesday.parquet"
        run("events", "dump", *where, "--out", dump)
        run("train", dump, "--warm-start", repository, "--afresh", "--out", runs / "tuesday")
        run("export", runs / "tuesday", *where, "--force")
        run("train", dump, "--warm-start", runs / "shop", "--out", runs / "never-exported")
        run("predict", *where, "--out", tmp_path / "mailing.csv")
        eventually(lambda: http.get("/v1/releases").json()["serving"] == "3")
        eventually(lambda: "Release 1  removed" in run("releases", "prune", *where, "--keep", 1))
        killed = subprocess.run([sys.executable, "-c", KILLED_EXPORT, runs / "shop", repository])
        assert killed.returncode == -9

        traces = GONE, hashed(GONE, 8), hashed(SESSION, 16)
        personal = holding(tmp_path, *traces, STAYS) | set(tmp_path.rglob("requests.json"))
        homes = {path.relative_to(tmp_path).parts[0].split("-")[0] for path in personal}
        assert homes == {".models.staging", "models", "runs", "shown", "mailing.csv"} | {
            "monday.csv",
            dump.name,
        }
        personal |= {*tmp_path.rglob("*erased.json"), *tmp_path.rglob("user_codes.json")}
        assert [path for path in personal if path.stat().st_mode & 0o007] == []
        with_others = holding(tmp_path, STAYS) - set(tmp_path.glob(".models.staging*/*"))

        eventually(lambda: http.delete(f"/v1/users/{GONE}").status_code == 200)
        assert holding(tmp_path, *traces) == set()
        assert {path for path in with_others if "store" not in path.name} <= holding(
            tmp_path, STAYS
        )
        assert http.post("/v1/recommend", json={"user_id": GONE}).json()["source"] == "popular"
        visit("i5", user_id=STAYS)
        eventually(lambda: report()["lists_left_out"]["erased"] == 4)
        eventually(lambda: report()["variants"][0]["lists"] > 1)
        (live,) = report()["variants"]
        assert (live["users"], live["lists"], report()["lines_skipped"]) == (1, 2, 0)
        run("events", "dump", *where, "--out", dump)

    for folder in runs.iterdir():
        assert Run.open(folder).snapshot().find(STAYS).items.size
    run("train", dump, "--warm-start", repository, "--out", runs / "wednesday")
    run("export", runs / "wednesday", *where, "--force")
    run("export", runs / "shop", *where, "--no-promote")
    assert holding(tmp_path, *traces) == set()
    personal = holding(tmp_path, STAYS) | set(tmp_path.rglob("*erased.json"))
    assert [path for path in personal if path.stat().st_mode & 0o007] == []
    # Triton may run as any user.
    models = [*repository.glob("*/**/*"), *repository.glob("*/")]
    assert all(path.stat().st_mode & 0o004 for path in models if path.parent != repository)
    assert all(path.stat().st_mode & 0o001 for path in models if path.is_dir())
