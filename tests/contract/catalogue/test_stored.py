"""A large release's catalogue files, as first written, keep opening. Never write them again."""

import json
import tarfile
from pathlib import Path

import pytest

from rankline_contract.catalogue import attributes, index
from rankline_contract.catalogue.conditions import parse_filter
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import StorageError

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_current_formats_have_an_archive():
    name = f"attributes{attributes.FORMAT_VERSION}-index{index.FORMAT_VERSION}.tar.xz"
    assert (HERE / name).exists()


def test_stored_ids_attributes_and_index_open(stored):
    catalogue = Catalogue.open(stored)
    assert [catalogue.index[f"é{item}"] for item in range(120)] == list(range(120))
    assert catalogue.attributes_of("é5") == {"title": "Item 5", "price": 2.5, "tags": ["a", "b"]}
    cheap = catalogue.filters.matches(parse_filter({"tags": ["b"], "price": {"max": 4}}))
    assert cheap.listed.tolist() == [2, 5, 8]
    assert 5 in catalogue.search_index.search(catalogue.vectors[5], 3)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (index.TUNING_FILE, json.dumps({"format_version": 99}), "Upgrade Rankline"),
        (index.INDEX_FILE, "not an index", "cannot read"),
    ],
)
def test_a_newer_or_damaged_index_is_refused(stored, file, content, message):
    (stored / file).write_text(content)
    with pytest.raises(StorageError, match=message):
        Catalogue.open(stored)
