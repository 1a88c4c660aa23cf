"""Every combination of rules against a plain reference, which sorts the whole catalogue."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.base.tensor_calls import drive
from rankline_contract.catalogue.attributes import ItemAttributes, pack_attributes
from rankline_contract.catalogue.conditions import ItemChange, parse_filter
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import RequestError
from rankline_contract.recommender.cursors import MOST_SHOWN, read_cursor, write_cursor
from rankline_contract.recommender.history import History
from rankline_contract.recommender.list_rules import MEMORY, WINDOW
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import ListRules, Query
from rankline_contract.recommender.settings import Settings

SIZE, SHORTLIST = 300, 100
IDS = [f"i{item}" for item in range(SIZE)]
_random = np.random.default_rng(0)
VECTORS = _random.normal(size=(SIZE, 8)).astype(np.float32)
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)
ARRAYS = {
    "vectors": VECTORS,
    "moments": np.zeros(1),
    "popularity": _random.random((1, SIZE, 4)).astype(np.float16),
}
COLUMNS = {
    # A brand is a region of the space, so one or two fill a shortlist.
    "brand": ["abcd"[int(x > 0) + 2 * int(y > 0.5)] for x, y in VECTORS[:, :2]],
    "size": [float(item % 40) if item % 9 else None for item in range(SIZE)],
    "tags": [list("xyz")[item % 3 : item % 4] or None for item in range(SIZE)],
}
ROUTES = ("retrieve", "recommend", "rank", "popular", "recently-viewed", "similar", "together")


def pipeline_of(arrays=ARRAYS, ids=IDS):
    inputs = {"retrieve": ["events", "sizes"], "rank": ["features", "items"]}
    catalogue = Catalogue(ids, arrays, ItemAttributes(SIZE, pack_attributes(COLUMNS)))
    return Pipeline(Settings(8, SHORTLIST, inputs, False, 0, None, False, None), catalogue)


def models(stage, inputs):
    """The ranker disagrees with retrieval."""
    if stage == "rank":
        return {"scores": np.sin(inputs["items"] * 7.0) + inputs["features"][:, :, 0]}
    items = inputs["events"][:, :, 0]
    users = (VECTORS[items] * (items >= 0)[:, :, None]).sum(1)
    scores = users @ VECTORS.T
    top = np.argsort(-scores, 1)[:, : inputs["sizes"][:, 1].max()]
    return {"items": top, "scores": np.take_along_axis(scores, top, 1), "user_vector": users}


def ask(pipeline, route, query):
    if route in ("similar", "together"):
        return getattr(pipeline, route)("i0", query)
    if route in ("popular", "recently-viewed"):
        return pipeline.baseline(route, [query])[0]
    return drive(getattr(pipeline, route)([query]), models)[0]


def items_of(answer):
    return [int(id_[1:]) for id_ in answer.item_ids]


def whole_order(pipeline, route, query):
    """With no rules. Past its shortlist, a ranker's order is retrieval's."""
    plain = replace(query, rules=None, k=SIZE)
    if route != "recommend":
        return items_of(ask(pipeline, route, plain))
    ranked = items_of(ask(pipeline, route, replace(plain, k=SHORTLIST)))
    return list(dict.fromkeys(ranked + items_of(ask(pipeline, "retrieve", plain))))


def values(name, item):
    value = COLUMNS[name][item]
    return value if isinstance(value, list) else [] if value is None else [value]


def reference(order, k, seen, asked, shown, is_paged):
    """One page, and the items that a boost raised."""
    boosts, pins, caps, max_seen, diversity = asked
    own = {item: min(place, max(100, k)) for place, item in enumerate(order, 1)}
    places = {
        item: own[item] / math.prod(f for name, v, f in boosts if v in values(name, item))
        for item in order
    }
    left = [item for item in sorted(order, key=places.get) if item not in shown]
    pins = {at - len(shown): i for at, i in sorted(pins.items()) if i in left and at > len(shown)}
    here = {at: item for at, item in pins.items() if at <= k}
    left = [item for item in left if item not in (pins if is_paged else here).values()]
    page = list(here.values())

    def fits(item):
        if max_seen and item in seen and sum(other in seen for other in page) >= max_seen:
            return False
        return all(
            sum(value in values(name, other) for other in page) < most
            for name, most in caps.items()
            for value in values(name, item)
        )

    def worth(item):
        likeness = max(VECTORS[item] @ VECTORS[other] for other in page[-MEMORY:])
        return (1 - diversity) * (1 - math.log(places[item], 100)) - diversity * likeness

    while len(page) < k and (fitting := list(filter(fits, left))):
        page.append(max(fitting[:WINDOW], key=worth) if diversity and page else fitting[0])
        left.remove(page[-1])
    page = page[len(here) :]
    for at, item in (pins if is_paged and not left else here).items():
        if len(page) < k:
            page.insert(at - 1, item)
    pinned = set((pins if is_paged else here).values())
    raised = {i for at, i in enumerate(page, len(shown) + 1) if max(at, places[i]) < own[i]}
    return page, pinned.intersection(page), raised - pinned


def maybe(strategy, nothing):
    return st.just(nothing) | strategy


items = st.integers(0, 30) | st.integers(0, SIZE - 1)
matching = st.sampled_from([("brand", "a"), ("brand", "d"), ("size", 3), ("tags", "x")])
factors = st.sampled_from([0.001, 0.5, 1, 2, 16, 1000])
boosts = st.lists(st.builds(lambda m, f: (*m, f), matching, factors), max_size=3)
pins = st.lists(st.tuples(st.integers(1, 25), items), max_size=4, unique_by=(min, max)).map(
    lambda pairs: {at: item for item, at in {item: at for at, item in pairs}.items()}
)
caps = st.dictionaries(st.sampled_from(list(COLUMNS)), st.integers(1, 4), max_size=3)
rules = st.tuples(
    boosts, pins, caps, maybe(st.integers(1, 3), None), maybe(st.sampled_from([0.3, 1]), 0)
)
queries = st.builds(
    lambda past, disliked, k, out, raw, chosen: Query(
        History(np.array(past, np.int32), disliked=np.array(disliked, np.int32)),
        k,
        [IDS[item] for item in out],
        candidates=IDS[:chosen],
        filter=parse_filter(raw),
        explain=True,
    ),
    st.lists(items, max_size=8),
    st.lists(items, max_size=3),
    st.sampled_from([1, 3, 10, 25]),
    st.lists(items, max_size=3),
    maybe(st.sampled_from([{"brand": ["a", "b"]}, {"size": [3, 4]}, {"size": [99]}]), None),
    st.sampled_from([0, 12, 60]),
)


def as_rules(asked, cursor=None):
    boosts, *others = asked
    return ListRules([(parse_filter({n: [v]}), f) for n, v, f in boosts], *others, cursor)


@pytest.mark.parametrize("route", ROUTES)
@settings(derandomize=True, deadline=None, max_examples=100)
@given(queries, rules, st.lists(items, max_size=3), st.booleans())
def test_every_combination_agrees_with_the_reference(route, query, asked, sold_out, is_paged):
    pipeline, is_paged = pipeline_of(), is_paged and route != "rank"
    pipeline.catalogue.apply_changes(ItemChange(IDS[item], available=False) for item in sold_out)
    order, shown = whole_order(pipeline, route, query), []
    barred = {*sold_out, *query.history.disliked.tolist(), *(int(i[1:]) for i in query.exclude)}
    k, seen = len(order) if route == "rank" else query.k, query.history.items.tolist()
    for _ in range(3 if is_paged else 1):
        cursor = read_cursor(write_cursor(np.empty(0), (IDS[item] for item in shown)))
        paged = replace(query, rules=as_rules(asked, cursor if is_paged else None))
        answer = ask(pipeline, route, paged)
        page, pinned, raised = reference(order, k, seen, asked, shown, is_paged)
        assert items_of(answer) == page and barred.isdisjoint(page)
        for kind, expected in (("pinned", pinned), ("boosted", raised)):
            said = zip(page, answer.reasons, strict=True)
            assert {item for item, reason in said if reason["kind"] == kind} == expected
        shown += page
        assert answer.has_more == (is_paged and len(shown) < len(order))


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "rank"])
@settings(derandomize=True, deadline=None, max_examples=6)
@given(rules, st.integers(0, 2**16))
def test_pages_show_every_item_once_whatever_changes_between_them(route, asked, seed):
    random, shown, cursor = np.random.default_rng(seed), [], ""
    while cursor is not None:
        # Another release, which numbers the items in another way, and another history.
        pipeline = pipeline_of(ids=random.permutation(IDS).tolist())
        history = History(random.integers(SIZE, size=5).astype(np.int32))
        rules = as_rules((asked[0], {}, *asked[2:4], 0), read_cursor(cursor))
        answer = ask(pipeline, route, Query(history, 40, ["i0"], rules=rules))
        shown += answer.item_ids
        assert answer.item_ids
        cursor = write_cursor(rules.cursor, answer.item_ids) if answer.has_more else None
    assert sorted(shown) == sorted(IDS[1:])


def test_a_factor_divides_the_place_whatever_the_scale_of_the_scores():
    query = Query(History(np.array([5, 6], np.int32)), 30)
    for route in ("recommend", "retrieve", "popular"):
        pipeline = pipeline_of()
        plain = ask(pipeline, route, query).item_ids
        pipeline.catalogue.apply_changes([ItemChange(plain[20], {"sale": True})])
        rules = ListRules([(parse_filter({"sale": [True]}), 2.0)])
        assert ask(pipeline, route, replace(query, rules=rules)).item_ids.index(plain[20]) == 10


def test_a_cap_follows_a_changed_attribute():
    pipeline = pipeline_of()
    query = Query(History(np.array([5], np.int32)), 4, rules=ListRules(max_per={"brand": 1}))
    before = ask(pipeline, "popular", query).item_ids
    pipeline.catalogue.apply_changes(ItemChange(id_, {"brand": "one"}) for id_ in before)
    assert set(ask(pipeline, "popular", query).item_ids) & set(before) == {before[0]}


def test_any_damage_to_a_cursor_is_noticed():
    cursor = write_cursor(np.empty(0), IDS[:3])
    damaged = [cursor[:end] for end in range(1, len(cursor))]
    damaged += [
        cursor[:at] + other + cursor[at + 1 :] for at in range(len(cursor)) for other in "A_ é"
    ]
    for text in {*damaged, cursor + "=", cursor + "A", "null", "\ud800"} - {cursor}:
        with pytest.raises(RequestError, match="damaged"):
            read_cursor(text)
    with pytest.raises(RequestError, match="5,000 items"):
        read_cursor(write_cursor(np.arange(MOST_SHOWN), ()))
