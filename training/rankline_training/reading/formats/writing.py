"""Write a table batch by batch, so that it never has to fit in memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from rankline_contract.base.files import private_opener, replacing
from rankline_contract.base.grammar import DECIMAL
from rankline_contract.errors import DataError

from .records import text_of

# A spreadsheet evaluates a cell that starts with one of these, unless it is a plain number.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def write_table(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Replace `path`, a .csv or .parquet file, with the rows of `frames`, or leave it as it was.

    Such tables list users, so others may not read them.
    """
    check_target(path)
    write = _write_csv if path.suffix.lower() == ".csv" else _write_parquet
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, private=True) as scratch:
            write(frames, scratch)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_target(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise DataError(f"Cannot tell which format {path} should have. End it in .csv or .parquet.")
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name a file to write.")


def _write_csv(frames: Iterable[pl.DataFrame], path: Path) -> None:
    with path.open("wb") as file:
        for number, frame in enumerate(frames):
            frame = frame.with_columns(_as_json(c) for c in frame if _has_no_csv_form(c.dtype))
            texts = frame.select(
                pl.selectors.string() | pl.selectors.by_dtype(pl.Categorical, pl.Enum)
            )
            safe = frame.with_columns(_as_plain_text(column.cast(pl.String)) for column in texts)
            safe.columns = _as_plain_text(pl.Series(frame.columns, dtype=pl.String)).to_list()
            safe.write_csv(file, include_header=number == 0)


def _has_no_csv_form(kind: pl.DataType) -> bool:
    return kind.is_nested() or kind in (pl.Binary, pl.Duration, pl.Object)


def _as_json(cells: pl.Series) -> pl.Series:
    return pl.Series(cells.name, list(map(text_of, cells.to_list())), pl.String)


def _as_plain_text(cells: pl.Series) -> pl.Series:
    risky = (cells.str.contains(_FORMULA) & ~cells.str.contains(DECIMAL)).fill_null(False)
    return ("'" + cells).zip_with(risky, cells).alias(cells.name)


def _write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> None:
    # Polars cannot append to a Parquet file, but it can stream many into one.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f"{path.name}.parts-") as folder:
        parts = []
        for number, frame in enumerate(frames):
            parts.append(Path(folder, f"{number}.parquet"))
            with open(parts[-1], "wb", opener=private_opener) as file:
                frame.write_parquet(file, compression="lz4")
        rows = pl.scan_parquet(parts, glob=False) if parts else pl.LazyFrame()
        rows.sink_parquet(path)
