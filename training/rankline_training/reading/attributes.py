"""Read an item file or a user file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankline_contract.errors import DataError

from .roles import find
from .table import Source, load


@dataclass(frozen=True)
class AttributeTable:
    ids: list[str]
    numeric: dict[str, NDArray[np.float64]]
    categorical: dict[str, list[str | None]]
    text: dict[str, list[str | None]]
    title: str | None
    notes: list[str]


def read_attributes(
    source: Source, role: Literal["item", "user"], id_column: str | None = None
) -> AttributeTable:
    raw = load(source).cast(pl.String)
    key = id_column if id_column in raw.columns else find(raw.columns, role)
    if key is None:
        raise DataError(f"No {role} column among {raw.columns}.")
    raw = raw.drop_nulls(key).unique(key, keep="last", maintain_order=True)
    numeric, categorical, text = {}, {}, {}
    for column in raw.drop(key):
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() == column.null_count():
            numeric[column.name] = numbers.to_numpy()
        elif column.n_unique() > len(column) / 2:
            text[column.name] = column.to_list()
        else:
            categorical[column.name] = column.to_list()
    return AttributeTable(
        raw[key].to_list(), numeric, categorical, text, next(iter(text), None), []
    )
