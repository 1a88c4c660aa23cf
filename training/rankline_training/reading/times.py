"""Turn a column of times, however written, into epoch seconds."""

from __future__ import annotations

import polars as pl

from rankline_contract.errors import ConfigError

from . import dates
from .report import Cells, quoted
from .values import present

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# From 1973 to 2200. The units are a thousand apart, so a number fits at most one of them.
_EPOCHS = (10**8, 7_258_118_400)
_YEAR_1900 = -2_208_988_800
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_SERIAL_DAYS = (20_000, 60_000)
_SERIAL_1970 = 25_569


def check_format(time_format: str | None) -> None:
    words = [*dates.ORDERS, *_PER_SECOND, "excel"]
    if time_format is not None and time_format not in words and "%" not in time_format:
        raise ConfigError(
            f"--time-format {quoted(time_format)} is unknown. Give one of {', '.join(words)}, "
            "or a pattern such as '%d.%m.%Y %H:%M'."
        )


def look_like_times(values: pl.Series) -> bool:
    """Whether a column holds dates or epoch times, judging by its first values."""
    sample = present(values.head(1000)).drop_nulls()
    numbers = _numbers(sample)
    if numbers.null_count() or not len(sample):
        return dates.look_like_dates(sample)
    return any(_fit(numbers, unit).all() for unit in _PER_SECOND)


def written(values: pl.Series, time_of_day: pl.Series | None) -> pl.Series:
    """The times as text, joined with their time of day if that has a column of its own."""
    if time_of_day is None:
        return present(values)
    # A workbook gives each date a midnight, and each time of day a date.
    clock = present(time_of_day).str.strip_prefix("1899-12-31 ")
    return present(values).str.replace(r"[ T]00:00:00(\.0+)?$", "") + " " + clock


def seconds(cells: Cells, time_format: str | None) -> pl.Series:
    """Int64 epoch seconds, rounded down. The cells are trimmed, and none is null."""
    if time_format and "%" in time_format:
        result = _by_pattern(cells.values, time_format)
        cells.refuse(result.is_null(), f"which does not fit --time-format {quoted(time_format)}.")
    else:
        numbers = _numbers(cells.values)
        if time_format in (*_PER_SECOND, "excel") or numbers.count() > len(numbers) / 2:
            cells.refuse(numbers.is_null(), "where a number is expected. Correct the row.")
            result = _from_numbers(cells, numbers, time_format)
        else:
            result = dates.seconds(cells, time_format)
        cells.refuse(
            result.is_null(),
            "which is not a time that Rankline can read. Correct it, give a pattern such as "
            "--time-format '%d.%m.%Y %H:%M', or choose another --time-column.",
        )
    cells.refuse(
        ~result.is_between(_YEAR_1900, _EPOCHS[1]),
        "which is not between the years 1900 and 2200. Correct it, or check --time-format.",
    )
    return result


def _numbers(values: pl.Series) -> pl.Series:
    whole = values.cast(pl.Int64, strict=False)
    if not whole.null_count():
        return whole
    if values.str.contains(r"^[0-9]{1,3}([,.\s][0-9]{3}){2,}$").all():
        return values.str.replace_all("[^0-9]", "").cast(pl.Int64, strict=False)
    numbers = values.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return numbers.fill_nan(None)


def _fit(numbers: pl.Series, unit: str) -> pl.Series:
    return (numbers // _PER_SECOND[unit]).is_between(*_EPOCHS)


def _by_pattern(values: pl.Series, pattern: str) -> pl.Series:
    if "%H" in pattern and "%M" not in pattern:
        values, pattern = values + " 00", pattern + " %M"
    try:
        parsed = values.str.to_datetime(pattern.replace(".%f", "%.f"), time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        raise ConfigError(
            f"--time-format {quoted(pattern)} is not a usable pattern, like '%d.%m.%Y %H:%M'."
        ) from error
    return parsed.dt.epoch("us") // 10**6


def _from_numbers(cells: Cells, numbers: pl.Series, unit: str | None) -> pl.Series:
    if unit not in (*_PER_SECOND, "excel"):
        if (compact := _compact_dates(cells)) is not None:
            return compact
        unit = _find_unit(cells, numbers)
    if unit == "excel":
        return ((numbers - _SERIAL_1970) * 86_400).round().cast(pl.Int64, strict=False)
    if numbers.dtype.is_float():
        short = cells.values.str.contains(r"^[0-9]([.,][0-9]{0,5})?[eE]\+(09|9|1[0-9])$")
        if short.all():
            cells.refuse(
                short, "a time that a spreadsheet has rounded. Export it with every digit."
            )
    return (numbers // _PER_SECOND[str(unit)]).cast(pl.Int64, strict=False)


def _compact_dates(cells: Cells) -> pl.Series | None:
    """20240131 and its longer forms, which would otherwise pass for epoch times."""
    digits = cells.values.str.strip_suffix(".0")
    pattern = _COMPACT.get(len(digits[0]))
    if (
        pattern is None
        or not digits.str.contains(r"^(19[7-9]|20[0-9])[0-9][01][0-9][0-3][0-9]+$").all()
    ):
        return None
    cells.report.note(f"Column {quoted(cells.name)} was read as dates of the form {pattern}.")
    return _by_pattern(digits, pattern)


def _find_unit(cells: Cells, numbers: pl.Series) -> str:
    column = f"Column {quoted(cells.name)}"
    fits = {unit: _fit(numbers, unit) for unit in _PER_SECOND}
    unit = max(fits, key=lambda name: fits[name].sum())
    if fits[unit].any() or (numbers.abs() >= _EPOCHS[0]).any():
        cells.refuse(
            ~fits[unit],
            "which does not fit the unit of the column's epoch times. Correct it, or name the "
            "unit: --time-format s, ms, us or ns.",
        )
        return unit
    fractions = numbers != numbers.floor()
    if (serial := numbers.is_between(*_SERIAL_DAYS)).sum() > 0.9 * len(numbers):
        if not (serial.all() and (fractions.any() or "date" in cells.name.lower())):
            cells.refuse(
                serial,
                "which could be a spreadsheet's day number or a count of seconds. "
                "Give --time-format excel or --time-format s.",
            )
        cells.report.note(f"{column} was read as a spreadsheet's day numbers.")
        return "excel"
    cells.refuse(
        fractions,
        "too small for a date, and times count in whole seconds. Give --time-format s to round "
        "down, or --time-column none to use the order of the rows.",
    )
    cells.report.note(f"{column} is too small for dates. It orders the events, as seconds.")
    return "s"
