import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rankline
from rankline_contract.errors import ConfigError, DataError, StorageError
from rankline_training.clicks.data import (
    Features,
    Holdout,
    is_labelled,
    open_rows,
    opening,
    preparing,
    reopen_rows,
)
from rankline_training.reading import Columns
from rankline_training.reading.formats import text, typed

LAST = {"method": "last"}


def _parts(frame, path):
    path.mkdir()
    frame[:150].write_csv(path / "part-9.csv")
    frame[150:].write_parquet(path / "part-10.parquet")


WAYS = {
    "csv": lambda frame, path: frame.write_csv(path),
    "tsv": lambda frame, path: frame.write_csv(path, separator="\t", null_value="NULL"),
    "german": lambda frame, path: frame.write_csv(path, separator=";", decimal_comma=True),
    "gzip": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode("utf-16"))),
    "json lines": lambda frame, path: frame.write_ndjson(path),
    "parquet": lambda frame, path: frame.with_columns(
        pl.col("tags").str.split("|"), pl.col("price").cast(pl.Float32), pl.col("click") == 1
    ).write_parquet(path),
    "pandas": lambda frame, path: (
        pd.DataFrame(frame.to_dicts()).astype({"user_id": float}).to_csv(path)
    ),
    "xlsx": lambda frame, path: frame.write_excel(path.with_suffix(".xlsx")),
    "parts": _parts,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_gives_the_same_rows(
    opened, whole, impressions, tmp_path, monkeypatch, way
):
    expected = opened(impressions)
    monkeypatch.setattr(text, "BLOCK_BYTES", 8000)
    monkeypatch.setattr(typed, "_BATCH_ROWS", 130)
    monkeypatch.setattr(preparing, "_SEGMENT_ROWS", 100)
    WAYS[way](impressions, tmp_path / "saved")
    data = opened(next(tmp_path.glob("saved*")))
    assert data.schema.columns == ("price", "age", "user_id", "sku", "mobile", "tags")
    assert all(map(np.array_equal, whole(data), whole(expected)))
    assert data.fingerprint == expected.fingerprint
    numbers, keys = data.schema.encode_rows(json.loads(json.dumps(data.sample, allow_nan=False)))
    trained, numbers = data.train.read(0, 1000), data.schema.scale(numbers)
    assert np.array_equal(numbers, trained.numbers) and np.array_equal(keys, trained.keys)


def test_raw_criteo(opened, whole, tmp_path):
    counts = ["", "-3", "0", "1000000", *"1" * 9]
    rows = ["\t".join([str(n % 2), *counts, f"{n:08x}", *["12e45678"] * 24, ""]) for n in range(40)]
    (tmp_path / "day_0").write_text("\n".join(rows))
    data = opened(tmp_path / "day_0")
    _, numbers, keys = whole(data)
    assert data.schema.columns[12:14] == ("I13", "C1") and keys.shape == (40, 26)
    assert np.allclose(numbers, np.log([3, 1, 3, 1000003, *[4] * 9]))
    assert keys[:, :25].all() and not keys[:, 25].any()


def test_numbers_are_standardised_from_training_rows_alone(opened):
    random = np.random.default_rng(0)
    columns = {
        "tail": random.lognormal(0, 4, 1000),
        "signed": random.standard_cauchy(1000),
        "offset": random.normal(1e6, 10, 1000),
        "huge": random.normal(size=1000) * 1e30,
        "sparse": random.exponential(5, 1000) * (random.random(1000) < 0.3),
    }
    frame = pl.DataFrame(columns | {"click": random.integers(0, 2, 1000)})
    data = opened(frame, holdout=LAST)
    numbers = data.train.read(0, 800).numbers
    assert np.allclose(numbers.mean(axis=0), 0, atol=0.1)
    assert np.allclose(numbers.std(axis=0), 1, atol=0.15) and np.abs(numbers).max() < 10
    assert (np.diff(np.quantile(numbers[:, :4], [0.25, 0.75], axis=0), axis=0) > 0.3).all()
    frame[900, "tail"], frame[901, "signed"] = float("inf"), None
    changed = opened(frame, holdout=LAST)
    assert changed.schema == data.schema and np.abs(changed.test.read(0, 100).numbers).max() < 10


def test_holdout(opened, whole, impressions):
    def keys(part):
        return part.read(0, 1000).numbers.tobytes()

    timed = opened(impressions)
    assert whole(timed)[0].tolist() == impressions["click"].to_list()
    assert [len(part) for part in (timed.train, timed.validation, timed.test)] == [320, 40, 40]
    shuffled = impressions.sample(fraction=1, shuffle=True, seed=0)
    first, again, other = (opened(shuffled, seed=seed) for seed in (1, 1, 2))
    assert "random ones are held out" in " ".join(first.notes)
    assert keys(first.test) == keys(again.test) != keys(other.test)
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert (
        abs(len(first.test) - 40) < 6
        and abs(first.test.read(0, len(first.test)).labels.sum() - shuffled["click"].sum() / 10) < 4
    )
    shorter = opened(shuffled[:300], seed=1, schema=first.schema)
    assert keys(first.test).startswith(keys(shorter.test))


