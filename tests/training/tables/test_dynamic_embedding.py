import numpy as np
import pytest
import torch
from pytest import approx

from rankline_contract.errors import ConfigError, DataError, StorageError

SGD = {
    "accessor_class": "DownpourUnitAccessor",
    "embedx_threshold": 0,
    "paddle": {
        "embed_sparse_optimizer": "naive",
        "embedx_sparse_optimizer": "naive",
        "embedx_sparse_initial_range": 0.5,
    },
}
KEY = np.array([[7]], np.uint64)


def learn(table, keys, labels=1):
    sum(output.sum() for output in table(keys)).backward()
    table.push(labels)


@pytest.mark.parametrize("widths", [(3, 5), (16, 16), (8, 21)])
def test_it_learns_as_a_static_embedding_does(tables, widths):
    table, random = tables(widths, [0, 1, 1, 1], **SGD), np.random.default_rng(0)
    table.give(range(1, 21), features=np.arange(20) // 10)
    static = torch.tensor(table.pull(*range(21)), requires_grad=True)
    shows, clicks = np.ones(21), np.zeros(21)
    for _ in range(5):
        ids = np.column_stack([random.integers(1, 11, 16), random.integers(11, 21, (16, 3))])
        ids[random.random(ids.shape) < 0.2] = 0
        labels = torch.tensor(random.integers(2, size=16))
        rows = static[ids] * torch.tensor(ids > 0)[..., None]
        single, bag = rows[:, 0], rows[:, 1:].sum(1)
        expected = (
            torch.stack([single[:, 0], bag[:, 0]], 1),
            torch.cat([single[:, 1 : 1 + widths[0]], bag[:, 1 : 1 + widths[1]]], 1),
        )
        found = table(ids.astype(np.uint64))
        torch.testing.assert_close(found, expected)
        for first_order, vectors in (found, expected):
            (first_order.sum(1) + vectors.sin().mean(1) - labels).square().mean().backward()
        table.push(labels, 16)
        static.data -= 0.05 * 16 * static.grad
        static.grad = None
        np.add.at(shows, ids, 1)
        np.add.at(clicks, ids, labels.numpy()[:, None].repeat(4, 1))
    counters = {key: (row["show"], row["click"]) for key, row in table.dump().items()}
    assert counters == {key: (shows[key], clicks[key]) for key in range(1, 21)}
    assert not list(table.parameters()) and not table.state_dict()


def test_looking_creates_and_keeps_nothing(tables):
    table = tables()
    table(KEY)[0].sum().backward()
    table.zero_grad()
    assert not table(KEY)[1].any()
    with pytest.raises(ConfigError, match="nothing to push"):
        table.push(1)
    assert not table.eval()(KEY)[1].requires_grad
    assert len(table) == 0 and table


def test_several_batches_make_one_push(tables):
    table = tables()
    first, second = table(KEY)[0], table(np.array([[7], [8]], np.uint64))[0]
    second.sum().backward()
    (3 * first).sum().backward()
    with pytest.raises(DataError, match="2 labels for the 3 examples"):
        table.push(np.zeros(2))
    table.push(np.array([0, 0, 1]))
    rows = table.dump()
    assert [(rows[key]["show"], rows[key]["click"]) for key in (7, 8)] == [(2, 0), (1, 1)]
    assert rows[7]["embed"] == approx([-0.05 * 2, 4])


def test_a_window_sums_its_batches_into_one_step(tables, tmp_path):
    table = tables(options={"window": 3})
    for step in range(4):
        assert len(table) == (step == 3)
        learn(table, KEY)
    assert table(KEY)[0].item() == approx(-0.05)
    table.save(tmp_path)
    table.load(tmp_path)
    assert table.dump()[7]["show"] == 4


def test_starting_vectors_depend_on_seed_and_key_alone(tables):
    keys, found = np.arange(1, 20_001), []
    for seed, order, shards in [(1, keys, 1), (1, keys[::-1], 9), (2, keys, 1)]:
        table = tables((8,), seed=seed, shard_num=shards, embedx_threshold=0, initial_range=1)
        for part in np.array_split(order, 7):
            table.give(part)
        found.append(table.pull(*keys)[:, 1:])
    assert np.array_equal(found[0], found[1])
    columns = np.column_stack([found[0], np.roll(found[0], 1, 0), found[2]])
    assert np.abs(np.corrcoef(columns.T) - np.eye(24)).max() < 0.04
    assert np.quantile(found[0], [0, 0.25, 0.5, 1]) == approx([-1, -0.5, 0, 1], abs=0.01)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_gradient_that_is_not_finite_changes_no_weight(tables, bad):
    table = tables(embedx_threshold=0)
    table.give([1, 2])
    before = table.dump()
    with pytest.warns(RuntimeWarning, match="not finite"):
        table.give([1, 2], gradients=[[1, 1, bad], [1, 1, 1]])
    after = table.dump()
    assert after[1] == before[1] | {"show": 2, "earned": approx(0.2)}
    assert after[2]["embedx"] != before[2]["embedx"]
    assert table.statistics()["non_finite_gradients"] == 1


def test_counters_pass_the_limit_of_float32(tables):
    table = tables()
    table.give(7, shows=2**24)
    table.give(7)
    assert table.dump()[7]["show"] == 2**24 + 1


def test_short_rows_take_no_vector_memory_and_freed_vectors_are_reused(tables):
    table, keys = tables((64,), delete_after_unseen_days=0), np.arange(1, 30_001)
    table.give(keys)
    assert table.statistics()["memory_bytes"] < 52 * len(keys)
    sizes = []
    for day in range(4):
        table.give(keys + day * len(keys), shows=200)
        table.end_day()
        sizes.append(table.statistics()["memory_bytes"])
    assert sizes[0] > 260 * len(keys) and sizes[1] == sizes[2] == sizes[3]


def test_cold_rows_go_to_disk_and_come_back(tables, tmp_path):
    on_disk = {"table_class": "DownpourSparseSSDTable", "options": {"disk_folder": tmp_path}}
    table, twin, keys = tables((16,), **on_disk), tables((16,)), np.arange(1, 20_001)
    for each in (table, twin):
        each.give(keys, shows=keys % 200 + 10, gradients=1)
        each.end_day()
        each.give(keys[:100])
    assert table.end_day() == twin.end_day() | {"demoted": 19_900}
    assert table.statistics()["on_disk"] == 19_900
    for each in (table, twin):
        each.give(keys[-100:], gradients=1)
    assert table.statistics()["on_disk"] == 19_800
    assert np.array_equal(table.pull(*keys), twin.pull(*keys))
    assert table.statistics()["on_disk"] == 0 and not list(tmp_path.iterdir())

    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="another disk_folder"):
        tables(table_class="DownpourSparseSSDTable", options={"disk_folder": tmp_path / "file"})


