"""Turn a column of times, however written, into epoch seconds."""

from __future__ import annotations

import re
from typing import NamedTuple

import polars as pl

from rankline_contract.base.grammar import IN_THOUSANDS
from rankline_contract.errors import ConfigError
from rankline_contract.recommender.matching import DAY

from ..report import Cells, quoted
from ..strays import YEAR_1900, YEAR_2200, strays
from . import dates
from .values import present

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# From 1973 to 2200. The units are a thousand apart, so a number fits at most one of them.
_EPOCHS = (10**8, YEAR_2200)
# 9999-12-31 in seconds, which is also a day of 1978 in milliseconds.
_LAST_DAY = (253_402_214_400 - DAY, 253_402_300_800 + DAY)
_ZONED_PATTERN = re.compile(r"%[:#]*z|%[s+]|(?<!%)Z$|UTC|GMT")
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COMPACT_DATE = r"^(19[7-9]|20[0-9])[0-9][01][0-9][0-3][0-9]+$"
_SERIAL_DAYS = (20_000, 60_000)
_SERIAL_1970 = 25_569
# In 1927. A smaller number may be a year, or a count of days.
_FIRST_SERIAL_DAY = 10_000
_NO_TIME = (
    "which is not a time that Rankline can read. Correct it, give a pattern such as "
    "--time-format '%d.%m.%Y %H:%M', or choose another --time-column."
)
_OTHER_UNIT = (
    "which does not fit the unit of the column's epoch times. Correct it, or name the unit: "
    "--time-format s, ms, us or ns."
)


class Times(NamedTuple):
    seconds: pl.Series
    """Int64 epoch seconds, rounded down, and null for a cell that is no time."""
    local: bool
    """Whether some are as a clock showed them, in a zone that is not known."""
    fault: str
    """What to say of a cell that is no time."""


def check_zone(zone: str | None) -> None:
    try:
        if zone is not None:
            _from_zone(pl.Series([0]), zone or "?")
    except pl.exceptions.PolarsError:
        raise ConfigError(
            f"--time-zone {quoted(zone)} is unknown. Give an IANA name, such as America/New_York, "
            "Europe/Berlin or UTC."
        ) from None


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
    if not dates.nearly_all(numbers.is_not_null()):
        return dates.look_like_dates(sample)
    numbers = numbers.drop_nulls()
    fits = {unit: _fit(numbers, unit) for unit in _PER_SECOND}
    return any(
        fit.sum() > len(fit) / 2 and dates.nearly_all(fit | _are_strays(numbers, unit))
        for unit, fit in fits.items()
    )


def look_like_compact_dates(values: pl.Series) -> bool:
    """Such as 20240131."""
    return dates.nearly_all(values.head(1000).str.contains(_COMPACT_DATE))


def written(values: pl.Series, time_of_day: pl.Series | None) -> pl.Series:
    """The times as text, joined with their time of day if that has a column of its own."""
    if time_of_day is None:
        return present(values)
    # A workbook gives each date a midnight, and each time of day a date.
    clock = present(time_of_day).str.strip_prefix("1899-12-31 ")
    return present(values).str.replace(r"[ T]00:00:00(\.0+)?$", "") + " " + clock


