import json

import numpy as np
import pytest

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.served_tables import ServedTables
from rankline_training.tables import read_hot_keys, unpack, write_base, write_delta
from rankline_training.tables.publishing import LONGEST_WAIT


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == other.dtype == np.float32
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize(
    ("widths", "table_class"),
    [((4, 4), "DownpourSparseTable"), ((2, 9), "DownpourSparseSSDTable")],
)
def test_a_week_of_churn(tables, tmp_path, widths, table_class):
    slots, random = [0] + [1] * 10, np.random.default_rng(0)
    settings = {"embedx_threshold": 3, "initial_range": 0.1, "delta_threshold": 0.05}
    settings |= {"table_class": table_class, "delete_after_unseen_days": 2, "delta_keep_days": 2}
    chain, sizes, removed, seen = [], [], 0, []
    for day in range(7):
        table = tables(widths, slots, **settings)
        if day:
            table.warm_start(tmp_path / f"run-{day - 1}")
        for _ in range(8):
            ids = random.zipf(1.2, (256, 11)) % 3000
            ids[ids > 100] += day * 3000  # Popular ids stay, and the others last a day.
            keys = ((2 * ids + slots) * (random.random(ids.shape) < 0.8)).astype(np.uint64)
            first_order, vectors = table(keys)
            (first_order.sum(1) + vectors.sum(1) - 1).square().mean().backward()
            table.push(random.random(256) < 0.3, 256)
        seen.append(keys)
        table.save(tmp_path / f"run-{day}")
        sizes.append(len(table))
        if day == 3:
            continue  # This night's export never ran.
        target = tmp_path / f"served-{day}"
        counts = (
            write_delta(table, ServedTables(chain), target) if day else write_base(table, target)
        )
        chain.append(target)
        removed += counts["removed"]
        write_base(table, tmp_path / "fresh")
        served, fresh = ServedTables(chain), ServedTables([tmp_path / "fresh"])
        assert np.array_equal(served.keys(), fresh.keys())
        for batch in (np.concatenate(seen), keys[:1], keys[:0]):
            assert_same(served.pooled(batch, slots), fresh.pooled(batch, slots))
            assert_same(served.pooled(batch, slots), table.offline(batch))
    assert removed > 100 and served.pooled(keys, slots)[1].any()
    assert sizes[2] > 1.5 * sizes[0] and max(sizes[3:]) < 1.05 * min(sizes[3:])


def test_a_day_that_touches_one_key_in_a_hundred_makes_a_small_delta(tables, tmp_path):
    table, keys = tables((8,)), np.arange(1, 50_001)
    table.give(keys, shows=keys % 200 + 20)
    write_base(table, tmp_path / "base")
    table.end_day()
    table.give(keys[::100], shows=5, gradients=1)
    counts = write_delta(table, ServedTables([tmp_path / "base"]), tmp_path / "delta")
    assert counts == {"served_rows": 50_000, "written": 500, "removed": 0, "held_back": 0}
    assert size_of(tmp_path / "delta") < 0.05 * size_of(tmp_path / "base")


@pytest.fixture
def published(tables, tmp_path):
    table = tables(cache_rate=0.05, cache_file_num=4)
    table.give(range(1, 701), shows=np.arange(1, 701) + 40, gradients=1)
    write_base(table, tmp_path / "base")
    return table


def test_a_small_change_waits_but_not_for_ever(published, tmp_path):
    keys, chain, waiting = np.arange(1, 701, dtype=np.uint64)[:, None], [tmp_path / "base"], []
    published.give(keys[:, 0], gradients=1)
    for night in range(LONGEST_WAIT):
        counts = write_delta(published, ServedTables(chain), tmp_path / str(night))
        chain.append(tmp_path / str(night))
        waiting.append(counts["held_back"])
    assert waiting[0] > 550 and waiting[-1] == 0
    assert_same(ServedTables(chain).pooled(keys, [0]), published.offline(keys))


def test_new_newly_admitted_and_restarted_rows_never_wait(published, tables, tmp_path):
    served = ServedTables([tmp_path / "base"])
    published.give([*range(50, 60), *range(1001, 1011)], shows=20)
    assert write_delta(published, served, tmp_path / "delta", threshold=1e9)["written"] == 20
    restarted = tables()
    restarted.give(range(1, 21), shows=30, gradients=5)
    counts = write_delta(restarted, served, tmp_path / "delta", threshold=1e9)
    assert (counts["written"], counts["removed"]) == (20, 680)


def test_a_key_under_features_of_two_widths_is_served_as_it_was_trained(tables, tmp_path):
    table, keys = tables((2, 4)), np.array([[1, 1], [2, 2], [3, 3]], np.uint64)
    table.give([1, 2, 3], shows=200, features=[0, 1, 0])
    write_base(table, tmp_path)
    assert_same(ServedTables([tmp_path]).pooled(keys, [0, 1]), table.offline(keys))


def test_hot_keys_are_the_most_shown(published, tables, tmp_path, small_chunks):
    with small_chunks(20):
        write_base(published, tmp_path / "base")
    hot = read_hot_keys(tmp_path / "base")
    assert hot["keys"].tolist() == list(range(700, 665, -1)) and hot["shows"][0] == 740
    rows = np.column_stack([hot["first_order"], hot["vectors"]])
    assert np.array_equal(rows, published.pull(*hot["keys"]))
    assert len(list((tmp_path / "base").glob("hot-*"))) == 4

    table = tables(enable_cache=False)
    table.give(1, shows=200)
    write_base(table, tmp_path / "base")
    assert len(read_hot_keys(tmp_path / "base")["keys"]) == 0


def test_packed_saves_are_smaller_and_unpack_to_the_same(published, tmp_path, small_chunks):
    keys = np.arange(800, dtype=np.uint64)[:, None]
    with small_chunks(300):
        write_base(published, tmp_path / "packed", packed=True)
    assert len(list((tmp_path / "packed").glob("rows-*.gz"))) == 3
    assert size_of(tmp_path / "packed") < size_of(tmp_path / "base")
    with pytest.raises(StorageError, match="packed for shipping"):
        ServedTables([tmp_path / "packed"])
    for copy in ("here", "there"):
        unpack(tmp_path / "packed", tmp_path / copy)
    published.give(range(690, 720), shows=200, gradients=1)
    write_delta(published, ServedTables([tmp_path / "here"]), tmp_path / "next", packed=True)
    unpack(tmp_path / "next", tmp_path / "next")
    served = ServedTables([tmp_path / "there", tmp_path / "next"])
    assert_same(served.pooled(keys, [0]), published.offline(keys))
    assert read_hot_keys(tmp_path / "next")["keys"][0] == 700


def test_a_broken_chain_is_refused(published, tables, tmp_path):
    base, first, second = (tmp_path / name for name in ("base", "first", "second"))
    write_delta(published, ServedTables([base]), first)
    write_delta(published, ServedTables([base, first]), second)
    assert json.loads((second / "tables.json").read_text())["base"] == ServedTables([base]).id
    for folders, message in [
        ([base, second], "every delta since"),
        ([first], "holds a delta, not a base"),
        ([base, base], "holds a base, not a delta"),
        ([tmp_path], "missing"),
        ([], "need a base"),
    ]:
        with pytest.raises(StorageError, match=message):
            ServedTables(folders)
    with pytest.raises(ConfigError, match="new folder"):
        write_delta(published, ServedTables([base, first]), first)
    with pytest.raises(ConfigError, match="Write a base"):
        write_delta(tables((3,)), ServedTables([base]), second)
    [path] = base.glob("served-*")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StorageError, match="damaged"):
        ServedTables([base])
