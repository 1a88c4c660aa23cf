"""What a filter means, and what a filter or a change may not hold."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from rankline_contract.base.strings import Positions, Strings, pack_strings
from rankline_contract.catalogue import filters
from rankline_contract.catalogue.attributes import ATTRIBUTES_FILE, ItemAttributes, pack_attributes
from rankline_contract.catalogue.conditions import ItemChange, check_change, parse_filter
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import RequestError, StorageError

IDS = list("abcd")
COLUMNS = {
    "price": [2.5, 12.0, None, 0.0],
    "size": ["007", "7", "XL", None],
    "tags": [["café", "red"], ["red"], None, ["40"]],
    "sale": ["True", "False", None, "true"],
    "added": [1_704_067_200.0, 1_706_659_200.0, None, None],
    "ean": ["9007199254740993", "9007199254740992", None, None],
    "empty": [None] * 4,
}


def catalogue_of(columns):
    arrays = {"vectors": np.eye(4), "moments": np.zeros(1), "popularity": np.ones((1, 4, 4))}
    return Catalogue(list(IDS), arrays, ItemAttributes(4, pack_attributes(columns)))


def passing(catalogue, raw):
    mask = catalogue.filters.matches(parse_filter(raw)).mask
    return "".join(np.array(catalogue.ids)[mask[: len(catalogue)]])


@pytest.fixture(params=["stored", "set at run time"])
def catalogue(request):
    if request.param == "stored":
        return catalogue_of(COLUMNS)
    made = catalogue_of({})
    for item, id_ in enumerate(IDS):
        made.apply_changes([ItemChange(id_, {name: v[item] for name, v in COLUMNS.items()})])
    return made


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ({"size": ["XL", "S"]}, "c"),
        ({"size": ["xl"]}, ""),
        ({"size": []}, ""),
        ({"size": ["7"]}, "b"),
        ({"size": [7]}, "ab"),
        ({"size": {"min": 5}}, "ab"),
        ({"size": [None]}, "d"),
        ({"size": {"not": ["XL"]}}, "abd"),
        ({"size": {"not": ["XL", None]}}, "ab"),
        ({"size": {"not": []}}, "abcd"),
        ({"price": ["2.50", 12]}, "ab"),
        ({"price": {"min": 2.5, "max": "12"}}, "ab"),
        ({"price": {"min": None, "max": 0}}, "d"),
        ({"price": {"max": 5, "not": [0]}}, "a"),
        ({"tags": ["cafe\u0301"]}, "a"),
        ({"tags": {"not": ["café"]}}, "bcd"),
        ({"tags": [None, 40]}, "cd"),
        ({"tags": {"max": 50}}, "d"),
        ({"sale": [True]}, "ad"),
        ({"added": {"min": "2024-01-02"}}, "b"),
        ({"added": ["2024-01-01T00:00:00Z"]}, "a"),
        ({"ean": [9007199254740993]}, "a"),
        ({"tags": ["red"], "price": {"min": 3}}, "b"),
    ],
)
def test_what_a_filter_keeps(catalogue, raw, expected):
    assert passing(catalogue, raw) == expected


def test_attributes_come_back_without_the_missing_ones(catalogue):
    assert catalogue.attributes_of("c") == {"size": "XL"}
    assert catalogue.attributes_of("b", ["tags", "price"]) == {"tags": ["red"], "price": 12}
    assert catalogue.attributes_of("unknown") == {}


def test_an_unknown_attribute_is_refused_with_the_known_ones(catalogue):
    with pytest.raises(RequestError, match=r"'Price'.*mean 'price'.*'price', 'size', 'tags'"):
        catalogue.check_filter(parse_filter({"Price": [1]}))


@pytest.mark.parametrize(
    ("change", "filled"),
    [(ItemChange("a", {"empty": None}), ""), (ItemChange("?", {"empty": 1}), "?")],
    ids=["the sale has ended", "the release lacks the item"],
)
def test_an_attribute_that_was_ever_changed_can_be_filtered_on(change, filled):
    catalogue, rules = catalogue_of(COLUMNS), parse_filter({"empty": [1]})
    with pytest.raises(RequestError, match="No item has"):
        catalogue.check_filter(rules)
    catalogue.apply_changes([change])
    catalogue.check_filter(rules)
    assert [passing(catalogue, {"empty": how}) for how in ([1], {"not": [1]})] == [filled, "abcd"]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ([], "must be an object"),
        ({"a": "red"}, "takes a list of allowed values"),
        ({"a": {"in": ["red"]}}, "takes a list of allowed values"),
        ({"a": {}}, "states no condition"),
        ({"a": {"not": "red"}}, '"not" takes a list'),
        ({"a": {"min": 2, "max": 1}}, "min 2 above max 1"),
        ({"a": {"min": "cheap"}}, "a number or a date"),
        ({"a": {"min": "2024-13-45"}}, "a number or a date"),
        ({"a": {"max": math.nan}}, "finite"),
        ({"a": [10**400]}, "64 bits"),
        ({"a": [["nested"]]}, "text, a number or a boolean"),
        ({"a": ["\ud800"]}, "not valid Unicode"),
        ({"\ud800": []}, "not valid Unicode"),
        ({"": []}, "a name has"),
        ({"a": [1] * 6_000, "b": {"not": [1] * 6_000}}, "at most 10,000 values"),
        ({str(name): [] for name in range(65)}, "at most 64"),
    ],
)
def test_a_malformed_filter_is_refused(raw, message):
    with pytest.raises(RequestError, match=message) as refusal:
        parse_filter(raw)
    assert len(str(refusal.value).encode()) < 300


@pytest.mark.parametrize(
    "change",
    [
        ItemChange(""),
        ItemChange("\ud800"),
        ItemChange("a", available="no"),
        ItemChange("a", {"price": math.inf}),
        ItemChange("a", {"tags": [None]}),
        ItemChange("a", {"tags": {"nested": 1}}),
        ItemChange("a", {"tags": ["x"] * 257}),
        ItemChange("a", {"title": "x" * 4_097}),
    ],
)
def test_a_malformed_change_is_refused(change):
    with pytest.raises(RequestError):
        check_change(change)


def test_a_filter_is_cached_until_its_attribute_changes_or_it_is_crowded_out(monkeypatch):
    monkeypatch.setattr(filters, "CACHE_BYTES", 20_000)
    catalogue = catalogue_of(COLUMNS)

    def red():
        return catalogue.filters.matches(parse_filter({"tags": ["red"]}))

    first = red()
    catalogue.apply_changes([ItemChange("a", {"price": 1}, available=False)])
    for price in range(50):
        passing(catalogue, {"price": [price]})
        assert red() is first
    for price in range(50):
        passing(catalogue, {"price": [price]})
    assert red() is not first
    catalogue.apply_changes([ItemChange("c", {"tags": "red"})])
    assert red().count == 3


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text(max_size=3), unique=True, max_size=40), st.text(max_size=3))
def test_mapped_strings_act_as_a_list_and_a_dict(texts, other):
    strings = Strings(pack_strings(texts, "s"), "s")
    assert (list(strings), strings[::-2]) == (texts, texts[::-2])
    positions = Positions(strings)
    assert dict(positions) == {text: place for place, text in enumerate(texts)}
    assert (other in positions) == (other in texts)
    assert positions.get("\ud800", -1) == -1


@pytest.mark.parametrize(
    ("changed", "message"),
    [({"format_version": np.array([2], np.int32)}, "Upgrade"), ({"header": np.ones(1)}, "damaged")],
)
def test_a_newer_or_damaged_attribute_file_is_refused(tmp_path, changed, message):
    save_file(pack_attributes(COLUMNS) | changed, tmp_path / ATTRIBUTES_FILE)
    with pytest.raises(StorageError, match=message):
        ItemAttributes.open(tmp_path, 4)
