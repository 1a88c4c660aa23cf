"""Each form of live.json keeps opening. Never edit the files in live/."""

import json
import shutil
from pathlib import Path

import pytest

from rankline_contract.base.files import write_json
from rankline_contract.errors import StorageError
from rankline_contract.manifest import live as live_format
from rankline_contract.manifest.live import Live, read_live

STORED = Path(__file__).parent / "live"


def opened(name, folder):
    shutil.copyfile(STORED / name, folder / "live.json")
    live = read_live(folder)
    write_json(folder / "live.json", live.to_json())
    assert read_live(folder) == live and live.to_json()["format_version"] == 2
    return live


def test_version_1_has_a_pin_and_a_variant_with_no_traffic(tmp_path):
    live = opened("version1-held.json", tmp_path)
    assert live.held and live.numbers == {"live": 3, "next": 5} and live.shares["live"] == 1
    plain = {"format_version": 1, "entry_model": "recommend", "number": 3, "earlier": [1]}
    write_json(tmp_path / "live.json", plain)
    assert read_live(tmp_path) == Live("recommend", 3, [1])


def test_version_2_splits_traffic(tmp_path):
    live = opened(f"version{live_format.FORMAT_VERSION}.json", tmp_path)
    assert live.numbers == {"live": 3, "canary": 5, "same": 3} and not live.held
    assert live.shares == {"live": 0.8, "canary": 0.1, "same": 0.1}


@pytest.mark.parametrize(
    "change",
    [
        {"variants": []},
        {"variants": {"live": {"number": 1, "slots": []}}},
        {"variants": {"a b": {"number": 1, "slots": []}}},
        {"variants": {"a": {"number": 0, "slots": []}}},
        {"variants": {"a": {"number": 1, "share": 0.5}}},
        {"variants": {"a": {"number": 1, "slots": [[0, 10_001]]}}},
        {"variants": {"a": {"number": 1, "slots": [[0, 0.5]]}}},
        {"variants": {name: {"number": 1, "slots": [[0, 9]]} for name in "ab"}},
        {"salt": ""},
        {"salt": 7},
        {"held": "no"},
        {"number": 1e999},
    ],
    ids=json.dumps,
)
def test_a_wrong_edit_is_refused(tmp_path, change):
    content = json.loads((STORED / "version2.json").read_text())
    (tmp_path / "live.json").write_text(json.dumps(content | change))
    with pytest.raises(StorageError, match=r"live\.json is damaged"):
        read_live(tmp_path)
