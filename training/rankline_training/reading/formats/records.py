"""Read JSON Lines and JSON, keeping every number as it was written."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from rankline_contract.errors import DataError

from ..names import suggests
from ..report import PLACE, ReadReport

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def is_json(block: str) -> bool:
    """Also below a comment or a code fence, so that the error names that line."""
    return bool(re.match(r"""((//|#|```).*\n){0,5}\s*(\{\s*["'}]|\[\s*[\[\]{"0-9])""", block))


def read_json(
    name: str, first: str, rest: Iterator[str], report: ReadReport
) -> Iterator[pl.DataFrame]:
    try:
        opening, _, others = first.lstrip().partition("\n")
        if _is_record(opening, alone=not others.strip()):
            yield from _lines(name, itertools.chain([first], rest), report)
        else:
            records = _records(_decode(name, first + "".join(rest), 1))
            offset = report.open_part(name, "record") + 1
            yield _frame(records, list(range(offset, offset + len(records))), report)
    except (RecursionError, UnicodeError) as error:
        raise DataError(
            f"{name} is nested too deeply or holds half a Unicode character. Export it again."
        ) from error


def _is_record(line: str, alone: bool) -> bool:
    try:
        value = _DECODER.decode(line)
    except ValueError:
        return False
    if not isinstance(value, dict):
        return not alone
    return not alone or not (_wrapped(value) or all(map(_is_nested, value.values())))


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _wrapped(document: dict[str, Any]) -> list[Any]:
    """The records in an API's reply, such as `{"count": 2, "events": [{...}, {...}]}`."""
    lists = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else []


def _decode(name: str, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name}, line {line + error.lineno - 1} is not valid JSON ({error.msg}, at character "
            f"{error.colno}). Correct or remove the line."
        ) from error


def _lines(name: str, blocks: Iterator[str], report: ReadReport) -> Iterator[pl.DataFrame]:
    offset, done = report.open_part(name, "line"), 0
    for block in blocks:
        lines = block[:-1].split("\n")
        filled = {number: line for number, line in enumerate(lines, done + 1) if line.strip()}
        records = [_decode(name, line, number) for number, line in filled.items()]
        yield _frame(records, [offset + number for number in filled], report)
        done += len(lines)


def _records(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return [value if _is_nested(value) else {"id": value} for value in document]
    if wrapped := _wrapped(document):
        return wrapped
    if not all(map(_is_nested, document.values())):
        return [document]
    if any(suggests(key, role) for key in document for role in ("user", "item", "id")):
        # Column by column, which is how pandas writes JSON unless told otherwise.
        rows: dict[Any, dict[str, Any]] = {}
        for key, column in document.items():
            for index, value in column.items() if isinstance(column, dict) else enumerate(column):
                rows.setdefault(index, {})[key] = value
        return list(rows.values())
    return [
        {"id": key, **(value if isinstance(value, dict) else {"values": value})}
        for key, value in document.items()
    ]


def _frame(records: list[Any], places: list[int], report: ReadReport) -> pl.DataFrame:
    for record, place in zip(records, places, strict=True):
        if not isinstance(record, dict):
            raise DataError(
                f"{report.where(place)} is not a JSON object. Write each row as "
                '{"user_id": ..., "item_id": ...}.'
            )
    columns = {column.name: column for column in _columns(records, "")}
    return pl.DataFrame({**columns, PLACE: pl.Series(places, dtype=pl.Int64)})


def _columns(records: list[dict[str, Any]], prefix: str) -> Iterator[pl.Series]:
    for key in dict.fromkeys(itertools.chain.from_iterable(records)):
        values = [record.get(key) for record in records]
        kinds = set(map(type, values)) - {type(None)}
        if kinds == {dict}:
            yield from _columns([value or {} for value in values], f"{prefix}{key}.")
        else:
            yield from_objects(prefix + key, values)


def from_objects(name: str, values: list[Any]) -> pl.Series:
    """Python values as text, or as lists of text if any is a list."""
    kinds = set(map(type, values))
    if list in kinds:
        lists = [v if v is None or isinstance(v, list) else [v] for v in values]
        return pl.Series(name, [v and list(map(text_of, v)) for v in lists], pl.List(pl.String))
    texts = values if kinds <= {str, type(None)} else list(map(text_of, values))
    return pl.Series(name, texts, pl.String)


def text_of(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.hex()
    return json.dumps(value, default=str) if isinstance(value, bool | dict | list) else str(value)
