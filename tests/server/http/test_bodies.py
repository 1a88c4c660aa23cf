"""What it takes to refuse a body. Errors are counted, since they are what costs the time."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from rankline_contract.errors import RequestError
from rankline_server.common.times import seconds
from rankline_server.http import bodies
from rankline_server.http.problems import problem_reply
from rankline_server.http.schemas import (
    EventsRequest,
    ItemsRequest,
    RankRequest,
    ScoreRequest,
)

ODD_TEXT = st.text('"\\{}[]:,é\n', max_size=5)
VALUES = st.recursive(
    ODD_TEXT | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(ODD_TEXT, inner, max_size=5),
)
UNKNOWN = {f"f{number}": 0 for number in range(20)}


@pytest.mark.parametrize(
    ("schema", "name", "entry"),
    [
        (RankRequest, "history", UNKNOWN),
        (RankRequest, "exclude", None),
        (RankRequest, "candidates", None),
        (RankRequest, "attributes", None),
        (EventsRequest, "events", UNKNOWN),
        (ItemsRequest, "items", UNKNOWN),
        (ScoreRequest, "rows", None),
    ],
)
def test_a_list_stops_at_its_first_bad_entry(schema, name, entry):
    def errors(count):
        with pytest.raises(ValidationError) as raised:
            schema.model_validate_json(json.dumps({name: [entry] * count}))
        return raised.value.error_count()

    assert errors(60) == errors(1)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(VALUES, st.booleans())
def test_the_shape_is_measured_exactly_whatever_the_strings_hold(value, escaped):
    body = json.dumps(value, ensure_ascii=escaped).encode()
    widths = [len(each) for each in containers(value) if isinstance(each, dict)]
    lists = len(list(containers(value))) - len(widths)
    exact = {"MOST_FIELDS": max(widths, default=0), "MOST_OBJECTS": len(widths)}
    with pytest.MonkeyPatch.context() as patch:
        for name, most in exact.items():
            patch.setattr(bodies, name, most)
        bodies.check_shape(RankRequest, body, lists)
        with pytest.raises(RequestError, match="lists"):
            bodies.check_shape(RankRequest, body, lists - 1)
        for name, most in exact.items():
            patch.setattr(bodies, name, most - 1)
            with pytest.raises(RequestError, match=f"{most - 1} {name[5:].lower()}"):
                bodies.check_shape(RankRequest, body, lists)


def test_the_largest_valid_change_has_a_shape_that_passes():
    item = {"item_id": "i", "available": True, "attributes": {f"a{n}": ["x"] for n in range(10)}}
    body = json.dumps({"items": [item] * 10_000}).encode()
    assert len(bodies.parse(ItemsRequest, body).items) == 10_000


def test_a_problem_quotes_little_of_a_request():
    assert len(problem_reply(HTTPException(422, "\0" * 10**6)).body) < 25_000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2011-12-09T12:50:00", 1_323_435_000),
        ("2011-12-09T13:50:00.9+01:00", 1_323_435_000),
        ("1969-12-31T23:59:59.5Z", -1),
    ],
)
def test_times(text, expected):
    assert seconds(text) == expected
