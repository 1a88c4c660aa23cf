import os

import pytest

from rankline_releases.triton_config import batching_model
from rankline_server.common import cores
from rankline_server.supervisor.triton.hosting import _fit_to_cores


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "9000000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_container_has_the_cores_of_its_quota(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("usable", "exported", "edited", "expected"),
    [(1, None, 1, 1), (6, None, 1, 3), (64, None, 1, 4), (64, 1, 1, 1), (64, None, 2, 2)],
)
def test_instances_follow_the_cores_unless_chosen(monkeypatch, usable, exported, edited, expected):
    monkeypatch.setattr(cores, "usable_cores", lambda: usable)
    config = batching_model("r1_retrieve", "onnxruntime", exported, scoring=False)
    config.instance_group[0].count = edited
    _fit_to_cores(config)
    assert config.instance_group[0].count == expected
