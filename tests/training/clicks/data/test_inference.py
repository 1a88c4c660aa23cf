import json

import numpy as np
import polars as pl
import pytest
import typer
from typer.testing import CliRunner

from rankline.commands.inspect import inspect
from rankline_contract.errors import DataError
from rankline_training.clicks.data import describe, survey
from rankline_training.reading import Columns
from rankline_training.reading.formats import typed

COUNT = 300
ROWS = np.arange(COUNT)
RANDOM = np.random.default_rng(0)
WIDE = RANDOM.permutation(ROWS) * 997 + 5
COLUMNS = {
    "ratio": (RANDOM.random(COUNT), "numeric"),
    "balance": (WIDE, "numeric"),
    "age": (18 + ROWS % 5, "numeric"),
    "num_tags": (ROWS % 4, "numeric"),
    "fee": ([f"{n % 90},50 €" for n in ROWS], "numeric"),
    "time": (RANDOM.random(COUNT) * 60, "numeric"),
    "shop_id": (WIDE % 140, "categorical"),
    "campaign": (WIDE % 140, "categorical"),
    "weekday": (ROWS % 7, "categorical"),
    "area": ([f"{n % 140:04}" for n in ROWS], "categorical"),
    "mobile": (ROWS % 3 == 0, "categorical"),
    "title": ([f"the film number {n % 40}" for n in ROWS], "categorical"),
    "shown": ([f"a{n % 9}|b{n % 4}" for n in ROWS], "multi"),
    "history": ([f"{n % 9} {n % 4}" for n in ROWS], "multi"),
    "lists": ([[int(n % 9)] * int(n % 3) for n in ROWS], "multi"),
    "request": ([f"r{n}" for n in ROWS], "unique"),
    "order_id": (WIDE, "unique"),
    "line": (ROWS, "unique"),
    "joined": ([f"2024-01-{n % 28 + 1:02}" for n in ROWS], "dates"),
    "review": ([f"it was {n} times better" for n in ROWS], "free text"),
    "vector": (RANDOM.random((COUNT, 4)), "vectors"),
    "version": (["v2"] * COUNT, "the same"),
    "unused": ([None] * COUNT, "empty"),
}


def test_each_kind_of_column():
    frame = pl.DataFrame({name: values for name, (values, _) in COLUMNS.items()})
    summary = describe(frame.with_columns(click=ROWS % 2))
    found = summary["types"] | summary["left_out"]
    expected = {name: kind for name, (_, kind) in COLUMNS.items()}
    assert {name: found[name][: len(kind)] for name, kind in expected.items()} == expected


def test_the_recipe_overrides_inference(opened, impressions):
    frame = impressions.with_columns(words=pl.col("tags").str.replace_all(r"\|", "/"))
    options = {
        "categorical": ["age", "impression_id"],
        "numeric": "User ID",
        "ignore": "price,tags",
    }
    data = opened(frame, multi="words", delimiter="/", max_values=2, **options)
    assert data.schema.numeric == ("user_id",)
    assert data.schema.categorical == ("impression_id", "sku", "age", "mobile", "words")
    assert data.schema.slot_features[-3:] == (3, 4, 4) and "last 2 values" in " ".join(data.notes)
    assert data.schema.ignored == ("time", "price", "tags")


def test_the_start_of_a_file_does_not_decide_alone(opened, monkeypatch):
    monkeypatch.setattr(survey, "HEAD_ROWS", 100)
    monkeypatch.setattr(survey, "_SPREAD_ROWS", 64)
    monkeypatch.setattr(typed, "_BATCH_ROWS", 70)
    late = [None] * 100 + RANDOM.random(200).tolist()
    frame = pl.DataFrame(
        {"late": late, "visitor": [f"v{n % 100}" for n in ROWS], "click": ROWS % 2}
    )
    data = opened(frame)
    assert (data.schema.numeric, data.schema.single) == (("late",), ("visitor",))
    assert len(data.train) + len(data.validation) + len(data.test) == COUNT
    trained = {row.tobytes() for row in data.train.read(0, COUNT).numbers}
    assert {
        row.tobytes() for row in data.schema.scale(data.schema.encode_rows(data.sample)[0])
    } <= trained
    mixed = frame.with_columns(x=pl.Series([f"{n}.5" for n in ROWS[1:]] + ["1,5"]))
    data = opened(mixed)
    assert len(data.train) + len(data.validation) + len(data.test) == COUNT - 1
    with pytest.raises(DataError, match=r"row 300: column 'x' holds '1,5'.*decimal points"):
        opened(mixed, columns=Columns(bad_rows=0))


def test_inspect_shows_types_and_takes_settings(impressions, tmp_path):
    impressions.write_csv(tmp_path / "log.csv")
    app = typer.Typer()
    app.command()(inspect)

    def run(*flags):
        arguments = [str(tmp_path / "log.csv"), *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    lines = [" ".join(line.split()) for line in run().splitlines()]
    assert {"Numeric price, age", "Left out impression_id (unique to each row)"} <= set(lines)
    summary = json.loads(run("--json", "--set", "features.categorical=age"))
    assert summary["types"]["age"] == "categorical"
    assert summary["click_rate"] == pytest.approx(impressions["click"].mean())
