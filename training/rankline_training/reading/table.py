"""Load a source as a table."""

from __future__ import annotations

import lzma
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from rankline_contract.errors import DataError

Source: TypeAlias = str | Path | pl.DataFrame | Any


def load(source: Source) -> pl.DataFrame:
    if isinstance(source, pl.DataFrame):
        return source
    if not isinstance(source, str | Path):
        return pl.DataFrame({str(name): source[name].tolist() for name in source.columns})
    path = Path(source)
    try:
        data = path.read_bytes()
        if path.suffix == ".parquet":
            return pl.read_parquet(data)
        return pl.read_csv(
            lzma.decompress(data) if path.suffix == ".xz" else data, infer_schema=False
        )
    except (OSError, pl.exceptions.PolarsError) as error:
        raise DataError(f"Cannot read {path}: {error}") from error
