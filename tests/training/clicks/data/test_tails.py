"""A warm start leaves out the rows that an earlier run's file had."""

import numpy as np
import polars as pl
import pytest

from rankline_training.clicks.data import Features, Holdout, open_rows, tails
from rankline_training.reading import Columns

RANDOM = np.random.default_rng(0)
ROWS = pl.DataFrame(
    {"click": RANDOM.integers(0, 2, 2000), "site": RANDOM.choice(list("abc"), 2000), "same": "x"}
).with_columns(price=RANDOM.random(2000))


@pytest.fixture
def opened(tmp_path):
    def read(rows, earlier=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        known = {"schema": earlier.schema, "learned": [earlier.tail]} if earlier else {}
        return open_rows(rows, Columns(), Features(), Holdout(), 0, folder, **known)

    return read


@pytest.mark.parametrize("start", [0, 700, 1000])
def test_a_growing_file_or_a_sliding_window_gives_only_its_new_rows(opened, start):
    earlier = opened(ROWS[:1000])
    later, alone = opened(ROWS[start:], earlier), opened(ROWS[1000:], earlier)
    assert sum(later.skipped.values()) == 1000 - start
    assert np.array_equal(later.test.read(0, 999).numbers, alone.test.read(0, 999).numbers)
    assert later.sample == alone.sample


def test_the_same_file_again_is_called_another_pass(opened):
    again = opened(ROWS, opened(ROWS))
    assert not again.skipped and "another pass" in again.notes[-1]


def test_a_tail_is_found_across_segments_unless_it_repeats_itself():
    hashes = RANDOM.integers(0, 2, 1000).astype(np.uint64)
    for end in (128, 130, 501, 1000):
        assert tails.rows_through([tails.tail(hashes[:end])], np.split(hashes, 20)) == end
    assert tails.tail(np.sort(hashes)) is None and tails.tail(hashes[:100]) is None
