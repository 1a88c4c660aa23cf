"""Real processes on loopback. ranks.py has what they do."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, Path(__file__).with_name("ranks.py"), folder], check=True)
    return folder


@pytest.fixture(scope="module")
def seen(root):
    return {path.stem: json.loads(path.read_text()) for path in root.glob("*.json")}


def rows_in(tables, folder):
    table = tables((4, 4, 6))
    table.load(folder)
    return table.dump()


def test_two_synchronous_ranks_equal_one(seen, tables, root):
    alone, shared = rows_in(tables, root / "alone"), rows_in(tables, root / "two")
    assert alone.keys() == shared.keys() and sum(bool(row["embedx"]) for row in alone.values()) > 99
    for key, row in alone.items():
        assert shared[key] == {name: pytest.approx(value, abs=1e-5) for name, value in row.items()}
    held = seen["two-0"]["rows"], seen["two-1"]["rows"]
    assert sum(held) == len(alone) and max(held) < 0.6 * len(alone)


def test_ranks_evaluate_different_numbers_of_batches(seen):
    for rank, batches in enumerate([2, 1]):
        expected = seen["alone-0"]["ten steps"][:batches]
        assert_allclose(seen[f"two-{rank}"]["ten steps"], expected, atol=1e-5)


def test_three_ranks_continue_from_two(seen, tables, root):
    alone = seen["alone-0"]
    assert alone["day"]["deleted"] and alone["morning"]["on_disk"]
    for rank in range(3):
        found = seen[f"three-{rank}"]
        assert found["day"] == alone["day"]
        assert_allclose(found["next day"], alone["next day"][:rank], atol=1e-5)
        for count in ("rows", "admitted", "servable", "on_disk"):
            for moment in ("morning", "statistics"):
                assert found[moment][count] == alone[moment][count]
    assert len(rows_in(tables, root / "three")) == alone["statistics"]["rows"]


def test_asynchronous_training_is_as_good(seen):
    labels = np.ravel(seen["alone-0"]["labels"]) > 0
    auc = {}
    for mode in ("sync", "async"):
        scores = np.ravel(seen["two-0"][mode])
        auc[mode] = (scores[labels, None] > scores[~labels]).mean()
    assert auc["sync"] > 0.75 and abs(auc["async"] - auc["sync"]) < 0.005, auc


def test_workers_run_ahead_of_their_pushes_up_to_the_staleness(seen, tables, root):
    for rank in ("two-0", "two-1"):
        assert seen[rank]["rows after three pushes"] == 0 and seen[rank]["fourth pull waited"]
    shows = sum(row["show"] for row in rows_in(tables, root / "async").values())
    assert shows == seen["two-0"]["shows"]


def test_data_norm_sums_over_ranks(seen):
    for rank in ("two-0", "two-1"):
        assert_allclose(seen[rank]["norm"], seen["alone-0"]["norm"], rtol=1e-12)


def test_mistakes_stop_every_rank(seen):
    for rank in ("two-0", "two-1"):
        assert "is missing" in seen[rank]["one bad folder"]
        assert "the same number of steps" in seen[rank]["uneven"]
        assert "only some of the rows" in seen[rank]["export"]
