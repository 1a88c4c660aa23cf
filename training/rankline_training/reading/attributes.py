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

from rankline_contract.base.grammar import CODE, IN_THOUSANDS
from rankline_contract.errors import DataError

from .columns import dates, times, values
from .continued import filled_down, repeats_the_row_above
from .formats.table import Source
from .keyed import KeyedFile
from .names import atomic_type, bare, is_code, is_index, spelling, suggests
from .report import PLACE, Cells, ReadReport, quoted

_TITLE = "(item|product|movie|book|article|display|full)?(title|name)|headline"
_PROSE = ".*(description|summary|overview|abstract|synopsis)|desc|text|bio"
_PLURAL = ".*(tags|genres|categories|keywords|labels|interests|topics|authors|colou?rs|sizes)"
_SINGULAR = ".*(tag|genre|category|keyword|label|interest|topic|segment)(ids?|list)?|.*(ids|list)"
_DATE = (
    ".*(date|datum|since|until|from|expir(y|es))"
    "|.*(created|updated|released?|published|added|launch(ed)?)(at|on)?"
)
_PRODUCT = (
    "(url)?handle|slug|(parent|product|style|model|itemgroup|group)(id|sku|code)|parent|product"
)
_VARIANT = "variant|(compareat)?price|barcode|sku|costper"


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
    bad_rows: list[str] = field(default_factory=list)


def read_attributes(
    source: Source,
    role: Literal["item", "user"],
    id_column: str | None = None,
    known: Container[str] = (),
    encoding: str | None = None,
) -> AttributeTable:
    """Read one row for each item or user. `id_column`, the log's name for it, is tried first."""
    return attributes_of(KeyedFile(source, role, id_column, encoding), id_column, known)


def attributes_of(file: KeyedFile, id_column: str | None, known: Container[str]) -> AttributeTable:
    """`known` has the log's ids."""
    report, (frame, key, names) = file.report, distinct_rows(file, id_column, known)
    note_skipped(file)
    table = AttributeTable(
        frame[key].to_list(), {}, {}, {}, None, report.notes, {}, report.bad_rows
    )
    comma = values.has_decimal_commas(frame[n] for n in names if _shows_decimals(frame[n]))
    for name in names:
        _add(table, Cells(name, frame[name], frame[PLACE], report), comma)
    titles = [name for name in table.text if re.fullmatch(_TITLE, spelling(name))]
    titles += [name for name, texts in table.text.items() if not _are_links(texts)]
    return dataclasses.replace(table, title=next(iter(titles), None))


def distinct_rows(
    file: KeyedFile, id_column: str | None, known: Container[str]
) -> tuple[pl.DataFrame, str, list[str]]:
    """One row for each id, the column of the ids, and those of the attributes."""
    frame, key = file.rows(id_column, known)
    frame = _with_variants_filled(frame, key, file)
    repeated = ~frame[key].is_last_distinct()
    if repeated.any():
        # A run keeps its notes for good, so they name no user.
        example = f", such as {quoted(frame[key].filter(repeated)[0])}" * (file.role == "item")
        frame = file.report.drop(frame, repeated, f"a later row has the same id{example}")
    names = enumerate(frame.drop(PLACE).columns)
    return frame, key, [name for at, name in names if name != key and not is_index(name, at)]


def note_skipped(file: KeyedFile) -> None:
    for reason, count in file.report.skipped.items():
        file.report.note(f"{count:,} row(s) of the {file.role} file were left out: {reason}.")


def read_user_ids(
    source: Source,
    id_column: str | None = None,
    encoding: str | None = None,
    report: ReadReport | None = None,
) -> list[str]:
    """The distinct users of a list, a user file or a log, in the order of first appearance."""
    file = KeyedFile(source, "user", id_column, encoding, report or ReadReport())
    frame, key = file.rows(id_column, ())
    return file.identified(frame, key)[key].unique(maintain_order=True).to_list()


def _with_variants_filled(frame: pl.DataFrame, key: str, file: KeyedFile) -> pl.DataFrame:
    """A product's later rows repeat its handle, and leave its title and the like empty."""
    texts = [name for name, kind in frame.schema.items() if kind == pl.String]
    title = next((name for name in texts if re.fullmatch(_TITLE, spelling(name))), None)
    groups = [name for name in texts if re.fullmatch(_PRODUCT, spelling(name))]
    group = next(iter([*groups, key]))
    if title is not None and file.role == "item":
        untitled = values.trimmed(frame[title]).is_null()
        continues = repeats_the_row_above(frame[group]) & untitled
        if continues.any():
            # A column that some later variant fills belongs to each one alone.
            later = frame.filter(continues & frame[key].is_not_null())
            shared = [n for n in texts if not values.trimmed(later[n]).count()]
            shared = [n for n in shared if n != key and not re.match(_VARIANT, spelling(n))]
            # Rows that only add a picture say nothing about the product.
            frame = filled_down(frame, continues, texts if group == key else shared)
            frame = frame.filter(~continues | frame[key].is_not_null())
            file.report.note(f"{continues.sum():,} row(s) continue the product above them.")
    return file.identified(frame, key)


def _shows_decimals(column: pl.Series) -> bool:
    """Whether it holds numbers, and not codes or lists such as 12,65."""
    if column.dtype != pl.String or is_code(column.name):
        return False
    filled = values.present(column).drop_nulls()
    return _are_numbers(filled) and list_delimiter(column.name, filled) is None


def _are_numbers(filled: pl.Series) -> bool:
    return filled.str.contains(r"^[\W\d]*\d[\W\deE]*$").sum() >= 0.9 * len(filled)


def _add(table: AttributeTable, cells: Cells, decimal_comma: bool | None) -> None:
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
    elif (
        declared != "token" and (numbers := _measurements(cells, filled, decimal_comma)) is not None
    ):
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
    if filled.str.contains("^[0-9]+(, ?[0-9]+)*$").all() and filled.str.contains(",").any():
        # No number has two commas, unless they mark thousands, and no tag has decimals.
        several = filled.str.contains(",.*,") & ~filled.str.contains(IN_THOUSANDS)
        if several.any() or re.fullmatch(_SINGULAR, spelling(name)):
            return ","
    if filled.str.contains("|", literal=True).sum() > (0 if plural else len(filled) / 20):
        return "|"
    if plural:
        return next((mark for mark in ";," if filled.str.contains(mark).any()), "|")
    return None


def _measurements(cells: Cells, filled: pl.Series, decimal_comma: bool | None) -> pl.Series | None:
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
    elif _are_numbers(filled):
        numbers = values.numbers(cells, decimal_comma=decimal_comma)
        if re.fullmatch(_DATE, spelling(cells.name)) or suggests(cells.name, "time"):
            numbers = times.numbered_dates(numbers)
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
