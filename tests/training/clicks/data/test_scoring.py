import numpy as np
import polars as pl
import pytest

from rankline_contract.errors import DataError
from rankline_training.clicks.data import scoring_batches
from rankline_training.reading import Columns, write_table


def test_rows_come_back_as_they_were(opened, whole, impressions, tmp_path):
    data = opened(impressions)
    given = impressions.drop("click").with_columns(pl.col("tags").str.split("|"), remark=7)
    given.write_parquet(tmp_path / "in.parquet")
    ((frame, (numbers, keys)),) = scoring_batches(tmp_path / "in.parquet", data.schema)
    assert frame.equals(given)
    assert np.array_equal(data.schema.scale(numbers), whole(data)[1]) and np.array_equal(
        keys, whole(data)[2]
    )
    write_table([frame], tmp_path / "out.csv")
    ((_, (_, again)),) = scoring_batches(tmp_path / "out.csv", data.schema)
    assert np.array_equal(again, keys)
    with pytest.raises(DataError, match=r"needs the column.*'age'"):
        list(scoring_batches(given.drop("age"), data.schema))


@pytest.mark.parametrize("counts,categories,label", [(13, 26, None), (2, 1, "1")])
def test_files_with_no_header_with_and_without_labels(
    opened, whole, tmp_path, counts, categories, label
):
    rows = [
        [str(n % 2), *[str(n * n % 31)] * counts, *[f"a{n % 7}"] * categories] for n in range(40)
    ]

    def save(name, start):
        (tmp_path / name).write_text("\n".join("\t".join(row[start:]) for row in rows))
        return tmp_path / name

    data = opened(save("day", 0), columns=Columns(label=label), holdout={"method": "last"})
    for start in (0, 1):
        ((frame, (numbers, keys)),) = scoring_batches(save("in", start), data.schema)
        assert frame.rows() == [tuple(row[start:]) for row in rows]
        assert np.array_equal(data.schema.scale(numbers), whole(data)[1]) and np.array_equal(
            keys, whole(data)[2]
        )
    with pytest.raises(DataError, match="no header"):
        list(scoring_batches(save("in", 2), data.schema))
