"""Removes erased users from dumps, and from the output of `predict` and `label`."""

from __future__ import annotations

import csv
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rankline_contract.base.files import tighten
from rankline_contract.base.times import CLOCK_SKEW_SECONDS, iso_seconds
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import (
    PSEUDONYM,
    Erased,
    digest_of,
    read_erased_file,
    session_user,
    user_digest,
)

from ..copies.registry import (
    COMPRESSED,
    DUMP,
    IMPRESSION_ROWS,
    LABELS,
    PREDICTIONS,
    forms_of,
    scratch_of,
)
from .rewriting import opened, rewriting, write_erased

TOMBSTONES_SUFFIX = ".erased.json"
IMPRESSION_COLUMNS = ("request_id", "time", "user_id", "session", "route", "release", "item_id")
_COLUMNS = {
    IMPRESSION_ROWS: set(IMPRESSION_COLUMNS),
    DUMP: {"user_id", "item_id", "time", "type", "session"},
    PREDICTIONS: {"user_id", "rank", "item_id", "score"},
    LABELS: {"user_id", "title_list", "user_profile", "response"},
}


def kind_of(path: Path) -> str | None:
    """None for a table that Rankline did not write."""
    if _is_parquet(path):
        names = set(_reading_parquet(lambda pl: pl.read_parquet_schema(path)))
    else:
        with opened(path) as file:
            header = file.readline(1_000).decode("utf-8-sig", "replace")
        names = {name.strip('"') for name in header.rstrip().split(",")}
    return next((kind for kind, columns in _COLUMNS.items() if columns <= names), None)


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in COMPRESSED else path


def erase_from_dump(path: Path, erased: Erased) -> None:
    """The events go first, since the tombstones beside them say that they have gone."""
    beside = path.with_name(path.name + TOMBSTONES_SUFFIX)
    tighten(beside)
    known = read_erased_file(beside) if beside.exists() else {}
    files = _own_files(path, DUMP)
    for file in files:
        # A dump rightly has what a user did after the erasure. One whose replacement failed is
        # older than its tombstones.
        written = file.stat().st_mtime + CLOCK_SKEW_SECONDS
        _drop_rows(file, {d: at for d, at in erased.items() if at > min(known.get(d, 0), written)})
    merged = dict(sorted([*known.items(), *erased.items()]))
    if files and merged != known:
        write_erased(beside, merged)


def erase_from_predictions(path: Path, erased: Erased, started: int) -> None:
    """They owe nothing to the users who were erased before they were `started`."""
    later = {user: at for user, at in erased.items() if at >= started + CLOCK_SKEW_SECONDS}
    for file in _own_files(path, PREDICTIONS):
        _drop_rows(file, later)


def erase_from_rows(path: Path, erased: Erased, kind: str) -> None:
    for file in _own_files(path, kind):
        _drop_rows(file, erased)


def _own_files(path: Path, kind: str) -> list[Path]:
    for scratch in scratch_of(path):
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
    files = [file for file in forms_of(path) if kind_of(file) == kind]
    tighten(*files)
    return files


def _drop_rows(path: Path, erased: Erased) -> None:
    if erased and _is_parquet(path):
        _reading_parquet(lambda pl: _drop_from_parquet(pl, path, erased))
    elif erased and any(is_erased for _, is_erased in _csv_rows(path, erased)):
        with rewriting(path) as scratch, opened(scratch, "wb") as file:
            file.writelines(row for row, is_erased in _csv_rows(path, erased) if not is_erased)


def _csv_rows(path: Path, erased: Erased) -> Iterator[tuple[bytes, bool]]:
    """Each row as it is written, and whether it is erased."""
    taken: list[bytes] = []

    def lines() -> Iterator[str]:
        with opened(path) as file:
            for line in file:
                taken.append(line)
                yield line.decode(errors="replace")

    names: list[str] = []
    for cells in csv.reader(lines()):
        row = dict(zip(names, cells, strict=False))
        names = names or [cell.strip('\ufeff"') for cell in cells]
        yield b"".join(taken), _is_erased(row, erased)
        taken.clear()


def _is_erased(row: dict[str, str], erased: Erased) -> bool:
    user = row.get("user_id") or session_user(row.get("session", ""))
    # An apostrophe keeps a spreadsheet from evaluating an id. Only a dump doubles an id's own.
    spellings = {user.removeprefix("'")} | (set() if "time" in row else {user})
    limits = [erased[digest] for digest in map(_digest, spellings) if digest in erased]
    if not limits or "time" not in row:
        return bool(limits)
    return iso_seconds(row["time"]) <= limits[0]


def _digest(user: str) -> int:
    is_hash = re.fullmatch(PSEUDONYM + "[0-9a-f]{16}", user)
    return digest_of(user.removeprefix(PSEUDONYM)) if is_hash else user_digest(user)


def _drop_from_parquet(pl: Any, path: Path, erased: Erased) -> None:
    rows = pl.scan_parquet(path, glob=False)
    names, owner = rows.collect_schema().names(), pl.col("user_id")
    if "session" in names:
        owner = owner.fill_null(session_user("") + pl.col("session"))
    owners = rows.select(owner.unique().drop_nulls()).collect().to_series()
    limits = {name: erased[key] for name in owners if (key := _digest(name)) in erased}
    if not limits:
        return
    until = owner.replace_strict(limits, default=None, return_dtype=pl.Int64)
    gone = pl.col("time").dt.epoch("s") <= until if "time" in names else until.is_not_null()
    if rows.select(gone.any()).collect().item():
        with rewriting(path) as scratch:
            rows.filter(~gone.fill_null(False)).sink_parquet(scratch)


def _is_parquet(path: Path) -> bool:
    if path.suffix in COMPRESSED and _is_parquet(uncompressed(path)):
        raise StorageError(f"{path.name} cannot be rewritten. Unpack it, or delete it.")
    return path.suffix.lower() == ".parquet"


def _reading_parquet(work: Callable[[Any], Any]) -> Any:
    try:
        import polars as pl
    except ImportError:
        raise StorageError(
            "Parquet needs Polars, which is not installed here. The next dump, export or "
            "`rankline erase` clears it."
        ) from None
    try:
        return work(pl)
    except pl.exceptions.PolarsError as error:
        raise StorageError(f"It is damaged: {error}") from error
