"""Python and Polars read the same text in the same way."""

import math
import re
import sys
import unicodedata
from datetime import datetime, timedelta, timezone

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.base import grammar
from rankline_contract.base.cells import written_number
from rankline_contract.base.times import ISO_TIME, iso_seconds
from rankline_training.reading.columns import dates, values
from rankline_training.reading.report import Cells, ReadReport

PATTERNS = {name: p for name, p in vars(grammar).items() if name.isupper() and str(p)[0] == "^"}
seeded = settings(derandomize=True, deadline=None, max_examples=25)


def column(*texts):
    report = ReadReport()
    report.open_part("file", "row")
    return Cells("x", pl.Series(texts, dtype=pl.String), pl.Series(range(len(texts))), report)


@pytest.mark.parametrize("pattern", [*PATTERNS.values(), ISO_TIME], ids=[*PATTERNS, "ISO_TIME"])
@seeded
@given(data=st.data())
def test_a_pattern_means_the_same_to_both(pattern, data):
    text = data.draw(st.from_regex(pattern, fullmatch=True, alphabet=st.characters(codec="ascii")))
    text = re.sub("[\x1c-\x1f]", " ", text)
    near = [text, text + "\n", text[1:], text[:-1], text + "0", " " + text, text.swapcase()]
    assert pl.Series(near).str.contains(pattern).to_list() == [
        bool(re.fullmatch(pattern, each)) for each in near
    ]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[(text, -5.5) for text in ("-$5.5", "$-5.5", "($5.5)", "$(5.5)", "(5.5 €)", "5.5-")],
        *[(text, 1234.5) for text in ("1,234.5", "1'234.5", "1\xa0234.5", "€ 1234.5", "1234.5%")],
        ("\u22125", -5),
        *[(text, None) for text in ("5$5", "$", "1.2.3", "12 34", "five", "--5")],
    ],
)
def test_a_written_number_is_the_same_in_a_column_and_in_a_request(text, number):
    assert written_number(text, False) == values.numbers(column(text, "0.5"))[0] == number


def test_every_currency_sign_is_known():
    signs = [chr(n) for n in range(sys.maxunicode) if unicodedata.category(chr(n)) == "Sc"]
    prices = [f"{sign}5" for sign in signs if len(unicodedata.normalize("NFKC", sign)) == 1]
    assert set(values.numbers(column(*prices))) == {written_number(p, False) for p in prices} == {5}


@pytest.mark.parametrize("word", [*grammar.MISSING_CATEGORIES, "#DIV/0!", "nil", "-", ""])
def test_what_is_missing_as_a_category_is_missing_everywhere(word):
    assert math.isnan(written_number(word, False)) and values.present(pl.Series([word]))[0] is None


@settings(seeded, max_examples=100)
@given(
    moment=st.datetimes(datetime(1000, 1, 2), datetime(9999, 12, 30)),
    minutes=st.sampled_from([0, 60, -30, 330, -690, 1380]),
    form=st.sampled_from(
        ["%Y-%m-%dT%H:%M:%S.%f", "%Y-%m-%d %H:%M:%S", "%Y%m%dT%H%M%S", "%Y-%m-%dt%H%M%S,%f"]
    ),
)
def test_an_iso_time_is_the_same_alone_and_in_a_column(moment, minutes, form):
    moment = moment.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    offset = moment.isoformat()[-6:]
    zones = [offset, offset.replace(":", ""), offset.removesuffix(":00")]
    exact = moment if "%f" in form else moment.replace(microsecond=0)
    for text in (moment.strftime(form) + z for z in zones + ["", "Z", "z"] * (not minutes)):
        assert iso_seconds(text) == pytest.approx(exact.timestamp(), rel=0, abs=1e-4)
        assert dates.seconds(column(text), None)[0][0] == moment.replace(microsecond=0).timestamp()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1970-01-02", 86_400),
        ("1970-01-01T05", 18_000),
        ("1970-01-01T24:00:00Z", 86_400),
        ("1970-01-01T23:59:60Z", 86_400),
        ("1970-01-01T00:00:00.999999999Z", 0),
        ("1970-01-01T24:01:00Z", None),
        ("1970-02-30T00:00:00Z", None),
        ("1970-01-01T00:60", None),
        ("1970-W01-1", None),
        ("19700101", None),
        ("19700101_12", None),
        ("١٩٧٠-01-01", None),
    ],
)
def test_the_edges_of_iso_times(text, seconds):
    assert dates.seconds(column(text), None)[0][0] == seconds
    if seconds is None:
        with pytest.raises(ValueError):
            iso_seconds(text)
    else:
        assert iso_seconds(text) // 1 == seconds