def seconds(cells: Cells, time_format: str | None, zone: str | None = None) -> Times:
    """The cells are trimmed, and none is null. `zone` is that of the times that name none."""
    result, zoned, fault = _as_written(cells, time_format)
    if result.null_count() > len(result) / 2:
        cells.refuse(result.is_null(), fault)
    beyond = ~result.is_between(YEAR_1900, YEAR_2200)
    if beyond.any() and (
        result.filter(beyond).n_unique() > result.filter(~beyond).n_unique() / 2 + 1 or beyond.all()
    ):
        cells.refuse(
            beyond,
            "which is not between the years 1900 and 2200. Correct it, or check --time-format.",
        )
    # They stay strays, and within what a time zone can be applied to.
    result = result.clip(YEAR_1900 - DAY, YEAR_2200 + DAY)
    real = without_strays(result)
    unzoned = real.is_not_null() & ~zoned
    column = f"column {quoted(cells.name)}"
    if not unzoned.any():
        return Times(result, False, fault)
    if zone is None:
        if zoned.any():
            cells.report.note(f"In {column}, only some times have a zone. The rest count as UTC.")
        return Times(result, True, fault)
    if not (real % DAY).cast(pl.Boolean).any():
        # Matching with posted events knows a whole day by its midnight.
        cells.report.note(f"The dates in {column} have no time of day for --time-zone to move.")
        return Times(result, True, fault)
    return Times(_from_zone(real, zone).zip_with(unzoned, result), False, fault)


def numbered_dates(numbers: pl.Series) -> pl.Series:
    """Epoch seconds for day numbers, 20240131 or finer epoch times. Other numbers stay."""
    filled = numbers.drop_nulls()
    if dates.nearly_all(filled.is_between(_FIRST_SERIAL_DAY, _SERIAL_DAYS[1])):
        return ((numbers - _SERIAL_1970) * DAY).round()
    if dates.nearly_all(filled.is_between(19000101, 21991231)):
        days = _by_pattern(numbers.cast(pl.Int64, strict=False).cast(pl.String), _COMPACT[8])
        return days if dates.nearly_all(days.filter(numbers.is_not_null()) > YEAR_1900) else numbers
    units = (per for unit, per in _PER_SECOND.items() if dates.nearly_all(_fit(filled, unit)))
    return numbers / next(units, 1)


def without_strays(moments: pl.Series) -> pl.Series:
    stray = pl.Series(strays(moments.fill_null(YEAR_1900).to_numpy()))
    return moments.set(stray, None) if stray.any() else moments


def _from_zone(clocks: pl.Series, zone: str) -> pl.Series:
    """An hour that a change of clocks repeats or skips has the offset from before the change."""

    def in_utc(shown: pl.Series) -> pl.Series:
        moments = (shown * 1000).cast(pl.Datetime("ms"))
        moments = moments.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        return moments.dt.epoch("s")

    result = in_utc(clocks)
    if result.null_count() > clocks.null_count():
        result = result.fill_null(in_utc(clocks - DAY) + DAY)
    return result


def _as_written(cells: Cells, time_format: str | None) -> tuple[pl.Series, pl.Series, str]:
    """Seconds as if a time with no zone were in UTC, whether each has a zone, and the fault."""

    def everywhere(zoned: bool) -> pl.Series:
        return pl.repeat(zoned, len(cells.values), eager=True)

    if time_format and "%" in time_format:
        zoned = everywhere(bool(_ZONED_PATTERN.search(time_format)))
        fault = f"which does not fit --time-format {quoted(time_format)}."
        return _by_pattern(cells.values, time_format), zoned, fault
    numbers = _numbers(cells.values)
    if time_format in (*_PER_SECOND, "excel") or numbers.count() > len(numbers) / 2:
        result, is_epoch = _from_numbers(cells, numbers, time_format)
        fault = "where a number is expected. Correct the row."
        if result.null_count() > numbers.null_count():
            fault = _OTHER_UNIT if is_epoch else _NO_TIME
        return result, everywhere(is_epoch), fault
    return *dates.seconds(cells, time_format), _NO_TIME


def _numbers(values: pl.Series) -> pl.Series:
    whole = values.cast(pl.Int64, strict=False)
    if not whole.null_count():
        return whole
    grouped = values.str.contains(IN_THOUSANDS) & (values.str.len_chars() > len("123.456"))
    if dates.nearly_all(grouped):
        return values.set(~grouped, None).str.replace_all("[^0-9]", "").cast(pl.Int64, strict=False)
    numbers = values.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return numbers.fill_nan(None)


