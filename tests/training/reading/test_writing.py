import csv

import polars as pl
import pytest

from rankline_contract.errors import DataError
from rankline_training.reading import write_table


def test_csv_cells_cannot_become_formulas(tmp_path):
    risky = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =1", "\tx"]
    write_table([pl.DataFrame({"=id": [*risky, "-5", "007"]})], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        cells = [row[0] for row in csv.reader(file)]
    assert cells == ["'=id", *(f"'{cell}" for cell in risky), "-5", "007"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_batches_are_joined_and_a_failure_keeps_the_old_file(tmp_path, suffix):
    path, frame = tmp_path / f"out.{suffix}", pl.DataFrame({"id": ["a", "b"], "score": [0.5, -1]})

    def failing():
        yield frame[:1]
        raise DataError("stopped")

    write_table([frame[:1], frame[1:]], path)
    with pytest.raises(DataError, match="stopped"):
        write_table(failing(), path)
    assert getattr(pl, f"read_{suffix}")(path).equals(frame)
    assert list(tmp_path.iterdir()) == [path]


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"\.csv or \.parquet"):
        write_table([], tmp_path / "out.xlsx")
