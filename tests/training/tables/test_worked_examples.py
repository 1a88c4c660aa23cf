"""Figures worked out by hand from the rules of PaddlePaddle's tables."""

import numpy as np
import pytest
import torch
from pytest import approx

from rankline_contract.served_tables import ServedTables
from rankline_training.tables import DataNorm, DenseRule, TableConfig, write_base, write_delta
from rankline_training.tables.rows import owners_of, shards_of
from rankline_training.tables.table import _grow_older

ADAM_STATE = [0.14, -0.13, 0.001249, 0.004246, 1 - 0.9**2, 1 - 0.999**2]


@pytest.mark.parametrize(
    ("rule", "first", "second", "state"),
    [
        ("naive", [0.05, -0.1], [0.025, -0.125], []),
        ("adagrad", [0.075, -0.15], [0.0522571, -0.1727429], [0.875]),
        ("std_adagrad", [0.075, -0.15], [0.0509808, -0.1716506], [0.5, 1.25]),
        ("adam", [0.099, -0.199], [0.0980678, -0.1985305], ADAM_STATE),
    ],
)
def test_optimisers(tables, rule, first, second, state):
    settings = {
        "accessor_class": "DownpourUnitAccessor",
        "paddle": {"embedx_sparse_optimizer": rule},
    }
    source, table = tables(**settings), tables(**settings)
    source.give(7, shows=100)
    [rows] = source.whole_table().chunks()
    rows.values[:2] = 0.1, -0.2
    table.whole_table().insert(rows)

    table.give(7, shows=2, gradients=[0, 1, -2])
    assert table.pull(7)[0, 1:] == approx(first, 1e-5)
    table.give(7, shows=1, gradients=[0, 0.5, 0.5])
    assert table.dump()[7]["embedx"] == approx(second + state, 1e-5)


def shrink(table):
    """Paddle's examples take the two halves of `end_day` apart."""
    table._sweep(table._decay)


def age(table):
    table._sweep(_grow_older)
    table._next_day()


def test_admission_and_a_decayed_vector_survives_a_save(tables, tmp_path):
    table = tables()
    table.give(7, 50, 4, gradients=1)
    assert table.config.score(50, 4) == approx(8.6)
    assert table.pull(7)[0].tolist() == approx([-0.001, 0, 0])
    assert table.dump()[7]["embedx"] == []

    table.give(7, 6, 1, gradients=1000)
    *vector, g2sum = table.dump()[7]["embedx"]
    assert g2sum == 0 and all(0 < abs(value) <= 1e-4 for value in vector)

    shrink(table.whole_table())
    table.save(tmp_path)
    loaded = tables()
    loaded.load(tmp_path)
    row = loaded.dump()[7]
    assert table.config.score(row["show"], row["click"]) == approx(9.898)
    assert loaded.pull(7)[0, 1:].tolist() == vector


@pytest.mark.parametrize(("shows", "clicks"), [(100, 0), (10, 10)])
def test_the_threshold_is_a_score(tables, shows, clicks):
    table = tables()
    for _ in range(shows):
        assert table.statistics()["admitted"] == 0
        table.give(7, 1, clicks > 0)
    assert table.statistics()["admitted"] == 1


@pytest.mark.parametrize("table_class", ["DownpourSparseTable", "DownpourSparseSSDTable"])
def test_ageing(tables, tmp_path, table_class):
    table = tables(table_class=table_class, enable_cache=False)
    table.give([1, 2, 3], shows=[8, 1, 20], clicks=[0, 1, 2])
    died, bases = {}, {1: [], 2: [], 3: []}
    for day in range(1, 34):
        before = table.dump()
        shrink(table.whole_table())
        for key in before.keys() - table.dump().keys():
            row = before[key]
            died[key] = day, 0.98 * table.config.score(row["show"], row["click"])
        write_base(table, tmp_path)
        for key in ServedTables([tmp_path]).keys().tolist():
            bases[key].append(day)
        age(table.whole_table())
    assert died == {1: (1, approx(0.784)), 2: (12, approx(0.784717)), 3: (32, approx(1.990756))}
    assert bases == {1: [], 2: [], 3: list(range(1, 18))}


def test_what_a_delta_and_a_base_take(tables, tmp_path):
    table = tables()
    table.give([1, 2, 4], shows=[35, 36, 35])
    write_base(table, tmp_path / "old")
    table.give(4, shows=3, gradients=1)
    for _ in range(17):
        age(table.whole_table())
    # (score, gained, unseen days): (3.8, 0.3, 0), (3.8, 0.2, 0), (1, 1, 0) and (3.8, 0.3, 17)
    table.give([1, 2, 3], shows=[3, 2, 10], gradients=1)

    write_base(table, tmp_path / "base")
    assert ServedTables([tmp_path / "base"]).keys().tolist() == [1, 2]
    counts = write_delta(table, ServedTables([tmp_path / "old"]), tmp_path / "delta")
    assert counts == {"served_rows": 2, "written": 1, "held_back": 1, "removed": 1}
    found = ServedTables([tmp_path / "old", tmp_path / "delta"]).find(np.uint64([1, 2, 3, 4]))
    assert (found.first_order != 0).tolist() == [True, False, False, False]


def test_dense_adam():
    weight = torch.ones(1, requires_grad=True)
    rule = DenseRule([weight], TableConfig.from_paddle({"dense_learning_rate": 0.1}))
    for gradient, expected in [(2.0, 0.999), (-1.0, 0.9983802)]:
        weight.grad = torch.tensor([gradient])
        rule.step()
        assert weight.item() == approx(expected, abs=2e-7)
    assert rule.state[weight]["squares"].item() == approx(4.9996)
    assert rule.state[weight]["momentum"].item() == approx(0.0098, 1e-5)


def test_data_norm():
    norm, batch = DataNorm(1, TableConfig()), torch.tensor([[1.0], [2.0], [6.0]])
    assert torch.equal(norm(batch), batch)
    sums = [norm.count.item(), norm.total.item(), norm.squares.item()]
    assert sums == approx([10002.99, 9, 10040.99003], 1e-12)
    assert norm.eval()(batch)[2].item() == approx(5.987738)


def test_sharding():
    assert np.bincount(owners_of(np.arange(67, dtype=np.uint64), 67, 4)).tolist() == [
        17,
        17,
        17,
        16,
    ]
    keys = np.array([1000, 2**64 - 1], np.uint64)
    assert shards_of(keys, 67).tolist() == [62, 16]
    assert owners_of(keys, 67, 4).tolist() == [3, 0]
    assert set(owners_of(np.arange(10, dtype=np.uint64), 10, 6).tolist()) == {0, 1, 2, 3, 4}