def test_a_warm_start_keeps_the_schema(opened, whole, impressions):
    yesterday = opened(impressions[:200])
    today = impressions[200:].drop("impression_id").rename({"sku": "SKU"})
    data = opened(today.select(reversed(today.columns)), schema=yesterday.schema)
    numbers, keys = yesterday.schema.encode_rows(impressions[200:].to_dicts())
    assert data.schema == yesterday.schema
    numbers = data.schema.scale(numbers)
    assert np.array_equal(whole(data)[1], numbers) and np.array_equal(whole(data)[2], keys)
    with pytest.raises(DataError, match=r"needs the column\(s\) 'price'"):
        opened(today.drop("price"), schema=yesterday.schema)
    with pytest.raises(DataError, match="'extra', which the earlier run did not"):
        opened(today.with_columns(extra=1), schema=yesterday.schema)
    assert opened(today.with_columns(extra=1), schema=yesterday.schema, ignore="extra").test


def test_the_work_folder_is_reused_until_something_changes(impressions, tmp_path, monkeypatch):
    path, folder, passes = tmp_path / "log.csv", tmp_path / "work", []
    monkeypatch.setattr(opening, "prepare", lambda *a: passes.append(1) or preparing.prepare(*a))

    def run(**features):
        return open_rows(path, Columns(), Features(**features), Holdout(), 0, folder)

    impressions.write_csv(path)
    assert run().fingerprint == run(min_count=2).fingerprint == reopen_rows(folder).fingerprint
    assert len(passes) == 1
    (folder / "test.rows").write_bytes(b"cut")
    with pytest.raises(StorageError, match=r"test\.rows is damaged"):
        reopen_rows(folder)
    assert len(run().test) == 40 and "sku" not in run(ignore="sku").schema.columns
    impressions[:200].write_csv(path)
    assert len(run(ignore="sku").test) == 20 and len(passes) == 4
    path.write_text("click,x\n1,a\n1,b\n")
    with pytest.raises(DataError):
        run()
    assert [entry.name for entry in folder.iterdir() if entry.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.with_columns(click=0), {}, "is 0 in every row"),
        (lambda f: f.sort("click"), {"holdout": LAST}, "validation part .* all labelled 1"),
        (lambda f: pl.DataFrame({"x": [1.5, 2.5], "click": [0, 1]}), {}, "part .* needs both"),
        (lambda f: f.select("impression_id", "click"), {}, "no usable feature.*'impression_id'"),
        (lambda f: f.drop("click"), {}, "--label-column"),
        (lambda f: f, {"numeric": "sku"}, r"row \d+: column 'sku' holds .*features.categorical"),
        (lambda f: f.with_columns(sku=1e19), {}, "row 1: column 'sku'.*lost digits"),
        (lambda f: f.with_columns(price=pl.lit("1,234")), {}, "decimals or thousands"),
        (lambda f: f.with_columns(sku=["a"]), {"categorical": "sku"}, "features.multi"),
        (lambda f: f, {"columns": Columns(min_rating=3)}, "row filters"),
        (lambda f: f, {"ignore": "prise"}, "Did you mean 'price'"),
        (lambda f: f, {"ignore": "sku", "multi": "SKU"}, "both list 'sku'"),
    ],
)
def test_unusable_rows_are_refused(opened, impressions, change, options, message):
    with pytest.raises((DataError, ConfigError), match=message):
        opened(change(impressions), **options)


def test_the_first_format_keeps_opening_and_a_newer_one_is_refused(tmp_path):
    data = reopen_rows(Path(__file__).parent / "formats/rows-1")
    block = data.train.read(0, 10)
    numbers, keys = data.schema.encode_rows([{"x": 0.5, "sku": "a"}, {"x": 1.5, "sku": "b"}])
    assert block.labels.tolist() == [[0], [1]] and len(data.test) == 2
    assert np.allclose(block.numbers, data.schema.scale(numbers)) and np.array_equal(
        block.keys, keys
    )
    (tmp_path / "rows.json").write_text('{"format_version": 2}')
    with pytest.raises(StorageError, match="Upgrade"):
        reopen_rows(tmp_path)


def test_labels_are_told_from_events(impressions, tmp_path):
    assert is_labelled(impressions, Columns())
    assert not is_labelled(impressions, Columns(label="none"))
    with pytest.raises(DataError, match="--label-column 'target'"):
        rankline.train(pl.DataFrame({"x": [1, 2], "target": [0, 1]}), tmp_path / "run")


def test_the_recipes_sections_load_no_heavy_library():
    code = "import sys, rankline_training.clicks.data; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pydantic" in loaded and not {"polars", "numba", "torch"} & set(loaded)