def test_outputs_follow_the_module(tables):
    table = tables().to(torch.float64)
    assert table(KEY)[1].dtype == torch.float64
    learn(table, KEY)
    assert table.pull(7)[0, 0] == approx(-0.05)
    assert {output.device.type for output in table.to("meta")(KEY)} == {"meta"}


def test_empty_and_strided_batches(tables):
    table = tables((2, 2))
    learn(table, np.zeros((0, 2), np.uint64))
    learn(table, np.zeros((3, 2), np.uint64))
    assert len(table) == 0
    keys = np.arange(1, 9, dtype=np.uint64).reshape(2, 4)
    keys.flags.writeable = False
    learn(table, keys.T[::2])
    assert {key: row["feature"] for key, row in table.dump().items()} == {1: 0, 5: 1, 3: 0, 7: 1}


def test_mistakes_are_explained(tables):
    table = tables()
    for keys in (KEY.astype(np.int64), KEY[0], np.ones((1, 2), np.uint64), [[7]], torch.ones(1, 1)):
        with pytest.raises(DataError, match=r"uint64 array \[B, 1\]"):
            table(keys)
    for label in (-1, 2, np.nan):
        with pytest.raises(DataError, match="between 0 and 1"):
            learn(table, KEY, label)
    for widths, slots in [((0,), [0]), ((1.5,), [0]), ((), []), ((2, 2), [0]), ((2, 2), [1, 0])]:
        with pytest.raises(ConfigError):
            tables(widths, slots)
    for options in ({"sharing": "yes"}, {"window": 0}, {"staleness": -1}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            tables(options=options)
