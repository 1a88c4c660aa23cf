"""A static table on disk: of n parts, part p holds rows p, p + n, p + 2n and so on."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rankline_contract.base.arrays import map_arrays
from rankline_contract.errors import StorageError
from rankline_training.fit.checkpoint import write_tensors

Columns = dict[str, Tensor]
"""`vectors` [rows, width], `weights` [rows, labels], and Adagrad's sums [rows] for each."""

_ROWS_AT_ONCE = 1 << 18
_SPREAD = 0.05


def share_size(rows: int, part: int, parts: int) -> int:
    return len(range(part, rows, parts))


def fill_new(columns: Columns, rows: int, part: int, parts: int, seed: int, damping: float) -> None:
    """Start a part from the same values, however many parts there are.

    Adagrad's sums start above 0, so that one click does not move an id as far as many do.
    """
    generator, width = torch.Generator().manual_seed(seed), columns["vectors"].shape[1]
    for start, own, places in _stretches(rows, part, parts):
        count = min(_ROWS_AT_ONCE, rows - start)
        drawn = torch.empty(count, width).uniform_(-_SPREAD, _SPREAD, generator=generator)
        if start == 0:
            drawn[0] = 0
        columns["vectors"][places] = drawn[own - start].to(columns["vectors"].device)
    columns["weights"].zero_()
    columns["weight_squares"].fill_(1)
    columns["vector_squares"].fill_(damping)


def write_part(folder: Path, columns: Columns, part: int, parts: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: values.cpu().contiguous() for name, values in columns.items()}
    write_tensors(folder / f"part-{part}-of-{parts}.safetensors", tensors)


def read_part(folder: Path, columns: Columns, rows: int, part: int, parts: int) -> None:
    """Fill `columns` with one part's rows, from a folder of any number of parts."""
    count = len(list(folder.glob("part-*.safetensors")))
    stored = [map_arrays(folder / f"part-{p}-of-{count}.safetensors") for p in range(count)]
    if sum(len(arrays["vectors"]) for arrays in stored) != rows:
        raise StorageError(f"{folder} is damaged: it does not hold the table's {rows:,} rows.")
    for _, own, places in _stretches(rows, part, parts):
        inside, holders = np.divmod(own, count)
        for name, column in columns.items():
            values = np.empty((len(own), *stored[0][name].shape[1:]), np.float32)
            for holder, arrays in enumerate(stored):
                values[holders == holder] = arrays[name][inside[holders == holder]]
            column[places] = torch.from_numpy(values).to(column.device)


def _stretches(rows: int, part: int, parts: int) -> Iterator[tuple[int, np.ndarray, slice]]:
    """Each stretch's first row, the part's rows within it, and their places in the part."""
    for start in range(0, rows, _ROWS_AT_ONCE):
        end = min(start + _ROWS_AT_ONCE, rows)
        places = slice(share_size(start, part, parts), share_size(end, part, parts))
        yield start, np.arange(places.start, places.stop) * parts + part, places
