import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.served_tables import ServedTables
from rankline_training.tables import read_hot_keys, unpack, write_base

HERE = Path(__file__).parent


@pytest.fixture
def saved(tables, tmp_path):
    table = tables()
    table.give(range(1, 101), shows=np.arange(1, 101) * 2, gradients=1)
    table.save(tmp_path / "old")
    return table


def test_a_kill_at_any_point_leaves_the_old_save_or_the_new(saved, tables, tmp_path):
    old = saved.dump()
    saved.give(range(50, 121), gradients=2)
    saved.save(tmp_path / "new")
    subprocess.run([sys.executable, HERE / "killed_saves.py", tmp_path], check=True, timeout=300)
    outcomes, new, loaded = [], saved.dump(), tables()
    for folder in sorted(tmp_path.glob("killed-*")):
        loaded.load(folder)
        outcomes.append([old, new].index(loaded.dump()))
        loaded.save(folder)
        assert len(list(folder.iterdir())) == 2, "the next save clears what the killed one left"
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 10 and outcomes.count(1) > 2


def test_files_hold_runs_of_shards_and_other_files_stay(saved, tmp_path, small_chunks):
    (tmp_path / "old" / "notes.txt").touch()
    with small_chunks(40):
        saved.save(tmp_path / "old")
    files = json.loads((tmp_path / "old" / "tables.json").read_text())["files"]
    assert [file["shards"] for file in files] == [[1, 40], [41, 80], [81, 100]]
    assert all(file["name"].endswith(".gz") for file in files)
    assert (tmp_path / "old" / "notes.txt").exists()


def test_a_warm_start_ends_yesterday(saved, tables, tmp_path):
    today = tables()
    assert today.warm_start(tmp_path / "old") == {"deleted": 4, "demoted": 0, "rows": 96}
    assert today.dump()[100]["unseen_days"] == 1 and today.dump()[100]["show"] == 196


def edit(**changes):
    def change(folder):
        path = folder / "tables.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("rows-*")).unlink(), "is missing"),
        (lambda folder: next(folder.glob("rows-*")).write_bytes(b"x"), "checksum"),
        (lambda folder: (folder / "tables.json").write_text("{"), "damaged"),
        (edit(format_version=2), "Upgrade Rankline"),
        (edit(files=[]), "does not list every file"),
        (edit(files=[{"name": "../other"}]), "its own folder"),
        (edit(kind="base"), "holds a base, not a checkpoint"),
        (edit(days=None), "damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_rows_stay(saved, tmp_path, damage, message):
    before = saved.dump()
    damage(tmp_path / "old")
    with pytest.raises(StorageError, match=message):
        saved.load(tmp_path / "old")
    assert saved.dump() == before


def test_other_shapes_and_folders_are_refused(saved, tables, tmp_path):
    with pytest.raises(ConfigError, match=r"widths \[2\], and these settings give \[3\]"):
        tables((3,)).load(tmp_path / "old")
    with pytest.raises(ConfigError, match="optimizer adagrad"):
        tables(accessor_class="DownpourSparseValueAccessor").load(tmp_path / "old")
    with pytest.raises(StorageError, match="holds a checkpoint"):
        write_base(saved, tmp_path / "old")
    with pytest.raises(StorageError, match="Cannot write"):
        saved.save(tmp_path / "old" / "tables.json" / "below")
    edit(widths=[3])(tmp_path / "old")
    with pytest.raises(StorageError, match="not those of its rows"):
        tables((3,)).load(tmp_path / "old")


def test_format_1_still_opens(tables, tmp_path):
    """The folder is never written again. Its delta changes one row, adds one and removes one."""
    stored = HERE / "format-1"
    expected = json.loads((stored / "expected.json").read_text())
    keys, table = np.array(expected["keys"], np.uint64), tables((2, 3), [0, 1, 1])
    table.load(stored / "checkpoint")
    assert {str(key): row for key, row in table.dump().items()} == expected["rows"]
    unpack(stored / "packed-delta", tmp_path)
    served = ServedTables([stored / "base", tmp_path])
    for outputs in (table.offline(keys), served.pooled(keys, [0, 1, 1])):
        assert [output.tolist() for output in outputs] == expected["pooled"]
    assert read_hot_keys(stored / "base")["keys"].tolist() == [2**64 - 1]
