import copy
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankline_contract.clicks.raw_tensors import read_columns
from rankline_contract.clicks.rows import Label, Multi, Numeric, RowSchema
from rankline_contract.errors import RequestError, StorageError
from rankline_contract.keys import hash_values
from rankline_training.clicks.data import scoring_batches

SCHEMA = RowSchema(
    (Numeric("price", fill=2.0, centre=1.0, scale=3.0, flagged=True),),
    ("sku",),
    (Multi("tags", slots=3),),
    labels=(Label("click"),),
    ignored=("time",),
)


def cells(*rows):
    return np.array([[cell.encode() for cell in row] for row in rows], object)


def packed(*columns):
    texts = [[cell if isinstance(cell, bytes) else cell.encode() for cell in c] for c in columns]
    return np.array(texts, "S")[None, :, :, None].view(np.uint8)


def same(left, right):
    """As the model gets them."""
    return np.array_equal(SCHEMA.scale(left[0]), SCHEMA.scale(right[0])) and np.array_equal(
        left[1], right[1]
    )


WORD = st.text('ab07é中 ,"', max_size=12)
CATEGORIES = [
    WORD,
    st.integers(-(2**63), 2**63 - 1),
    st.booleans(),
    st.floats(-1e15, 1e15),
    st.integers(0, 10**9).map(float),
]
NUMBERS = [st.floats(allow_nan=False), st.integers(-(2**63), 2**63 - 1), st.booleans()]
TAGS = st.lists(st.text("ab7é ", max_size=3), max_size=5)


@st.composite
def tables(draw):
    kinds = draw(st.sampled_from(NUMBERS)), draw(st.sampled_from(CATEGORIES)), TAGS
    row = [st.none() | kind for kind in kinds]
    rows = draw(st.lists(st.tuples(*row), min_size=1, max_size=5))
    return [dict(zip(SCHEMA.columns, values, strict=True)) for values in rows]


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(rows=tables())
def test_a_value_is_encoded_alike_by_every_route(tmp_path, rows):
    expected = SCHEMA.encode_rows(rows)
    assert np.isfinite(SCHEMA.scale(expected[0])).all()
    texts = [
        ["" if v is None else "|".join(v) if isinstance(v, list) else str(v) for v in row.values()]
        for row in rows
    ]
    assert same(SCHEMA.encode_text(cells(*texts)), expected)
    as_strings = [dict(zip(SCHEMA.columns, row, strict=True)) for row in texts]
    assert same(SCHEMA.encode_rows(as_strings), expected)
    assert same(SCHEMA.encode_columns({n: [row[n] for row in rows] for n in rows[0]}), expected)
    typed = {"columns": cells(SCHEMA.columns), "texts": packed(*zip(*texts, strict=True))}
    assert same(SCHEMA.encode_columns(read_columns(typed, SCHEMA)), expected)
    typed |= {"numbers": expected.numbers.T[None], "texts": typed["texts"][:, 1:]}
    assert same(SCHEMA.encode_columns(read_columns(typed, SCHEMA)), expected)
    assert same(SCHEMA.encode_rows(rows[-1:]), [array[-1:] for array in expected])

    frame = pl.DataFrame(rows, schema_overrides={"tags": pl.List(pl.String)}).with_columns(click=1)
    frame.write_parquet(tmp_path / "rows.parquet")
    frame.with_columns(pl.col("tags").list.join("|")).write_csv(tmp_path / "rows.csv")
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps(row | {"click": 1}) for row in rows).replace("Infinity", "1e999")
    )
    for name in ("rows.parquet", "rows.csv", "rows.jsonl"):
        ((_, found),) = scoring_batches(tmp_path / name, SCHEMA)
        assert same(found, expected), name


def test_what_is_missing_is_filled_and_flagged():
    rows = [{}, {"price": None, "sku": "", "tags": [], "click": 1, "time": 5}, {"price": "n/a"}]
    numbers, keys = SCHEMA.encode_rows([*rows, {"price": 2}])
    numbers = SCHEMA.scale(numbers)
    assert numbers.tolist() == [[numbers[3, 0], 1]] * 3 + [[numbers[3, 0], 0]]
    assert keys.shape == (4, 4) and not keys.any()
    assert [array.shape for array in SCHEMA.encode_rows([])] == [(0, 1), (0, 4)]


