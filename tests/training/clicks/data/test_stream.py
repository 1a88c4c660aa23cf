import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_training.clicks.data import Block, Stream, stream


class Numbered:
    """Rows whose key is their number. It counts what is read."""

    def __init__(self, count):
        self.count, self.rows_read = count, 0

    def __len__(self):
        return self.count

    def read(self, start, stop):
        numbers = np.arange(start, min(stop, self.count))
        self.rows_read += len(numbers)
        floats = numbers.astype(np.float32)
        return Block(floats, floats[:, None], numbers.astype(np.uint64)[:, None], len(numbers))


def numbers(blocks):
    return [block.keys[:, 0].tolist() for block in blocks]


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    count=st.integers(0, 500),
    size=st.integers(1, 130),
    ranks=st.integers(1, 4),
    step=st.integers(0, 12),
    options=st.fixed_dictionaries(
        {"seed": st.integers(0, 9), "shuffle": st.booleans(), "drop_last": st.booleans()}
    ),
)
def test_ranks_share_the_same_batches_from_any_step(count, size, ranks, step, options):
    with mock.patch.multiple(stream, CHUNK_ROWS=8, WINDOW_ROWS=100):
        alone = Stream(Numbered(count), size, **options)
        batches = numbers(alone)
        streams = [
            Stream(Numbered(count), size, rank=n, ranks=ranks, **options) for n in range(ranks)
        ]
        shares = [list(one.starting_at(step)) for one in streams]
    seen = [row for batch in batches for row in batch]
    assert len(set(seen)) == len(seen) == count - count % size * options["drop_last"]
    assert all(len(batch) == size for batch in batches[:-1])
    assert options["shuffle"] or seen == list(range(len(seen)))
    assert {len(one) for one in (alone, *streams)} == {len(batches)}
    for batch, *blocks in zip(batches[step:], *shares, strict=True):
        assert np.concatenate([block.labels for block in blocks]).tolist() == batch
        assert [row for share in numbers(blocks) for row in share] == batch
        assert {block.total for block in blocks} == {len(batch)}
        assert max(map(len, blocks)) - min(map(len, blocks)) <= 1


def test_the_order_follows_seed_and_epoch():
    def first(count, **options):
        return numbers([next(iter(Stream(Numbered(count), 16, **options)))])[0]

    for count in (100, 10**10):
        assert first(count) == first(count)
        assert first(count) != first(count, seed=1) != first(count, epoch=1) != first(count)


def test_every_batch_samples_the_whole_of_a_sorted_file():
    count = 600_000
    for batch in Stream(Numbered(count), 2000, seed=3):
        tenths = np.bincount((batch.labels * 10 // count).astype(int), minlength=10)
        assert tenths.min() > 120 and tenths.max() < 280


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_rank_reads_little_more_than_its_share(ranks):
    rows = Numbered(300_000)
    own = sum(map(len, Stream(rows, 1024, drop_last=True, rank=1, ranks=ranks)))
    assert own <= rows.rows_read < 1.4 * own


def test_the_thread_prepares_passes_errors_on_and_ends():
    def prepare(block):
        if block.labels[0] == 20:
            raise OSError("disk")
        return threading.current_thread()

    batches = Stream(Numbered(10**6), 10, shuffle=False, prepare=prepare)
    failing = iter(batches)
    assert next(failing) is next(failing) is not threading.current_thread()
    with pytest.raises(OSError, match="disk"):
        next(failing)
    dropped = batches.starting_at(3)
    thread = next(dropped)
    del dropped
    thread.join(60)
    assert not thread.is_alive()
