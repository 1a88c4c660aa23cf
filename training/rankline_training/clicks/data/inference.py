"""Decide the type of each column of labelled rows, from the recipe and a sample."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import polars as pl

from rankline_contract.base import cells, grammar
from rankline_contract.clicks.rows import RowSchema
from rankline_contract.clicks.second_stage import HISTORY_FEATURES
from rankline_contract.errors import ConfigError, DataError
from rankline_training.reading.attributes import list_delimiter
from rankline_training.reading.columns import dates, times, values
from rankline_training.reading.formats import impressions
from rankline_training.reading.formats.grid import CRITEO
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.names import (
    atomic_type,
    bare,
    is_code,
    is_index,
    matching,
    spelling,
    suggests,
)
from rankline_training.reading.report import listed, quoted

from .leaks import OTHER_LABEL, is_other_label
from .options import Features

UNIQUE = "unique to each row"
IGNORED = "listed in features.ignore"
# In fewer rows, any column may be unique by chance.
FEWEST_TO_JUDGE = 20

_FEW_VALUES = 100
_ROWS_PER_VALUE = 10
_POSITION = "(display|list|slot|ad|item|rank)?position|pos"
_DUMP_TYPES = dict.fromkeys(impressions.BOOKKEEPING, "it only says which list the row is from")
_DUMP_TYPES |= dict.fromkeys(HISTORY_FEATURES, "numeric")
_MEASURE = re.compile(
    r"\b(age|count|cnt|num|n|total|sum|avg|mean|min|max|price|cost|amount|bid|income|score|rate"
    r"|ratio|pct|percent|length|len|duration|distance|weight|quantity|qty|seconds|minutes|hours"
    r"|days|clicks|views|visits|orders|impressions|purchases|dense|int|i)( [0-9]+)?$"
    r"|^(num|n|count|total|avg|days|dense)\b"
)
_NAMING = re.compile(
    r"\b(ad|advertiser|app|brand|campaign|category|cat|channel|city|country|creative|device|domain"
    r"|genre|group|key|placement|publisher|region|segment|seller|shop|site|slot|sparse|store|type"
    r"|zone|c|hash|uuid|(ad|app|site|cate|session|request)id)( [0-9]+)?$"
)


@dataclass
class ColumnTypes:
    """Columns by type. `multi` gives delimiters, and `left_out` reasons.

    A `fixed` column was chosen by the user or the format, and stays whatever it holds.
    """

    numeric: list[str] = field(default_factory=list)
    single: list[str] = field(default_factory=list)
    multi: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)
    is_criteo: bool = False
    position: str | None = None


def infer(
    log: OpenLog, sample: pl.DataFrame, features: Features, joined: Mapping[str, pl.Series]
) -> ColumnTypes:
    """`joined` has samples of the side files' columns."""
    columns = {name: sample[name] for name in log.first.names if name not in log.labels}
    columns |= {name: column for name, column in joined.items() if name not in columns}
    names, origin = list(columns), log.first.origin
    chosen = choices(names, features, origin)
    trusted = {column_meant(names, name, "known_before", origin) for name in features.known_before}
    plan = ColumnTypes(fixed=set(chosen))
    if log.first.names == CRITEO and log.labels == CRITEO[:1]:
        chosen = {name: "numeric" if name[0] == "I" else "categorical" for name in names} | chosen
        plan = ColumnTypes(fixed=set(chosen), is_criteo=True)
    plan.position = _position(log, sample, features)
    usual = {plan.position or "": "categorical"} | (_DUMP_TYPES if log.outcomes else {})
    for name, column in columns.items():
        kind = chosen.get(name) or usual.get(name) or _kind(log, name, column, features)
        if name not in {*chosen, *trusted} and is_other_label(log, name, column):
            kind = OTHER_LABEL
        elif kind == "categorical" and name not in {*chosen, *sample.columns}:
            kind = UNIQUE if _is_another_id(column) else kind
        if kind == "numeric":
            plan.numeric.append(name)
        elif kind == "categorical":
            plan.single.append(name)
        elif kind == "multi":
            plan.multi[name] = _delimiter(name, column, features)
        else:
            plan.left_out[name] = IGNORED if kind == "ignore" else kind
    return plan


