"""Runs the walk-through of docs/guides/data.md from the page's own text."""

import re
import shlex
from pathlib import Path

import numpy as np

import rankline

PAGE = Path(__file__).parents[4] / "docs" / "guides" / "data.md"


def blocks_by_language():
    section = PAGE.read_text().split("## From a CSV to a served release\n")[1].split("\n## ")[0]
    blocks = re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)
    assert [language for language, _ in blocks] == ["csv", "console", "sh"]
    return re.search(r"Save this as `(.+?)`", section)[1], *(text for _, text in blocks)


def arguments(line):
    program, *rest = shlex.split(line.removeprefix("$ "))
    assert program == "rankline"
    return rest


def rest_of_the_log():
    """More rows like the page's: customers who buy B1, B2, B3 and so on, a day apart."""
    random = np.random.default_rng(0)
    return "".join(
        f"{customer}.0;B{(first + day) % 30};{13 + day}.02.2024 09:10;1\n"
        for customer, first in enumerate(random.integers(30, size=60), start=12000)
        for day in range(7)
    )


def test_a_users_csv_becomes_a_served_release(command, serve, tmp_path, monkeypatch):
    name, sample, console, script = blocks_by_language()
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(sample)
    typed, printed = console.split("\n", 1)
    shown = command(*arguments(typed))
    assert (shown.returncode, shown.stdout.split()) == (0, printed.split())

    Path(name).write_text(sample + rest_of_the_log())
    *steps, serving = map(arguments, script.splitlines())
    for step in steps:
        result = command(*step)
        assert result.returncode == 0, result.stderr
    # The fixture adds only free ports.
    assert serving[:2] == ["serve", "--repository"]
    with serve(*serving[2:]) as server, rankline.Client(server.url) as client:
        assert client.recommend(history=["B3", "B4"]).ids[0] == "B5"
        reply = client.recommend("17850")
        assert reply.source == "model" and len(reply.ids) == 10
        assert client.recommend(history=["007", "7"]).unknown_items == ("7",)
