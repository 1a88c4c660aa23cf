import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.errors import StorageError
from rankline_training.clicks.config import ClickRecipe
from rankline_training.clicks.embeddings import table_files
from rankline_training.clicks.embeddings.batch import ClickBatch
from rankline_training.clicks.embeddings.static_table import StaticTable

SLOTS = (0, 1, 1, 1, 2)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 2**32 - 1), st.integers(1, 40), st.integers(1, 9), st.integers(1, 3))
def test_the_compiled_loops_equal_the_kernels_path(seed, size, width, labels):
    random = np.random.default_rng(seed)
    tables = [
        StaticTable(
            30,
            SLOTS,
            labels,
            ClickRecipe(width=width, seed=seed, table_damping=0.01),
            torch.device("cpu"),
        )
        for _ in range(2)
    ]
    tables[1].by_kernels = True
    start = tables[0].vectors.clone()
    for _ in range(3):
        rows = random.integers(20, size=(size, len(SLOTS)), dtype=np.int32)
        for table in tables:
            first_order, vectors = table(rows)
            (
                (first_order - torch.arange(3 * labels)).square().mean() + vectors.sin().mean()
            ).backward()
            table.update(ClickBatch(None, None, rows, size))
    for name, values in tables[0].columns().items():
        torch.testing.assert_close(values, tables[1].columns()[name], atol=1e-5, rtol=1e-4)
    assert not tables[0].vectors[0].any() and not tables[0].weights[0].any()
    assert torch.equal(tables[0].vectors[20:], start[20:])
    assert not torch.equal(tables[0].vectors, start)


def blank(rows):
    shapes = {"vectors": (3,), "weights": (1,), "vector_squares": (), "weight_squares": ()}
    return {name: torch.empty(rows, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("rows", "written", "read"), [(23, 2, 3), (23, 3, 1), (2, 3, 4), (9, 1, 2)]
)
def test_parts_load_under_another_number_of_parts(tmp_path, monkeypatch, rows, written, read):
    monkeypatch.setattr(table_files, "_ROWS_AT_ONCE", 5)
    whole = blank(rows)
    table_files.fill_new(whole, rows, 0, 1, seed=1, damping=0.1)
    for part in range(written):
        columns = blank(table_files.share_size(rows, part, written))
        table_files.fill_new(columns, rows, part, written, seed=1, damping=0.1)
        table_files.write_part(tmp_path, columns, part, written)
    for part in range(read):
        columns = blank(table_files.share_size(rows, part, read))
        table_files.read_part(tmp_path, columns, rows, part, read)
        assert all(torch.equal(values, whole[name][part::read]) for name, values in columns.items())
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(StorageError):
        table_files.read_part(tmp_path, blank(rows), rows, 0, 1)
