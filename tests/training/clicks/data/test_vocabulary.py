from pathlib import Path

import numpy as np
import polars as pl
import pytest

from rankline_contract.base.arrays import map_arrays
from rankline_contract.clicks.rows import Vocabulary
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.keys import hash_values
from rankline_training.clicks.data import Features, count_vocabulary, counting


@pytest.mark.parametrize("count", [0, 1, 2, 3, 5, 17, 100, 30_000])
def test_every_known_key_finds_its_own_row(count):
    keys = hash_values("f", range(2 * count + 1))
    vocabulary = Vocabulary.of([0], [keys[:count]], [True], [True])
    rows = vocabulary.rows(keys[:, None])
    assert rows.dtype == np.int32 and vocabulary.size == count + 3
    assert rows[:, 0].tolist() == [*range(3, count + 3), *[1] * (count + 1)]


@pytest.fixture
def data(opened):
    training = ["common"] * 40 + ["usual"] * 20 + [None] * 17 + ["rare1", "rare2", "rare2"]
    frame = pl.DataFrame(
        {
            "kind": [*training, *["late"] * 20],
            "side": ["l", "r"] * 50,
            "tags": ["a|b", "a", None, "b"] * 25,
            "click": [0, 1] * 50,
        }
    )
    return opened(frame, holdout={"method": "last"})


def test_rare_and_unseen_values_share_a_row(data, monkeypatch):
    monkeypatch.setattr(counting, "_BLOCK_ROWS", 7)
    vocabulary = count_vocabulary(data, Features(min_count=3))

    def rows(name, *values):
        return vocabulary.rows(data.schema.encode_rows([{name: value} for value in values])[1])

    kinds = rows("kind", "rare1", "rare2", "late", None, "common", "usual")
    assert kinds[:, 0].tolist() == [1, 1, 1, 2, 3, 4]
    assert rows("side", "unseen", None)[:, 1].tolist() == [0, 0]
    missing, one, two = rows("tags", None, "a", "b|a")[:, 2:].tolist()
    assert missing[1] == one[1] == 0 and two[1] == one[0] and len({0, missing[0], *two}) == 4
    trained = vocabulary.rows(data.train.read(0, 80).keys)
    assert np.unique(trained).tolist() == list(range(vocabulary.size))


def test_hashing_fills_a_capped_table(data):
    vocabulary = count_vocabulary(data, Features(hash_rows=20))
    rows = vocabulary.rows(data.schema.encode_rows([{"kind": n} for n in range(500)])[1])
    assert vocabulary.size == 20 and set(rows[:, 0]) == set(range(4, 20))
    assert (rows[:, 1:] == [2, 3, 0]).all()
    with pytest.raises(ConfigError, match="at least 5"):
        count_vocabulary(data, Features(hash_rows=4))


def test_the_first_format_keeps_opening_and_a_newer_one_is_refused():
    arrays = map_arrays(Path(__file__).parent / "formats/vocabulary-1.safetensors")
    keys = hash_values("sku", ["unseen", None, "007", "7"])
    assert Vocabulary(arrays).rows(keys[:, None])[:, 0].tolist() == [1, 2, 3, 4]
    with pytest.raises(StorageError, match="Upgrade"):
        Vocabulary(arrays | {"header": np.array([2, 5, 0])})
