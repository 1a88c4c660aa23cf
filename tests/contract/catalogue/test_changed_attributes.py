import shutil
from pathlib import Path

import pytest

from rankline_contract.catalogue.changed_attributes import FILE, ChangedAttributes, read, write
from rankline_contract.catalogue.conditions import ItemChange
from rankline_contract.errors import StorageError

STORED = Path(__file__).parents[2] / "formats" / "changed-attributes1.jsonl"
HEADER = '{"format_version": 1, "version": 40}\n'


def test_a_stored_file_opens_and_only_later_changes_are_applied_again(tmp_path):
    applied = []
    followed = ChangedAttributes(tmp_path, applied.append)
    shutil.copy(STORED, tmp_path / FILE)
    followed.refresh()
    earlier = STORED.read_text().splitlines(keepends=True)[1:]
    write(tmp_path / FILE, 40, ['[40,"i1","price",2]\n', *earlier])
    followed.refresh()
    assert applied == [
        [
            ItemChange("i1", {"tags": ["a", 1]}, time=10),
            ItemChange("i2", {"topic": None}, time=20),
            ItemChange('é"\n', {"price": 3.5}, time=30),
        ],
        [ItemChange("i1", {"price": 2}, time=40)],
    ]


@pytest.mark.parametrize(
    "content", ["", "[", '{"format_version": 2}', HEADER + "[40]", HEADER + '[40,"i1","pri']
)
def test_a_damaged_file_is_refused_by_name_and_applies_nothing(tmp_path, content, caplog):
    applied = []
    followed = ChangedAttributes(tmp_path, applied.append)
    (tmp_path / FILE).write_text(content)
    followed.refresh()
    assert not applied and FILE in caplog.text
    with pytest.raises(StorageError, match=FILE):
        read(tmp_path / FILE)
