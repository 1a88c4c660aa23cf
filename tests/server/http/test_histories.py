"""Merging stored events into a snapshot's history, and erasing users from a snapshot."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import History, Snapshot, read_erased, user_digest
from rankline_contract.recommender.mapping import add_stored, map_history
from rankline_contract.recommender.settings import EventTypes

DAY, EXPORTED = 86_400, 1_000_000
BEFORE, AFTER = 5, EXPORTED * 10**6 + 5
TYPES = EventTypes(["buy", "view"], [True, False], [True, False])
CATALOGUE = SimpleNamespace(index={letter: index for index, letter in enumerate("abcdef")})
CATALOGUE.look_up = lambda ids: Catalogue.look_up(CATALOGUE, ids)
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def merged(logged, times, stored):
    """`stored` holds (item, time, received)."""
    events = [
        (time, received + n, item, None, 1) for n, (item, time, received) in enumerate(stored)
    ]
    past = map_history(CATALOGUE, None, logged, times)
    return "".join("abcdef"[i] for i in add_stored(CATALOGUE, None, past, events, EXPORTED).items)


@quick
@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from("abc?"), st.sampled_from(TYPES.names))),
    st.data(),
)
def test_a_history_is_the_same_wherever_the_log_ends_and_the_store_begins(events, data):
    events = sorted(((time * 1000, *rest) for time, *rest in events), key=lambda event: event[0])
    # The store and the log overlap by whole seconds, since equal events cannot be told apart.
    first_stored = data.draw(st.integers(0, 10)) * 1000
    last_logged = data.draw(st.integers(first_stored // 1000 - 1, 10)) * 1000

    def mapped(part):
        times, ids, types = zip(*part, strict=True) if part else ((), (), ())
        return map_history(CATALOGUE, TYPES, ids, times, types)

    past = mapped([event for event in events if event[0] <= last_logged])
    stored = [(e[0], place, *e[1:], 1) for place, e in enumerate(events) if e[0] >= first_stored]
    found = add_stored(CATALOGUE, TYPES, past, data.draw(st.permutations(stored)), EXPORTED)
    whole = mapped(events)
    for field in ("items", "times", "types") if len(whole.items) else ("items",):
        assert np.array_equal(getattr(found, field), getattr(whole, field))


@pytest.mark.parametrize(
    ("times", "stored", "expected"),
    [
        ([100, 900], [("c", 500, AFTER), ("d", 1, AFTER)], "dacb"),
        ([100, 900], [("b", 903, BEFORE)], "ab"),
        ([100, 900], [("b", 903, BEFORE), ("b", 904, BEFORE)], "abb"),
        ([100, 900], [("b", 903, AFTER)], "abb"),
        ([100, 900], [("b", 900, AFTER)], "ab"),
        ([DAY, 2 * DAY], [("b", 2 * DAY + 40_000, BEFORE), ("a", 3 * DAY, BEFORE)], "aba"),
        (None, [("b", 1, BEFORE), ("c", 2, BEFORE)], "abc"),
        (None, [("f", 1, BEFORE), ("a", 2, BEFORE), ("?", 3, BEFORE), ("b", 4, BEFORE)], "ab"),
        (None, [("c", 1, BEFORE), ("b", 2, BEFORE)], "abcb"),
        (None, [("b", 1, AFTER)], "abb"),
    ],
    ids=[
        "late events go by their time",
        "the log's clock differs a little",
        "a logged event stands for one stored one",
        "a release cannot hold what came after it",
        "a replay of the log",
        "a log of dates",
        "no times: the log ends where the store begins",
        "no times: the store began before the log",
        "no times: no overlap",
        "no times: after the export",
    ],
)
def test_what_the_log_holds_counts_once(times, stored, expected):
    assert merged("ab", times, stored) == expected


def test_an_event_of_a_type_that_the_release_lacks_is_left_out():
    stored = [(1, 1, "a", "wish", 1), (2, 2, "b", "view", 2), (3, 3, "c", None, 3)]
    empty = History(np.empty(0, np.int32))
    typed, plain = (add_stored(CATALOGUE, kinds, empty, stored, 0) for kinds in (TYPES, None))
    assert (typed.items.tolist(), typed.types.tolist()) == ([1, 2], [1, 0])
    assert plain.items.tolist() == [0, 1, 2]


@quick
@given(
    st.dictionaries(st.text(max_size=3), st.lists(st.integers(0, 9), max_size=4).map(sorted)),
    st.booleans(),
    st.data(),
)
def test_a_scrubbed_snapshot_has_just_what_the_tombstones_let_through(users, timed, data):
    times = np.array([time for own in users.values() for time in own], np.int64)
    offsets = np.cumsum([0, *map(len, users.values())])
    attributes = np.arange(1, len(users) + 1).reshape(-1, 1)
    snapshot = Snapshot.build(
        list(users), offsets, times, times if timed else None, times, attributes
    )
    until = data.draw(st.dictionaries(st.sampled_from([*users, "other"]), st.integers(0, 9)))
    erased = {user_digest(user): time for user, time in until.items()}
    scrubbed, left = snapshot.without(erased), []
    for place, (user, own) in enumerate(users.items()):
        kept = [time for time in own if user not in until or (timed and time > until[user])]
        left += [user] if kept or user not in until else []
        for history in (scrubbed.find(user), snapshot.find(user, erased)):
            assert history.items.tolist() == kept
            assert np.sum(history.user_attributes or 0) == (0 if user in until else place + 1)
    assert list(scrubbed.user_ids()) == left
    assert scrubbed.without(erased) is scrubbed


def test_the_record_of_erasures_keeps_opening_and_refuses_a_newer_or_damaged_one(tmp_path):
    file = tmp_path / "erased.json"
    file.write_text('{"format_version": 1, "users": [[-5, 1700000000]]}')
    assert read_erased(tmp_path) == {-5: 1_700_000_000}
    for text in ('{"format_version": 2}', '{"format_version": 1, "users": [1, 2]}', "[", ""):
        file.write_text(text)
        with pytest.raises(StorageError, match=r"erased\.json"):
            read_erased(tmp_path)
