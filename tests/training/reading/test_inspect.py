import dataclasses
import inspect as signatures
import json
import re
from pathlib import Path

import polars as pl
import typer
from typer.testing import CliRunner

from rankline.commands.inspect import inspect
from rankline_training.reading import Columns


def run(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_json_output(save):
    path = save("who,sku,ts,kind\n1,a,1706700000,buy\n1,b,1706700060,cart\n2,a,1706700000,view\n")
    flags = "--json --user-column who --event-column kind --keep-event buy --keep-event cart"
    assert json.loads(run(path, *flags.split())) == {
        "kind": "events",
        "export": None,
        "encoding": "utf-8",
        "rows": 2,
        "bad_rows": [],
        "skipped": {"other event type": 1},
        "columns": {"user": "who", "item": "sku", "time": "ts", "event": "kind"},
        "users": 1,
        "items": 2,
        "first_time": "2024-01-31T11:20:00+00:00",
        "last_time": "2024-01-31T11:21:00+00:00",
        "events": {"buy": 1, "cart": 1},
        "notes": [],
    }


def test_the_encoding_is_named(save, tmp_path):
    path = save("user,item\nЖюль,чайник\n".encode("cp1251"))
    assert re.search("^Encoding +cp1251$", run(path), re.MULTILINE)
    assert json.loads(run(path, "--json", "--encoding", "koi8-r"))["encoding"] == "koi8-r"
    clicks = save("click,city\n1,Москва\n0,Тула\n".encode("utf-16"))
    assert json.loads(run(clicks, "--json"))["encoding"] == "utf-16"
    pl.DataFrame({"user": [1], "item": [2]}).write_parquet(path)
    assert json.loads(run(path, "--json"))["encoding"] is None and "Encoding" not in run(path)


def test_a_files_text_cannot_steer_the_terminal(save):
    output = run(save("user,item,kind\n1,a,[/red]\x1b[2J\n"), "--event-column", "kind")
    assert "[/red]\\x1b[2J: 1" in output and "\x1b" not in output


def test_every_reading_option_has_a_flag():
    parameters = signatures.signature(inspect).parameters
    options = {field.name for field in dataclasses.fields(Columns)} - {"forget"}
    assert {f"columns_{name}" for name in options} <= set(parameters)


def test_the_manuals_example_is_what_the_command_prints(save, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/guides/data.md").read_text(encoding="utf-8")
    content = re.search(r"```csv\n(.*?)```", manual, re.DOTALL)[1]
    arguments, output = re.search(
        r"\$ rankline inspect (.*?)\n(.*?)```", manual, re.DOTALL
    ).groups()
    monkeypatch.chdir(save(content, "orders.csv").parent)
    assert run(*arguments.split()) == output