def _fit(numbers: pl.Series, unit: str) -> pl.Series:
    return (numbers // _PER_SECOND[unit]).is_between(*_EPOCHS)


def _are_strays(numbers: pl.Series, unit: str) -> pl.Series:
    """An epoch time in another unit is a mistake to correct, and no stray."""
    moments = (numbers // _PER_SECOND[unit]).cast(pl.Float64)
    found = pl.Series(strays(moments.to_numpy())) & moments.is_finite()
    for other in _PER_SECOND.keys() - {unit}:
        found &= ~_fit(numbers, other) | moments.is_between(*_LAST_DAY)
    return found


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


def _from_numbers(cells: Cells, numbers: pl.Series, unit: str | None) -> tuple[pl.Series, bool]:
    """Seconds, and whether they were counted from the epoch, which needs no zone."""
    if unit not in (*_PER_SECOND, "excel"):
        if (compact := _compact_dates(cells)) is not None:
            return compact, False
        unit, numbers = _find_unit(cells, numbers)
    if unit == "excel":
        return ((numbers - _SERIAL_1970) * 86_400).round().cast(pl.Int64, strict=False), False
    if numbers.dtype.is_float():
        short = cells.values.str.contains(r"^[0-9]([.,][0-9]{0,5})?[eE]\+(09|9|1[0-9])$")
        if short.all():
            cells.refuse(
                short, "a time that a spreadsheet has rounded. Export it with every digit."
            )
    return (numbers // _PER_SECOND[str(unit)]).cast(pl.Int64, strict=False), True


def _compact_dates(cells: Cells) -> pl.Series | None:
    """20240131 and its longer forms, which would otherwise pass for epoch times."""
    digits = cells.values.str.strip_suffix(".0")
    usual = digits.str.contains(_COMPACT_DATE)
    if usual.sum() <= len(digits) / 2 or not (
        pattern := _COMPACT.get(len(digits.filter(usual)[0]))
    ):
        return None
    # As a number, a placeholder such as 00010101 has lost its first zeros.
    width = len(digits.filter(usual)[0])
    digits = digits.str.zfill(width).str.replace("^0{8}", "00010101")
    placeholders = digits.str.contains(r"^(0001|1[6-9][0-9]{2}|[2-9][0-9]{3})(0101|123[01])")
    if not dates.nearly_all(usual | placeholders):
        return None
    cells.report.note(f"Column {quoted(cells.name)} was read as dates of the form {pattern}.")
    return _by_pattern(digits, pattern)


def _find_unit(cells: Cells, numbers: pl.Series) -> tuple[str, pl.Series]:
    """The unit, and the numbers without those that are in another."""
    column = f"Column {quoted(cells.name)}"
    fits = {unit: _fit(numbers, unit) for unit in _PER_SECOND}
    unit = max(fits, key=lambda name: fits[name].sum())
    if fits[unit].all():
        return unit, numbers
    stray = _are_strays(numbers, unit)
    if stray.all() or (~stray & (numbers.abs() >= _EPOCHS[0])).any():
        return unit, numbers.set((~fits[unit] & (~stray | stray.all())).fill_null(False), None)
    fractions = numbers != numbers.floor()
    if (serial := numbers.is_between(*_SERIAL_DAYS)).sum() > 0.9 * len(numbers):
        placeholders = (numbers <= 1) | (numbers > _SERIAL_DAYS[1])
        if not (
            (serial | placeholders).all() and (fractions.any() or "date" in cells.name.lower())
        ):
            cells.refuse(
                serial,
                "which could be a spreadsheet's day number or a count of seconds. "
                "Give --time-format excel or --time-format s.",
            )
        cells.report.note(f"{column} was read as a spreadsheet's day numbers.")
        return "excel", numbers
    cells.refuse(
        fractions,
        "too small for a date, and times count in whole seconds. Give --time-format s to round "
        "down, or --time-column none to use the order of the rows.",
    )
    cells.report.note(f"{column} is too small for dates. It orders the events, as seconds.")
    return "s", numbers
