"""Input data, and the comparison of answers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_client.bench import read_bodies, read_samples
from rankline_client.bench.comparing import difference, without_padding
from rankline_contract.errors import DataError

seeded = settings(derandomize=True, max_examples=60, deadline=None)
rankings = st.lists(st.integers(-500, 500), min_size=2, max_size=12, unique=True).map(
    lambda values: {
        "item_ids": [f"item {value}" for value in sorted(values, reverse=True)],
        "scores": [value / 10 for value in sorted(values, reverse=True)],
    }
)


def test_samples_become_gateway_bodies(input_data):
    timed = {
        "history": {"content": ["a", "", "é"], "shape": [3]},
        "times": {"content": [5, 0, 7], "shape": [3]},
        "types": ["view", "", ""],
    }
    file = input_data([timed, {"history": ["a"], "k": [3], "exclude": ["x", ""]}])
    events = [{"item_id": "a", "time": 5, "type": "view"}, {"item_id": "é", "time": 7}]
    bodies = [{"history": events}, {"history": ["a"], "k": 3, "exclude": ["x"]}]
    assert read_bodies(file) == read_bodies(file.parent) == bodies
    assert read_samples(str(file))[0] == timed


def test_json_lines_are_sent_as_they_are(tmp_path):
    file = tmp_path / "bodies.jsonl"
    file.write_text('\ufeff{"user_id": 1}\r\n\n{"rows": [{"I1": null}]}', encoding="utf-8")
    assert read_bodies(file) == [{"user_id": 1}, {"rows": [{"I1": None}]}]
    with pytest.raises(DataError, match="For gRPC"):
        read_samples(file)
    file.write_text("{}\n[1]\n")
    with pytest.raises(DataError, match="Line 2"):
        read_bodies(file)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], 'a list "data"'),
        ([[{"history": ["a"]}]], "sequence streams"),
        ([{"history": ["a"]}, {"INPUT0": [1]}], "Sample 2 .* no input 'INPUT0'"),
        ([{"history": ["a"], "times": [1, 2]}], "one value for every item"),
        ([{"history": [["a"]]}], "flat list"),
        ([{"history": {"b64": "AAAA"}}], "flat list"),
        ([{"k": [1, 2]}], "one value, not 2"),
    ],
)
def test_bad_samples_are_explained(input_data, samples, message):
    with pytest.raises(DataError, match=message):
        read_bodies(input_data(samples))


def test_missing_and_damaged_files_are_explained(tmp_path):
    with pytest.raises(DataError, match="rankline export"):
        read_bodies(tmp_path)
    with pytest.raises(DataError, match="Cannot read"):
        read_bodies(tmp_path / "absent.json")
    (tmp_path / "requests.json").write_bytes(b'{"data": [\xff')
    with pytest.raises(DataError, match="not valid JSON"):
        read_bodies(tmp_path)


@seeded
@given(rankings, st.data())
def test_rounding_passes_and_any_other_change_does_not(expected, data):
    ids, scores = expected["item_ids"], [score + 2e-5 for score in expected["scores"]]
    assert difference(expected, {"item_ids": ids, "scores": scores}) is None

    place = data.draw(st.integers(0, len(ids) - 2))
    before, (first, second), after = ids[:place], ids[place : place + 2], ids[place + 2 :]
    for changed in ([second, first], ["other", second], [first, first], [first]):
        assert difference(expected, {"item_ids": before + changed + after, "scores": scores})
    scores[place] += 0.05
    assert "scores" in difference(expected, {"item_ids": ids, "scores": scores})


def test_near_ties_may_trade_places_only_when_scores_were_rounded():
    expected = {"item_ids": ["a", "b", "c"], "scores": [2.00001, 2.0, 1.0]}
    for ids in (["b", "a", "c"], ["a", "b", "just below the cut"]):
        assert difference(expected, {"item_ids": ids, "scores": [2.00002, 2.0, 1.0]}) is None
        assert difference(expected, {**expected, "item_ids": ids})


def test_missing_outputs_and_scores_that_are_not_numbers_are_wrong():
    assert difference({"y": [1.0]}, {}) == "the reply has no y"
    assert difference({"y": [1.0]}, {"y": [float("nan")]})
    assert difference({"y": [1.0]}, {"y": [None]})
    assert difference({"y": [1_000_000]}, {"y": [1_000_001]})


def test_padding_is_no_part_of_an_answer():
    padded = {"item_ids": ("a", ""), "scores": (1.0, 0.0), "other": (1, 2)}
    assert without_padding(padded) == {"item_ids": ["a"], "scores": [1.0], "other": [1, 2]}
