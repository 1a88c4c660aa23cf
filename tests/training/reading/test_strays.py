"""Stray dates are dropped and counted, real ones stay, and no one row moves a time scale."""

import time
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from rankline_contract.errors import DataError
from rankline_training.clicks.data import Features, Holdout, open_rows
from rankline_training.fit.progress import Progress
from rankline_training.reading import Columns, read_events
from rankline_training.reading.formats import dumping
from rankline_training.recommender.data.dataset import build_dataset
from rankline_training.recommender.data.pace import choose_half_lives
from rankline_training.recommender.data.part import Part
from rankline_training.recommender.data.popularity import Timeline
from rankline_training.recommender.data.retention import retained
from rankline_training.recommender.defaults import _gaps

DAY, YEAR = 86_400, 365 * 86_400
START = 1_300_000_000
MONTHS = list(range(START, START + 90 * DAY, 40_000))
STRAYS = {
    "year 1": -62_135_596_800,
    "1900": -2_208_988_800,
    "zero": 0,
    "zero in Tokyo": -32_400,
    "summer 1970": 15_000_000,
    "1980": 315_532_800,
    "in ten years": int(time.time()) + 10 * YEAR,
    "2099": 4_102_358_400,
    "9999": 253_402_214_400,
}


def moment(seconds):
    return datetime(1970, 1, 1) + timedelta(seconds=seconds)


SPELLINGS = {
    "seconds": str,
    "milliseconds": lambda at: str(at * 1000),
    "ISO": lambda at: moment(at).isoformat(),
    "day first": lambda at: f"{moment(at):%d/%m}/{moment(at).year:04} {moment(at):%H:%M:%S}",
    "typed": moment,
}


def log_of(times):
    rows = pl.int_range(len(times), eager=True)
    return pl.DataFrame({"user": rows % 7, "item": rows * rows % 11, "time": times})


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_stray_date_is_dropped_and_counted(spelling):
    for name, stray in STRAYS.items():
        log = read_events(log_of([SPELLINGS[spelling](at) for at in (stray, *MONTHS)]))
        assert (log.frame["time"].to_list(), log.skipped) == (MONTHS, {"stray date": 1}), name
        assert "row 1: column 'time' holds the first stray date" in log.notes[0]


@pytest.mark.parametrize(
    ("real", "strays"),
    [
        (["20240130", "20240131", "20240201"] * 3, ["0", "10101", "19700101", "99991231"]),
        (["2024-01-30 08:00:00", "2024-01-31 08:00:00"], ["0000-00-00 00:00:00"]),
        ([f"45{day}.5" for day in range(300, 330)], ["0", "2958465"]),
        ([str(at) for at in MONTHS[:4]], ["0"] * 6),
        ([str(at) for at in range(50)], ["4102358400"]),
    ],
)
def test_placeholders_do_not_change_how_the_rest_is_read(real, strays):
    log = read_events(log_of(strays + real))
    assert log.frame["time"].to_list() == read_events(log_of(real)).frame["time"].to_list()
    assert log.skipped == {"stray date": len(strays)}


def test_a_dump_loses_its_strays_too(tmp_path):
    times = [*STRAYS.values(), *MONTHS]
    events = [("u", None, "i", at, 0, None, 1 + n) for n, at in enumerate(times)]
    for name in ("events.csv", "events.parquet"):
        dumping.dump([events], {}, {}, tmp_path / name, tmp_path / "scratch")
        log = read_events(tmp_path / name)
        assert (log.frame["time"].to_list(), log.skipped) == (MONTHS, {"stray date": len(STRAYS)})


@pytest.mark.parametrize(
    "times",
    [
        pytest.param(range(-15 * YEAR, -14 * YEAR, 100_000), id="old"),
        pytest.param(range(-20 * YEAR, 50 * YEAR, YEAR // 10), id="long"),
        pytest.param(range(0, 56 * YEAR, 11 * YEAR), id="sparse, from 1970"),
        pytest.param(range(-36 * YEAR, 50 * YEAR, 12 * YEAR), id="sparse, through 1970"),
        pytest.param([START, START + 13 * YEAR], id="tiny"),
        pytest.param([0], id="one row"),
        pytest.param(range(0, 5 * YEAR, 100_000), id="from zero"),
        pytest.param([*range(200), int(time.time())], id="from zero, and an event today"),
        pytest.param([*MONTHS, int(time.time())], id="old, and an event today"),
        pytest.param(
            [*range(START - 14 * YEAR, START - 13 * YEAR, YEAR // 9), *MONTHS * 9], id="archive"
        ),
        pytest.param([at + 120 * YEAR for at in MONTHS], id="shifted ahead"),
        pytest.param([int(time.time()) + day * DAY for day in range(-50, 50)], id="running ahead"),
    ],
)
def test_a_real_log_loses_nothing(times):
    log = read_events(log_of([moment(at) for at in times]))
    assert (log.frame["time"].to_list(), log.skipped) == (list(times), {})


def test_a_wrong_unit_is_an_error_and_no_stray():
    with pytest.raises(DataError, match="unit"):
        read_events(log_of([*MONTHS[:20], START * 1000]))
    with pytest.raises(DataError, match="2200"):
        read_events(log_of([0, *(at * 1000 for at in MONTHS)]), Columns(time_format="s"))


@pytest.mark.parametrize("years", [-5, 1, 12])
def test_one_odd_row_that_stays_moves_no_scale(years):
    clean = read_events(log_of(MONTHS)).frame
    odd = pl.concat([clean, clean[:1].with_columns(time=pl.col("time") + years * YEAR)])
    before, after = (
        Timeline(part, choose_half_lives(part), False, 0).arrays()["popularity"][-1]
        for part in map(Part.whole, map(build_dataset, (clean, odd)))
    )
    assert np.abs(after - before)[1:, :3].max() < 0.35
    assert _gaps(build_dataset(odd), True).longest <= _gaps(build_dataset(clean), True).longest
    starts = [retained(frame, 30, None, Progress(quiet=True))[1] for frame in (clean, odd)]
    assert starts[0] == starts[1] == MONTHS[-1] - 30 * DAY


@pytest.mark.parametrize("stray", ["zero", "year 1", "2099"])
def test_a_click_log_with_a_stray_date_is_still_split_by_time(tmp_path, stray):
    rows = log_of([STRAYS[stray], *MONTHS]).with_columns(click=pl.col("user") % 2)
    data = open_rows(rows, Columns(), Features(known_before=["user"]), Holdout(), 0, tmp_path)
    assert "time" not in data.schema.columns
    assert any("the last ones are held out" in note for note in data.notes)
