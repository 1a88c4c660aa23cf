"""Posted visits against a plain sum, on a release of four items with ten visitors each."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.catalogue import items, visits
from rankline_contract.catalogue.conditions import ItemChange
from rankline_contract.catalogue.decay import DecayedCounts, weights
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.catalogue.trends import ANY_ITEM, RECENT, Transitions, item_key, leading
from rankline_contract.catalogue.visits import PostedCounts

seeded = settings(derandomize=True, deadline=None, max_examples=60)
HALF_LIVES = np.array([15, 60, np.inf, 240, 1000])
END, READ = 1_000_000, 2_000_000
events = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 500)), min_size=1, max_size=30)


def opened(visitors=10.0):
    arrays = {
        "vectors": np.eye(4, dtype=np.float32),
        "moments": np.array([END]),
        "popularity": np.ones((1, 4, 6), np.float16),
        "counts": np.full((4, 5), visitors),
        "counted_items": np.array([4]),
        "half_lives": HALF_LIVES,
        "counts_time": np.array([END, END]),
    }
    catalogue = Catalogue(list("abcd"), arrays)
    return catalogue, PostedCounts(catalogue, True, READ)


def visit(item, after, earlier=None, stored=READ + 1):
    return stored * 10**6, item_key(item), 0, END + after, earlier and END + earlier, 1, None


def top(catalogue, counts):
    return "".join(catalogue.ids[item] for item in counts.trends().top(len(catalogue)))


@seeded
@given(events, st.randoms(use_true_random=False))
def test_counts_equal_a_plain_sum_in_any_order_and_any_batches(log, random):
    expected = np.zeros((4, 5))
    for row, time in log:
        expected[row] += 0.5 ** ((600 - time) / HALF_LIVES)
    random.shuffle(log)
    counts = DecayedCounts(4, HALF_LIVES)
    for batch in np.array_split(np.array(log), random.randint(1, len(log))):
        counts.add(batch[:, 0], batch[:, 1], np.ones((len(batch), 5)))
    np.testing.assert_allclose(counts.at(np.arange(4), 600), expected, rtol=1e-6)


@seeded
@given(st.lists(st.integers(0, 5_000), min_size=1, max_size=50, unique=True))
def test_all_of_a_visitors_events_on_an_item_count_as_the_latest(times):
    times, counts = np.sort(times).astype(float), DecayedCounts(1, HALF_LIVES)
    earlier = np.append(np.nan, times[:-1])
    counts.add(np.zeros(len(times), int), times, weights(times, earlier, HALF_LIVES))
    np.testing.assert_allclose(counts.at(np.array([0]), times[-1]), 1, rtol=1e-6)


@seeded
@given(st.lists(st.integers(1, 10**7), min_size=1, max_size=50, unique=True))
def test_one_visitor_moves_nothing_however_often_or_late_they_come(times):
    (_, counts), times = opened(), sorted(times)
    before = counts.trends().table
    counts.add([visit("d", *pair) for pair in zip(times, [None, *times], strict=False)])
    np.testing.assert_array_equal(counts.trends().table, before)


def test_a_few_visitors_today_outweigh_many_yesterday():
    catalogue, counts = opened()
    counts.add([visit("b", 10)] * 50)
    assert top(catalogue, counts) == "bacd"
    counts.add([visit("c", 86_400)] * 3)
    assert top(catalogue, counts) == "cbad"


def test_an_old_logs_counts_last_until_visits_replace_them():
    (_, counts), year = opened(visitors=1_000.0), 365 * 86_400
    before = counts.trends().table
    counts.add([visit("d", year)] * 5)
    np.testing.assert_allclose(counts.trends().table, before, atol=0.01)
    counts.add([visit("d", year)] * 10_000)
    assert counts.trends().table[:3, RECENT].max() < 0.01


@pytest.mark.parametrize(
    ("stored", "after", "counted"),
    [(READ - 1, -5, False), (READ + 1, -5, True), (READ - 1, 5, True)],
)
def test_a_visit_counts_unless_the_releases_log_can_have_held_it(stored, after, counted):
    catalogue, counts = opened()
    counts.add([visit("d", after, stored=stored)] * 5)
    assert top(catalogue, counts) == ("dabc" if counted else "abcd")


def test_an_item_joins_with_the_visitors_that_it_already_had():
    catalogue, counts = opened()
    counts.add([visit("new", 10)] * 30)
    assert counts.visitors("new") == 30 and top(catalogue, counts) == "abcd"
    catalogue.apply_changes([ItemChange("new", available=True)])
    assert counts.take_new_items() and top(catalogue, counts) == "newabcd"


def test_unknown_and_new_items_are_bounded(monkeypatch):
    monkeypatch.setattr(visits, "_MOST_WAITING", 3)
    monkeypatch.setattr(items, "MOST_NEW_ITEMS", 2)
    catalogue, counts = opened()
    for item in "wxywz":
        counts.add([visit(item, 1)])
    assert [counts.visitors(item) for item in "wxyz"] == [2, 0, 1, 1]
    catalogue.apply_changes([ItemChange(item, available=True) for item in "wxy"])
    assert catalogue.ids == list("abcdwx") and not catalogue.admits("y")


def test_transitions_count_each_pair_and_each_source():
    a, b, c = keys = np.array([item_key(item) for item in "abc"], np.uint64)
    transitions = Transitions(np.array([10.0]))
    sources, targets = np.array([a, a, a, b, np.uint64(0)]), np.array([b, b, c, a, c])
    transitions.add(sources, targets, np.zeros(5), np.full(5, np.nan), np.zeros(5))
    found = transitions.between(keys, np.append(keys, ANY_ITEM), 10)[:, :, 0]
    assert (2 * found).tolist() == [[0, 2, 1, 3], [1, 0, 0, 1], [0, 0, 0, 0]]


@seeded
@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 45))
def test_the_leaders_are_the_start_of_a_stable_sort(scores, count):
    expected = sorted(range(len(scores)), key=lambda place: -scores[place])[:count]
    assert leading(np.array(scores), count).tolist() == expected
