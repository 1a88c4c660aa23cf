"""Runs the shell blocks of docs/tutorial.md as they are written, but on a free port."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rankline_server.common.ports import free_port

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.fixture
def shell(tmp_path, monkeypatch, program):
    program("curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "localhost")

    def run(block):
        ended = subprocess.run(["sh", "-ec", block], capture_output=True, text=True, timeout=300)
        assert ended.returncode == 0, f"{block}\n{ended.stderr}"
        return ended.stdout

    return run


def test_the_tutorial_does_what_it_says(shell, eventually, tmp_path):
    text = PAGE.read_text().replace("8080", str(free_port()))
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    sample, train, export, serve, ask, post, retrain, ask_new, roll_back, ask_old, resume = blocks

    read = shell(sample)
    for role, column in (("User", "CustomerID"), ("Item", "StockCode"), ("Time", "InvoiceDate")):
        assert re.search(rf"{role} column +{column}", read)
    table = shell(train)
    assert "Test: last-basket" in table and "buy-again" in table
    served = re.search(r"^ +(\S+) .* served$", table, re.MULTILINE)[1]
    source = "model" if served in ("ranker", "retrieval") else served
    report = Path("runs/first/report.html").read_text()
    assert "no clear difference" in report and "Retrieval was still improving" in report
    assert "Published release 1, now live" in shell(export)

    log = tmp_path / "serve.log"
    with log.open("w") as file:
        server = subprocess.Popen(["sh", "-c", f"exec {serve}"], stdout=file, stderr=file)
    try:
        eventually(lambda: server.poll() is not None or "Serving release 1" in log.read_text())
        assert server.poll() is None, log.read_text()
        reply = json.loads(shell(ask))
        assert (len(reply["items"]), reply["release"], reply["source"]) == (3, "1", source)

        replies = shell(post)
        stored, end = json.JSONDecoder().raw_decode(replies)
        assert (stored["accepted"], stored["unknown_items"]) == (2, [])
        reply = json.loads(replies[end:])
        shown = {item["id"] for item in reply["items"]}
        assert reply["source"] == source and len(shown - {"22423", "22699"}) == 3

        retrained = shell(retrain)
        assert "Wrote 2 event" in retrained and "Published release 2, now live" in retrained
        eventually(lambda: json.loads(shell(ask_new)).get("release") == "2")
        assert re.search(r"^ +1 .* live", shell(roll_back), re.MULTILINE)
        eventually(lambda: json.loads(shell(ask_old)).get("release") == "1")
        assert "pin is lifted" in shell(resume)
    finally:
        server.terminate()
        server.wait(60)


def test_the_sample_overwrites_nothing_and_takes_no_training_option(command, tmp_path):
    (tmp_path / "items.csv").write_text("mine")
    ended = command("demo", "--sample", tmp_path)
    assert ended.returncode == 2 and "items.csv exists already" in ended.stderr
    assert command("demo", "--sample", tmp_path / "other", "--serve").returncode == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"items.csv": "mine"}
