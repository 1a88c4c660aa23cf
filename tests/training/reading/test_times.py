from datetime import datetime, timedelta, timezone

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.errors import DataError
from rankline_training.reading import Columns, read_events

MOMENT = int(datetime(2024, 1, 31, 15, 4, tzinfo=timezone.utc).timestamp())


def times(*written, **options):
    frame = pl.DataFrame({"time": written}).with_columns(user=pl.lit("u"), item=pl.lit("i"))
    return read_events(frame, Columns(**options)).frame["time"].to_list()


@pytest.mark.parametrize(
    "written",
    [
        *(f"{MOMENT}{tail}" for tail in ["", ".9", ",9", "999", "999999", "999999999", "000.0"]),
        "2024-01-31T15:04:00.999Z",
        f"{MOMENT:,}",
        "2024-01-31 15:04",
        "2024-01-31T20:34:00+05:30",
        "2024-02-01 00:04:00+09",
        "2024-01-31 10:04:00 -0500",
        "2024-01-31 15:04:00 UTC",
        "2024-01-31T16:04:00+01:00[Europe/Paris]",
        "20240131T150400Z",
        "20240131150400",
        "202401311504",
        "2024/1/31 15:04",
        "31/01/2024 15:04",
        "31.01.2024, 15:04:00",
        "1/31/2024 3:04 PM",
        "1/31/24 3:04:00 p.m.",
        "31-Jan-24 15:04",
        "January 31st, 2024 at 3:04pm",
        "Wed, 31 Jan 2024 15:04:00 GMT",
        "31/Jan/2024:16:04:00 +0100",
        "45322.6277777778",
    ],
)
def test_spellings_of_one_moment(written):
    assert times(written) == [MOMENT]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (
            ["01/02/2024", "03/04/2024"],
            "row 1.*--time-format day-first or --time-format month-first",
        ),
        (["13/02/2024", "14/02/2024", "02/13/2024"], "row 3.*while other rows are day-first"),
        (["13/02/14"], "day-first or year-first"),
        (["2024-01-31", "2024-02-30"], "row 2.*not a time"),
        (["2024-01-31 10:00:00", "2024-01-31 25:00:00"], "row 2.*not a time"),
        (["2024-01-31 13:00 PM"], "not a time"),
        (["2024-01-31 10:00 CST"], "not a time"),
        (["0001-01-01"], "row 1.*1900"),
        (["1706713440", "1706713441", "1706713440000"], "row 3.*unit"),
        (["1", "2", "3", "1706713441"], "row 1.*unit"),
        (["1706713440", "1706713441", "soon"], "row 3.*number is expected"),
        (["20240131", "20240231"], "row 2.*not a time"),
        (["1.70671E+12"], "rounded"),
        (["45322"], "--time-format excel"),
        (["0.25", "0.5"], "whole seconds"),
        (["inf"], "row 1"),
        (["2024-01-31", ""], "row 2.*--drop-missing-times"),
    ],
)
def test_unclear_times_are_refused(written, cause):
    with pytest.raises(DataError, match=cause):
        times(*written)


def test_the_data_or_a_flag_settles_day_and_month():
    assert times("01/02/2024", "13/02/2024")[0] == times("2024-02-01")[0]
    assert times("01/02/2024", "02/13/2024")[0] == times("2024-01-02")[0]
    assert times("01/02/2024", time_format="day-first") == times("2024-02-01")
    assert times("01/02/2024", time_format="%m/%d/%Y") == times("2024-01-02")
    assert times("45322", time_format="excel") == times("2024-01-31")
    with pytest.raises(DataError, match="does not fit"):
        times("2024-01-31", time_format="%m/%d/%Y")
    with pytest.raises(DataError, match="1900"):
        times("1706713440000", time_format="s")


def test_counters_order_events_and_missing_times_can_be_dropped(read):
    log = read("user,item,ts\n1,a,2\n1,b,\n1,c,1\n", drop_missing_times=True)
    assert (log.frame["time"].to_list(), log.skipped) == ([2, 1], {"missing time": 1})
    assert "too small for dates" in " ".join(log.notes)


def test_a_date_column_and_a_time_column_are_joined(read):
    assert read("user,item,time,date\n1,a,15:04,31.01.2024\n").frame["time"][0] == MOMENT


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    moments=st.lists(st.integers(10**9, 17 * 10**8), min_size=1, max_size=6),
    pattern=st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p"]),
    quarter_hours=st.integers(-48, 56),
)
def test_random_times_are_read_exactly_or_called_ambiguous(moments, pattern, quarter_hours):
    zone = timezone(timedelta(minutes=15 * quarter_hours))
    written = [datetime.fromtimestamp(at, zone).strftime(f"{pattern} %z") for at in moments]
    try:
        assert times(*written) == moments
    except DataError as error:
        assert "no row settles it" in str(error) and not pattern.startswith("%Y")
