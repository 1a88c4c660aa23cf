"""Items that join a trained run. tests/training/test_models.py holds every model to the basics."""

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rankline
from rankline_contract.errors import DataError, StorageError
from rankline_training.reading import AttributeTable
from rankline_training.recommender.data.attributes import (
    encode_attributes,
    encode_with,
    read_fields,
    write_fields,
)
from rankline_training.recommender.new_items import Estimator
from rankline_training.recommender.run import Run

WORD = st.sampled_from(["tea", "oak", "ink", "7", "é"])
ROW = st.tuples(
    st.just(np.nan) | st.floats(-9, 9),
    st.none() | WORD,
    st.lists(WORD, unique=True),
    st.lists(WORD),
)


def table_of(rows):
    prices, kinds, tags, words = map(list, zip(*rows, strict=True))
    ids, titles = [str(n) for n in range(len(rows))], [" ".join(row) or None for row in words]
    columns = {"price": np.array(prices)}, {"kind": kinds}, {"title": titles}
    return AttributeTable(ids, *columns, "title", [], {"tags": tags})


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(ROW, min_size=1, max_size=12), st.lists(ROW, min_size=1, max_size=4))
def test_stored_fields_code_old_rows_as_before_and_new_ones_in_range(tmp_path_factory, old, new):
    table, path = table_of(old), tmp_path_factory.getbasetemp() / "codes.json"
    trained, later = encode_attributes(table, table.ids, words=True), table_of(old + new)
    write_fields(path, trained.fields)
    coded = encode_with(read_fields(path), later, later.ids)
    assert np.array_equal(coded.codes[: len(old)], trained.codes)
    assert coded.size == trained.size > coded.codes.max(initial=0)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(ROW, min_size=4, max_size=15))
def test_estimates_equal_ridge_regression_solved_directly(rows):
    estimator = Estimator(table_of([(1.0, None, [], []), *rows]), len(rows) - 1)
    known = torch.randn(len(rows) - 1, 3, generator=torch.Generator().manual_seed(0))
    old, new = estimator._old.to_dense(), estimator._new.to_dense()
    targets = known[estimator.described].double()
    dual = torch.linalg.solve(old @ old.T + torch.eye(len(old)), targets - targets.mean(0))
    expected = targets.mean(0) + new @ old.T @ dual
    torch.testing.assert_close(estimator(known), expected.float(), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def run(train_shop, tmp_path_factory):
    return Run.open(train_shop(tmp_path_factory.mktemp("shop") / "run", "hstu"))


def test_attributes_come_from_the_file_and_stay_where_it_is_silent(run, tmp_path, with_items):
    file = tmp_path / "items.csv"
    file.write_text("SKU,Title,Price,stock\nnew,red oak,3,yes\ntea1,green tea,,no\nodd,,,soon\n")
    said = []
    grown = with_items(run, file, tmp_path / "grown", said.append)
    of = Run.open(grown.folder).eager().pipeline.catalogue.attributes_of
    assert of("new", None) == {"title": "red oak", "price": 3, "stock": "yes"}
    assert of("tea1", None) == {"title": "green tea", "stock": "no"}
    assert of("tea2", None) == {"title": "red tea large", "price": 2.5}
    assert any("1 new items share nothing" in line for line in said)
    Run.open(run.folder)


def test_a_file_with_nothing_new_changes_no_model(run, shop_items, tmp_path, with_items):
    grown = with_items(run, shop_items, tmp_path, print)
    assert grown.record.checksums.items() <= run.record.checksums.items()


@pytest.mark.parametrize(
    ("columns", "joins", "warning"),
    [
        ({}, False, "1 new items have nothing but an id, and were left out: 'new'"),
        ({"title": [None, "unheard of"]}, True, "1 new items share nothing with known ones"),
    ],
)
def test_an_item_that_cannot_be_placed_stops_no_export(
    run, tmp_path, columns, joins, warning, with_items
):
    said, items = [], pl.DataFrame({"sku": ["tea1", "new"], **columns})
    catalogue = with_items(run, items, tmp_path, said.append).eager().pipeline.catalogue
    assert ("new" in catalogue.index, catalogue.offered) == (joins, 1 + joins)
    assert np.isfinite(catalogue.vectors).all() and any(warning in line for line in said)


def test_a_file_that_shares_no_id_with_the_run_is_refused(run, tmp_path, with_items):
    with pytest.raises(DataError, match="shares no id with the run"):
        with_items(run, pl.DataFrame({"sku": ["new"], "title": ["red oak"]}), tmp_path, print)


def test_a_run_with_no_item_file_learns_the_attributes_from_a_later_one(
    ring_log, train, tmp_path, with_items
):
    run = Run.open(train(ring_log(), tmp_path / "run"))
    new = {"item": "new", "shelf": "top"}
    said, items = [], pl.DataFrame([{"item": "i3", "shelf": None}, new])
    with_items(run, items, tmp_path / "undescribed", said.append)
    assert "count as average" in said[0]
    ids = run.eager().pipeline.catalogue.ids
    shelves = [{"item": item, "shelf": "top" if item == "i3" else "low"} for item in ids]
    grown = with_items(run, pl.DataFrame([*shelves, new]), tmp_path / "grown", print)
    rankline.export(grown.folder, tmp_path / "repository")
    reply = rankline.load(tmp_path / "repository").rank(history=["new"], candidates=["new"])
    assert reply.source == "model" and not reply.unknown_items
    vectors = grown.eager().pipeline.catalogue.vectors
    assert ids[(vectors[:-1] @ vectors[-1]).argmax()] == "i3"


def test_newer_item_codes_are_refused(tmp_path):
    (tmp_path / "codes.json").write_text('{"format_version": 2}')
    with pytest.raises(StorageError, match="Upgrade Rankline"):
        read_fields(tmp_path / "codes.json")
