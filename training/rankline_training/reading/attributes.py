"""Read an item file, a user file or a list of users."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankline_contract.base.grammar import CODE
from rankline_contract.errors import DataError

from .columns import dates, values
from .formats import movielens
from .formats.grid import Hints
from .formats.table import Source, batches, join
from .names import atomic_type, bare, candidates, is_code, is_index, is_numbered, matching, spelling
from .options import Columns
from .report import PLACE, Cells, ReadReport, listed, quoted

_TITLE = "(item|product|movie|book|article|display|full)?(title|name)|headline"
_PROSE = ".*(description|summary|overview|abstract|synopsis)|desc|text|bio"
_PLURAL = ".*(tags|genres|categories|keywords|labels|interests|topics|authors|colou?rs|sizes)"


@dataclass(frozen=True)
class AttributeTable:
    """Attributes by kind, each in the order of `ids`. Missing is NaN, None or an empty list.

    `title` is the key in `text` that names an entry for people, if there is one.
    """

    ids: list[str]
    numeric: dict[str, NDArray[np.float64]]
    categorical: dict[str, list[str | None]]
    text: dict[str, list[str | None]]
    title: str | None
    notes: list[str]
    multi: dict[str, list[list[str]]] = field(default_factory=dict)


def read_attributes(
    source: Source,
    role: Literal["item", "user"],
    id_column: str | None = None,
    known: Container[str] = (),
    encoding: str | None = None,
) -> AttributeTable:
    """Read one row for each item or user. `id_column`, the log's name for it, is tried first.

    An id that is `known` as it stands is not cleaned, since those of a dump never were.
    """
    report = ReadReport()
    frame, key = _keyed(source, role, id_column, encoding, report, known)
    repeated = ~frame[key].is_last_distinct()
    if repeated.any():
        example = quoted(frame[key].filter(repeated)[0])
        frame = report.drop(frame, repeated, f"a later row has the same id, such as {example}")
    for reason, count in report.skipped.items():
        report.note(f"{count:,} row(s) of the {role} file were left out: {reason}.")

    table = AttributeTable(frame[key].to_list(), {}, {}, {}, None, report.notes)
    for position, column in enumerate(frame.drop(PLACE)):
        if column.name != key and not is_index(column.name, position):
            _add(table, Cells(column.name, column, frame[PLACE], report))
    titles = [name for name in table.text if re.fullmatch(_TITLE, spelling(name))]
    titles += [name for name, texts in table.text.items() if not _are_links(texts)]
    return dataclasses.replace(table, title=next(iter(titles), None))


def read_user_ids(
    source: Source,
    id_column: str | None = None,
    encoding: str | None = None,
    report: ReadReport | None = None,
) -> list[str]:
    """The distinct users of a list, a user file or a log, in the order of first appearance."""
    frame, key = _keyed(source, "user", id_column, encoding, report or ReadReport(), ())
    return frame[key].unique(maintain_order=True).to_list()


def _keyed(
    source: Source,
    role: str,
    wanted: str | None,
    encoding: str | None,
    report: ReadReport,
    known: Container[str],
) -> tuple[pl.DataFrame, str]:
    """The rows that have an id, and the name of the id column."""
    # A log with no header has numbered columns, and those numbers say nothing about this file.
    expected = [wanted] if wanted and not is_numbered(wanted) else []
    first, *rest = batches(source, Columns(encoding=encoding), Hints(expected), report)
    frame, names = join(batch.frame for batch in (first, *rest)), first.names
    if first.headed:
        found = [name for one in expected for name in matching(names, one)]
        found = found or candidates(names, role, second_choice=False) or candidates(names, "id")
        found = found or candidates(names, role)
    else:
        frame = movielens.named(first.file_name, frame)
        found = frame.columns[:1]
        if found == names[:1] and len(names) > 1:
            report.note(f"The {role} file has no header. Its first column was taken as the id.")
    if len(found) != 1:
        problem = f"more than one {role} id column:" if found else f"no {role} id column among"
        raise DataError(
            f"{first.origin} has {problem} {listed(found or names)}. Give the right one the name "
            f"that it has in the log{f', {quoted(wanted)}' if expected else ''}."
        )
    key = found[0]
    if frame.schema[key] != pl.String:
        raise DataError(f"Column {quoted(key)} of {first.origin} holds lists. Write one id a row.")
    ids = _cleaned(Cells(key, frame[key], frame[PLACE], report), known)
    frame = frame.with_columns(ids.alias(key))
    frame = report.drop(frame, frame[key].is_null(), "missing id")
    if frame.is_empty():
        raise DataError(f"Column {quoted(key)} of {first.origin} is empty. Check the export.")
    return frame, key


def _cleaned(cells: Cells, known: Container[str]) -> pl.Series:
    if not known:
        return values.ids(cells)
    raw = cells.values
    exact = pl.Series([id_ is not None and id_ in known for id_ in raw.to_list()], dtype=pl.Boolean)
    # The rules judge a column as a whole, so they see all but the known ids that they may refuse.
    odd = exact & raw.str.contains(r"""[\n\x00+\[{]|^[0-9-]{16,}[.,]""")
    return raw.zip_with(exact, values.ids(dataclasses.replace(cells, values=raw.set(odd, None))))


def _add(table: AttributeTable, cells: Cells) -> None:
    name, declared = bare(cells.name), atomic_type(cells.name)
    if cells.values.dtype == pl.List:
        table.multi[name] = _sets(cells.values)
        return
    column = values.present(
        cells.values.str.normalize("NFC").str.replace_all("\xa0", " "), words=True
    )
    filled = values.present(column).drop_nulls()
    if filled.is_empty():
        return
    if re.fullmatch(f"{_TITLE}|{_PROSE}", spelling(name)):
        table.text[name] = column.to_list()
    elif declared == "float_seq":
        cells.report.note(f"Column {quoted(name)} holds vectors, and was left out.")
    elif delimiter := " " if declared == "token_seq" else list_delimiter(name, filled):
        table.multi[name] = _sets(values.split(column, delimiter))
    elif declared != "token" and (numbers := _measurements(cells, filled)) is not None:
        table.numeric[name] = numbers.cast(pl.Float64).to_numpy(writable=True)
    elif declared != "token" and not is_code(name) and _is_prose(filled):
        table.text[name] = column.to_list()
    else:
        table.categorical[name] = values.codes(column).to_list()


def _sets(lists: pl.Series) -> list[list[str]]:
    stripped = lists.list.eval(pl.element().str.strip_chars().str.normalize("NFC"))
    return [list(dict.fromkeys(filter(None, entry or ()))) for entry in stripped.to_list()]


def list_delimiter(name: str, filled: pl.Series) -> str | None:
    if filled.str.contains(r"^\[.*\]$").all():
        return ","
    plural = re.fullmatch(_PLURAL, spelling(name))
    if filled.str.contains("|", literal=True).sum() > (0 if plural else len(filled) / 20):
        return "|"
    if plural:
        return next((mark for mark in ";," if filled.str.contains(mark).any()), "|")
    return None


def _measurements(cells: Cells, filled: pl.Series) -> pl.Series | None:
    """The column as numbers or as dates in epoch seconds, if nine values in ten are such."""
    if is_code(cells.name) or filled.str.contains(CODE).any():
        return None
    if dates.look_like_dates(filled):
        try:
            numbers = dates.seconds(
                dataclasses.replace(cells, values=values.present(cells.values)), None
            )[0]
        except DataError:
            cells.report.note(
                f"Column {quoted(cells.name)} was not read as dates, because the order of day and "
                "month is unclear. Write them as 2024-01-31."
            )
            return None
    elif filled.str.contains(r"^[\W\d]*\d[\W\deE]*$").sum() >= 0.9 * len(filled):
        numbers = values.numbers(cells)
    else:
        if filled.str.contains(r"^-?[0-9][0-9.,]*( ?\p{L}{1,4})?$").sum() > len(filled) / 2:
            cells.report.note(
                f"Column {quoted(cells.name)} mixes numbers and words, so is not numeric."
            )
        return None
    if numbers.count() < 0.9 * len(filled):
        return None
    if (odd := numbers.is_null() & values.present(cells.values).is_not_null()).any():
        cells.report.note(
            f"{cells.place(odd)} holds no number. {odd.sum():,} such value(s) count as missing."
        )
    return numbers


def _is_prose(filled: pl.Series) -> bool:
    """Text is mostly distinct. In a small file so are categories, which are shorter."""
    long = filled.str.count_matches(r"\s+").sum() >= 2 * len(filled)
    return filled.n_unique() > len(filled) / 2 and (long or filled.n_unique() > 50)


def _are_links(texts: list[str | None]) -> bool:
    return next(filter(None, texts), "").startswith(("http://", "https://"))