@pytest.mark.parametrize(
    "tags", ["x|a||b|é", ["x", "a", None, "b", "é"], '["a", "b", "\\u00e9"]', "{a,b,é}"]
)
def test_a_long_list_keeps_its_last_values(tags):
    keys = SCHEMA.encode_rows([{"tags": "a"}, {"tags": tags}])[1]
    a, b, e = hash_values("tags", ["a", "b", "é"]).tolist()
    assert keys[:, 1:].tolist() == [[a, 0, 0], [a, b, e]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Prise": 1, "sku": "a", "tags": []}, "Row 1 .* 'Prise'. Did you mean 'price'"),
        ({"zzz": 1}, "columns are price, sku, tags"),
        ({"price": "cheap"}, "Row 1: column 'price' holds 'cheap', where a number"),
        ({"price": "1,5"}, "Row 1: column 'price'"),
        ({"price": [1]}, "Row 1: column 'price'"),
        ({"sku": ["a"]}, "Row 1: column 'sku'"),
        ({"sku": 1.2e19}, "Row 1: column 'sku'.*lost digits"),
        ({"tags": ["a", {"b": 1}]}, "Row 1: column 'tags'"),
        ({"tags": "a|1.2e+19"}, "Row 1: column 'tags'"),
        ([1, 2, 3], "Row 1 is not an object"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(RequestError, match=message):
        SCHEMA.encode_rows([{"tags": "a|b"}, row])


def test_bad_text_is_named():
    with pytest.raises(RequestError, match="Row 1: column 'price' holds 'x'"):
        SCHEMA.encode_text(cells(["1", "a", ""], ["x", "a", ""]))
    with pytest.raises(RequestError, match=r"Row 0: column 'sku'.*not UTF-8"):
        SCHEMA.encode_text(np.array([[b"1", b"caf\xe9", b""]], object))
    with pytest.raises(RequestError, match="in this order: price, sku, tags"):
        SCHEMA.encode_text(cells(["1", "a"]))


def test_requests_to_a_model_of_decimal_commas():
    schema = RowSchema((Numeric("x", decimal_comma=True),), transform="none")
    rows = [{"x": value} for value in ("1,5", "1.5", 1.5, "1.234,5 €", 10**400)]
    assert schema.encode_rows(rows)[0][:4, 0].tolist() == [1.5, 1.5, 1.5, 1234.5]
    with pytest.raises(RequestError, match="decimals or thousands"):
        schema.encode_text(cells(["1.234"]))


def test_the_first_format_keeps_opening_and_a_newer_one_is_refused():
    stored = json.loads((Path(__file__).parent / "formats/schema-1.json").read_text())
    schema = RowSchema.from_json(stored)
    assert schema == SCHEMA == copy.deepcopy(schema) == RowSchema.from_json(schema.to_json())
    assert schema.scale(schema.encode_rows([{"price": 7}])[0]).tolist() == [
        [pytest.approx(np.log(3)), 0]
    ]
    for change in ({"format_version": 3}, {"hash_version": 2}, {"multi": [{}]}):
        with pytest.raises(StorageError, match=r"Upgrade|damaged"):
            RowSchema.from_json(stored | change)


@pytest.mark.parametrize("count", [1, 3_000])
def test_many_columns_are_hashed_as_rows_are_and_a_bad_value_is_placed(count):
    schema = RowSchema(single=tuple("abcde"))
    columns = {n: [[None, f"{n}\0{i}", i, " x "][i % 4] for i in range(count)] for n in "edba"}
    rows = [{name: values[row] for name, values in columns.items()} for row in range(count)]
    assert np.array_equal(schema.encode_columns(columns).keys, schema.encode_rows(rows).keys)
    for bad in ([1], "1.5E+20"):
        columns["e"][-1] = bad
        with pytest.raises(RequestError, match=f"Row {count - 1}: column 'e' holds"):
            schema.encode_columns(columns)


@pytest.mark.parametrize(
    ("names", "tensors", "message"),
    [
        (["sku"], {"texts": packed([b"ok", b"\xc3", b"\xa9"])}, "Row 1: column 'sku' is not UTF-8"),
        (["price"], {"texts": packed(["1", "dear"])}, "Row 1: column 'price' holds 'dear'"),
        (["prize"], {"numbers": np.ones((1, 1, 2))}, "Did you mean 'price'"),
        (["price"], {"numbers": np.ones((1, 10**9, 0))}, "1 names, for 1,000,000,000 columns"),
        (["sku"], {"texts": np.ones((1, 1, 10**9, 0), np.uint8)}, "at most 8,192 rows"),
        (["sku"], {"texts": np.ones((1, 1, 0, 10**9), np.uint8)}, "at least one row"),
        (["price", "sku"], {"numbers": np.ones((1, 1, 2)), "texts": packed(["a"])}, "fewer values"),
        (["price"], {"numbers": np.ones((1, 1, 2)), "rows": cells(["1"])}, "no rows"),
    ],
)
def test_typed_columns_that_cannot_be_read_are_explained(names, tensors, message):
    with pytest.raises(RequestError, match=message):
        SCHEMA.encode_columns(read_columns({"columns": cells(names), **tensors}, SCHEMA))
