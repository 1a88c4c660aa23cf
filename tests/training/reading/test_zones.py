"""--time-zone is the zone of the times that name none."""

import json
from datetime import datetime, timezone
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl
import pytest

from rankline_contract.errors import ConfigError
from rankline_training.reading import Columns, read_events

NEW_YORK = "America/New_York"
NOON = int(datetime(2024, 7, 31, 16, tzinfo=timezone.utc).timestamp())


def read(written, **options):
    frame = pl.DataFrame({"time": written}).with_columns(user=pl.lit("u"), item=pl.lit("i"))
    log = read_events(frame, Columns(**options))
    return log.frame["time"].to_list(), log.local


@pytest.mark.parametrize(
    ("written", "time_format"),
    [
        ("2024-07-31 12:00:00", None),
        ("7/31/2024 12:00 PM", None),
        ("202407311200", None),
        ("45504.5", None),
        ("31.07.2024 12.00", "%d.%m.%Y %H.%M"),
        (datetime(2024, 7, 31, 12), None),
    ],
)
def test_a_time_with_no_zone_is_local_until_one_is_given(written, time_format):
    assert read([written], time_format=time_format) == ([NOON - 4 * 3600], True)
    assert read([written], time_format=time_format, time_zone=NEW_YORK) == ([NOON], False)


@pytest.mark.parametrize(
    ("written", "time_format"),
    [
        ("2024-07-31T16:00:00Z", None),
        ("2024-07-31 18:00+02:00", None),
        (str(NOON), None),
        ("31.07.2024 18.00 +0200", "%d.%m.%Y %H.%M %z"),
        (datetime.fromtimestamp(NOON, timezone.utc), None),
    ],
)
def test_a_time_that_names_its_zone_stays(written, time_format):
    for zone in (None, NEW_YORK):
        assert read([written], time_format=time_format, time_zone=zone) == ([NOON], False)


def test_each_row_of_a_mixed_column_has_its_own_zone():
    written = ["2024-07-31 12:00:00", "2024-07-31 16:00:00Z"]
    assert read(written, time_zone=NEW_YORK) == ([NOON, NOON], False)


def test_a_pandas_column_keeps_its_zone():
    frame = pd.DataFrame(
        {"user": "u", "item": "i", "time": pd.to_datetime([NOON], unit="s", utc=True)}
    )
    assert read_events(frame, Columns(time_zone=NEW_YORK)).frame["time"].to_list() == [NOON]


@pytest.mark.parametrize("zone", [NEW_YORK, "Europe/Berlin", "Australia/Lord_Howe", "Asia/Kolkata"])
def test_every_half_hour_of_a_year_agrees_with_the_standard_library(zone):
    clocks = pl.datetime_range(datetime(2023, 1, 1), datetime(2024, 1, 1), "30m", eager=True)
    expected = [int(clock.replace(tzinfo=ZoneInfo(zone)).timestamp()) for clock in clocks]
    assert read(clocks, time_zone=zone)[0] == expected


def test_dates_alone_stay_on_their_day():
    assert read(["2024-07-31"], time_zone="Asia/Tokyo") == read(["2024-07-31"])


@pytest.mark.parametrize("zone", ["", "Mars/Olympus", "../etc", "New York"])
def test_an_unknown_zone_is_refused(zone):
    with pytest.raises(ConfigError, match="IANA"):
        read([NOON], time_zone=zone)


def test_inspect_takes_a_zone(save, command):
    path = save("user,item,time\nu,i,2024-07-31 12:00\nu,j,1970-01-01 00:00\n")
    summary = json.loads(command("inspect", path, "--time-zone", NEW_YORK, "--json").stdout)
    assert summary["first_time"] == "2024-07-31T16:00:00+00:00"
    assert summary["skipped"] == {"stray date": 1}
