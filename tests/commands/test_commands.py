import os
import subprocess
import sys

import polars as pl
import pytest

import rankline
from rankline_releases.text import table


def test_help_imports_nothing_heavy():
    script = (
        "import sys, rankline.cli; print(*{'torch', 'polars', 'numpy', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_a_table_keeps_every_cell_whole_and_as_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    long = "word " * 5000 + "end"
    rows = [("東京", "[red]:cat:[/]", ""), ("a\n\x1b[2J", "", long)]
    assert table(rows).split("\n") == [
        "  東京        [red]:cat:[/]",
        "  a\\n\\x1b[2J                 " + long,
    ]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", [], "empty"),
        ("user,price\na,1.5\nb,2.5\n", [], "--item-column"),
        ("user,item\na,x\nb,y\n", [], "nothing to predict"),
        ("user,item\na,x\na,y\n", [], "nothing to learn"),
        ("user,item\na,x\na,y\n", ["--set", "split.method=time"], "needs a log with times"),
        (
            "user,item\na,x\n",
            ["--set", "epochs=3"],
            "Did you mean retrieval.epochs or ranker.epochs",
        ),
        ("user,item\na,x\n", ["--set", "retrieval.heads=3"], "not a multiple of heads"),
        ("user,item\na,x\n", ["--set", "refit"], "KEY=VALUE"),
        ("user,item\na,x\n", ["--recipe", "hsut"], "neither a recipe"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_the_folder_free(
    command, tmp_path, content, options, cause
):
    (tmp_path / "log.csv").write_text(content)
    result = command("train", tmp_path / "log.csv", "--out", tmp_path / "run", *options)
    assert result.returncode == 2 and cause in result.stderr
    assert not list((tmp_path / "run").glob("*"))


def test_nothing_is_overwritten(command, retail_run, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\na,x\n")
    for out, cause in ((retail_run, "finished run"), (tmp_path, "not an empty folder")):
        assert cause in command("train", tmp_path / "log.csv", "--out", out).stderr


def test_commands_say_what_is_missing(command, tmp_path):
    assert "is not a run" in command("evaluate", tmp_path).stderr
    assert "no live release" in command("serve", "--repository", tmp_path, "--port", 0).stderr
    assert "no releases" in command("releases", "list", "--repository", tmp_path).stderr


def test_serving_on_a_gpu_that_is_not_there_stops_and_says_so(repositories):
    serve = ["serve", "--repository", repositories["onnx"], "--port", "0", "--device", "cuda"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(
        [sys.executable, "-m", "rankline", *serve], env=hidden, capture_output=True, timeout=60
    )
    assert ended.returncode == 2 and b"needs an NVIDIA GPU" in ended.stderr


def test_the_terminal_names_the_titles_and_ends_with_a_verdict(command, retail_run, tmp_path):
    (tmp_path / "log.csv").write_text("user,item,time\na,x,2024-01-01\na,y,2024-01-02\n")
    (tmp_path / "items.csv").write_text("item,name\nx,Red mug\ny,Teapot\nz,Cake stand\n")
    found = command("inspect", tmp_path / "log.csv", "--items", tmp_path / "items.csv").stdout
    assert "The item file has 3 items. Titles come from name." in found
    report, last = rankline.evaluate(retail_run), command("evaluate", retail_run).stdout
    verdict, evidence = last.splitlines()[-2:]
    assert verdict.startswith("What will be served") and "standard errors" in evidence
    assert f"is {report['metrics'][report['served']]['ndcg@10']:.4f} against" in evidence


def test_predict_covers_everyone_or_the_listed_users(command, repositories, retail_log, tmp_path):
    options = ["predict", "--repository", repositories["onnx"], "--out"]
    assert command(*options, tmp_path / "all.parquet", "-k", 3).returncode == 0
    everyone = pl.read_parquet(tmp_path / "all.parquet")
    assert everyone.columns == ["user_id", "rank", "item_id", "score"]
    assert len(everyone) == 3 * retail_log["user"].n_unique()
    expected = rankline.load(repositories["onnx"]).recommend("12348", k=3).ids
    assert everyone.filter(user_id="12348")["item_id"].to_list() == expected

    (tmp_path / "users.csv").write_text("user_id\n12348\n=1+1\n")
    result = command(*options, tmp_path / "some.csv", tmp_path / "users.csv")
    assert "1 of them have no history" in result.stderr
    some = pl.read_csv(tmp_path / "some.csv", infer_schema=False)
    assert some["user_id"].to_list() == ["12348"] * 10 + ["'=1+1"] * 10

    (tmp_path / "users.csv").write_text("user_id\nЖюль\n", encoding="cp866")
    command(*options, tmp_path / "some.csv", tmp_path / "users.csv", "--encoding", "cp866")
    assert set(pl.read_csv(tmp_path / "some.csv")["user_id"]) == {"Жюль"}