def choices(names: list[str], features: Features, origin: str) -> dict[str, str]:
    """Column -> the type that the recipe gives it."""
    chosen: dict[str, str] = {}
    for wanted, kind in features.chosen():
        name = column_meant(names, wanted, kind, origin)
        if chosen.setdefault(name, kind) != kind:
            raise ConfigError(
                f"features.{chosen[name]} and features.{kind} both list {quoted(name)}. "
                "Keep it in one."
            )
    return chosen


def column_meant(names: list[str], wanted: str, setting: str, origin: str) -> str:
    if len(found := matching(names, wanted)) != 1:
        close = found or difflib.get_close_matches(wanted, names, 1)
        advice = f"Did you mean {quoted(close[0])}?" if close else f"It has {listed(names)}."
        raise ConfigError(
            f"features.{setting} lists {quoted(wanted)}, which is not a feature of {origin}. "
            + advice
        )
    return found[0]


def find_columns(
    schema: RowSchema, names: list[str], origin: str, shared: Collection[str] = ()
) -> dict[str, str]:
    """The model's column -> the file's, which may be spelled otherwise, or lack a joined one."""
    wanted = schema.with_ids.columns
    others = [name for name in names if name not in (*wanted, *schema.ignored)]
    found = {name: [name] if name in names else matching(others, name) for name in wanted}
    optional = {*schema.user_columns, *schema.item_columns, schema.position, *shared}
    found = {name: matches for name, matches in found.items() if matches or name not in optional}
    if absent := [name for name, matches in found.items() if len(matches) != 1]:
        raise DataError(
            f"The model needs the column(s) {listed(absent)}, and {origin} has {listed(names)}. "
            "Rename them, or add them with empty cells if their values are missing."
        )
    return {name: matches[0] for name, matches in found.items()}


def _position(log: OpenLog, sample: pl.DataFrame, features: Features) -> str | None:
    names = [name for name in log.first.names if name not in log.roles.values()]
    if features.position is None:
        named = (name for name in names if re.fullmatch(_POSITION, spelling(name)))
        return next((name for name in named if first_place(sample[name]) is not None), None)
    if features.position.lower() == "none":
        return None
    name = column_meant(names, features.position, "position", log.first.origin)
    if first_place(sample[name]) is None:
        raise DataError(f"features.position is {quoted(name)}, which must hold whole numbers.")
    return name


def first_place(column: pl.Series) -> int | None:
    """None unless the column counts places."""
    if column.dtype != pl.String:
        return None
    filled = values.codes(values.present(column)).drop_nulls().cast(pl.Int64, strict=False)
    places = filled.filter(filled >= 0).sort()
    return None if filled.null_count() or places.is_empty() else int(places[0])


def _is_another_id(column: pl.Series) -> bool:
    """In a side file, such as an e-mail address, which would only repeat the id."""
    filled = values.present(column).drop_nulls()
    return filled.n_unique() >= max(0.99 * len(column), FEWEST_TO_JUDGE)


def is_event_time(log: OpenLog, sample: pl.DataFrame) -> bool:
    """Whether the column that is named like a time is one, and not, say, a duration."""
    column = sample[log.roles["time"]]
    if column.dtype != pl.String:
        return False
    if log.options.time or log.options.time_format or times.look_like_times(column):
        return True
    numbers = column.cast(pl.Float64, strict=False)
    return not numbers.null_count() and numbers.is_sorted()


def _kind(log: OpenLog, name: str, column: pl.Series, features: Features) -> str:
    """A type, or the reason to leave the column out."""
    declared = atomic_type(name)
    if declared == "float_seq" or (column.dtype == pl.List and _are_vectors(column)):
        return "vectors of numbers"
    if column.dtype == pl.List or declared == "token_seq":
        return "multi"
    role = next((role for role, holder in log.roles.items() if holder == name), None)
    if role == "time_of_day" or (role == "time" and is_event_time(log, column.to_frame())):
        return "the time, which later requests will not repeat"
    filled = values.present(column).drop_nulls()
    if declared or filled.is_empty():
        return "numeric" if declared == "float" else "categorical"
    if is_index(name, [*log.first.names, name].index(name)) and filled.is_unique().all():
        return UNIQUE
    if _are_rounded_row_ids(name, filled):
        return UNIQUE
    if dates.look_like_dates(filled) or (suggests(name, "time") and _are_moments(filled)):
        return "dates, which later requests will not repeat"
    if _is_list(name, filled, features):
        return "vectors of numbers" if _are_vectors(values.split(filled.head(50), ",")) else "multi"
    is_id = role in ("user", "item", "session", "event") or is_code(name)
    if not is_id and _are_measurements(name, filled):
        return "numeric"
    is_wordy = filled.str.count_matches(r"\s+").sum() >= 2 * len(filled)
    if is_wordy and filled.n_unique() > max(len(filled) / 2, FEWEST_TO_JUDGE):
        return "free text"
    return "categorical"


def _are_moments(filled: pl.Series) -> bool:
    return times.look_like_times(filled) or times.look_like_compact_dates(filled)


def _are_rounded_row_ids(name: str, filled: pl.Series) -> bool:
    """They could not be encoded, and have to be left out before that is tried."""
    sizes = filled.str.replace(",", ".").cast(pl.Float64, strict=False).abs()
    rounded = filled.str.contains(grammar.WITH_EXPONENT)
    is_id = is_code(name) or (sizes >= grammar.EXACT_INTEGERS).sum() > len(sizes) / 2
    return is_id and rounded.any() and filled.n_unique() >= 0.9 * len(filled)


def _are_vectors(lists: pl.Series) -> bool:
    flat = pl.Series(
        [v for row in lists.drop_nulls().head(50).to_list() for v in row], dtype=pl.String
    )
    numbers = flat.cast(pl.Float64, strict=False).drop_nulls()
    return 2 * (numbers != numbers.floor()).sum() > len(flat) == len(numbers)


def _is_list(name: str, filled: pl.Series, features: Features) -> bool:
    marks = [features.delimiter] if features.delimiter else []
    if suggests(name, "history"):
        marks += values.list_delimiters(filled)
    if any(filled.str.contains(mark, literal=True).sum() > len(filled) / 20 for mark in marks):
        return True
    # A column such as `num_tags` has a plural name and holds no lists.
    return list_delimiter(name, filled) is not None and not filled.str.contains("^[0-9.]+$").all()


def _delimiter(name: str, column: pl.Series, features: Features) -> str:
    if features.delimiter or column.dtype == pl.List:
        return features.delimiter or "|"
    if atomic_type(name) == "token_seq":
        return " "
    filled = values.present(column).drop_nulls()
    marks = [
        m for m in values.list_delimiters(filled) if filled.str.contains(m, literal=True).any()
    ]
    if "|" in marks or not marks:
        return "|"
    if len(marks) > 1 and not filled.str.contains(r"^\[.*\]$").all():
        raise DataError(
            f"The values in column {quoted(name)} could be separated by any of {listed(marks)}. "
            "Set features.delimiter."
        )
    # Under a name such as `tags`, "science fiction" is one value.
    return "|" if marks == [" "] and list_delimiter(name, filled) else marks[0]


def _are_measurements(name: str, filled: pl.Series) -> bool:
    numbers = filled.cast(pl.Float64, strict=False)
    written = filled.filter(numbers.is_null())
    readable = [
        any(cells.written_number(text, comma) is not None for comma in (False, True))
        for text in written.head(200)
        if text not in cells.WORDS
    ]
    if len(written) * (1 - sum(readable) / min(len(written) or 1, 200)) > 0.1 * len(filled):
        return False
    if filled.str.contains(grammar.CODE).any():
        return False
    if any(readable) or (numbers != numbers.floor()).any():
        return True
    words = (
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d_])(?=\d)|[\W_]+", " ", bare(name)).lower().strip()
    )
    if _MEASURE.search(words):
        return True
    if _NAMING.search(words) or any(suggests(name, role) for role in ("user", "item", "session")):
        return False
    distinct = filled.n_unique()
    if distinct <= min(_FEW_VALUES, len(filled) / _ROWS_PER_VALUE):
        return False
    # Row numbers, which are then found to be unique: they rise, or leave few gaps.
    ordered = numbers.drop_nulls().sort()
    counts_rows = numbers.is_sorted() or ordered[-1] - ordered[0] < 2 * len(filled)
    return not (distinct == len(filled) >= FEWEST_TO_JUDGE and counts_rows)
