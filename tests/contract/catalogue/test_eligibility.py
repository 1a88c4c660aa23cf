"""Every operation against brute force, under filters, exclusions and run-time changes."""

import copy
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.base.strings import Strings, pack_strings
from rankline_contract.base.tensor_calls import drive
from rankline_contract.catalogue import eligibility
from rankline_contract.catalogue.attributes import ItemAttributes, pack_attributes
from rankline_contract.catalogue.conditions import ItemChange, parse_filter
from rankline_contract.catalogue.index import ItemIndex
from rankline_contract.catalogue.items import OFFERED, Catalogue
from rankline_contract.catalogue.trends import Trends
from rankline_contract.errors import ScoreError
from rankline_contract.recommender.history import NO_HISTORY, History
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.settings import Settings
from rankline_training.export.index import build_index, measure_recall, relabel, tune

SIZE = 2_000
IDS = [f"i{item}" for item in range(SIZE)]
_random = np.random.default_rng(0)
VECTORS = _random.normal(size=(SIZE, 8)).astype(np.float32)
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)
ARRAYS = {
    "vectors": VECTORS,
    "moments": np.zeros(1),
    "popularity": _random.random((1, SIZE, 4)).astype(np.float16),
}
POPULAR = Trends(ARRAYS["popularity"][0]).scores
WORDS = ["a", "b", "c"]
COLUMNS = {
    # Each value of `shard` keeps 0.1%, and each of `side` one region of the space.
    "shard": [float(item % 1_000) if item % 7 else None for item in range(SIZE)],
    "side": [WORDS[int(x > 0) + int(x > 0.5)] if x > -0.6 else None for x in VECTORS[:, 0]],
    "tags": [WORDS[item % 4 : item % 5] or None for item in range(SIZE)],
}
STORED = pack_attributes(COLUMNS)
MAPPED_IDS = Strings(pack_strings(IDS, "ids"), "ids")
INDEX = build_index(VECTORS)
DEPTHS = [100, 400]
KEPT = np.arange(1, SIZE, 5, dtype=np.int32)
"""What is still offered after years of churn."""
KEPT_INDEX = build_index(VECTORS[KEPT])
relabel(KEPT_INDEX, KEPT)


def pipeline_of(ranker=False, probes=None, churned=False):
    """With `probes` it is as a large release is: it has an index, and its ids are mapped."""
    inputs = {"encode" if probes else "retrieve": ["events", "sizes"]}
    inputs |= {"rank": ["features", "items"]} if ranker else {}
    index = probes and ItemIndex(KEPT_INDEX if churned else INDEX, DEPTHS, probes)
    arrays = ARRAYS | ({OFFERED: KEPT} if churned else {})
    catalogue = Catalogue(
        MAPPED_IDS if probes else IDS, arrays, ItemAttributes(SIZE, STORED), index
    )
    return Pipeline(Settings(4, 16, inputs, True, 0, None, False, None), catalogue)


def models(stage, inputs):
    if stage == "rank":
        return {"scores": inputs["features"][:, :, 0]}
    items = inputs["events"][:, :, 0]
    users = (VECTORS[items] * (items >= 0)[:, :, None]).sum(1)
    if stage == "encode":
        return {"user_vector": users}
    scores = users @ VECTORS.T
    for row, events in zip(scores, inputs["events"], strict=True):
        row[events[events[:, 4] == 1, 0]] = -100
    top = np.argsort(-scores, 1)[:, : inputs["sizes"][:, 1].max()]
    return {"items": top, "scores": np.take_along_axis(scores, top, 1), "user_vector": users}


def meets(value, condition):
    values = value if isinstance(value, list) else [value]
    values = values or [None]
    if isinstance(condition, list):
        return any(each in condition for each in values)
    if "not" in condition:
        return not any(each in condition["not"] for each in values)
    numbers = [each for each in values if isinstance(each, int | float)]
    return any(condition["min"] <= number <= condition["max"] for number in numbers)


def brute_force(query, raw_filter, changes):
    columns = {name: list(values) for name, values in COLUMNS.items()} | {"new": [None] * SIZE}
    available = [True] * SIZE
    for change in changes:
        item = int(change.item_id[1:])
        available[item] = available[item] if change.available is None else change.available
        for name, value in (change.attributes or {}).items():
            columns[name][item] = value
    banned = {int(id_[1:]) for id_ in query.exclude}
    banned |= set(query.history.items.tolist() if query.exclude_seen else ())
    return [
        item
        for item in range(SIZE)
        if available[item]
        and item not in banned
        and all(meets(columns[name][item], part) for name, part in raw_filter.items())
    ]


names = st.sampled_from([*COLUMNS, "new"])
scalars = st.sampled_from([*WORDS, "z", 1, 2, 500])
listed = st.lists(scalars | st.none(), max_size=3)
ranges = st.sampled_from([{"min": 1, "max": top} for top in (1, 20, 300, 900)])
raw_filters = st.dictionaries(names, listed | ranges | listed.map(lambda v: {"not": v}), max_size=2)
few_ids = st.sampled_from(IDS[:12])
new_values = st.dictionaries(names, st.none() | scalars | st.lists(scalars, max_size=3), max_size=2)
changes = st.builds(ItemChange, few_ids, st.none() | new_values, st.none() | st.booleans())


@st.composite
def scenes(draw):
    """Exclusions and missing stock hit the user's best items, where they do the most harm."""
    history = np.array(draw(st.lists(st.integers(0, 40), max_size=8)), np.int32)
    scores = VECTORS @ VECTORS[history[-4:]].sum(0) if len(history) else POPULAR
    best = [IDS[item] for item in np.argsort(-scores)]
    counts = st.sampled_from([0, 0, 3, 150, 900, SIZE - 5])
    sold_out = [ItemChange(id_, available=False) for id_ in best[: draw(counts)]]
    raw_filter = draw(raw_filters)
    query = Query(
        History(history),
        k=draw(st.sampled_from([1, 2, 10, 40])),
        exclude=best[: draw(counts)],
        exclude_seen=draw(st.booleans()),
        candidates=[*IDS[:30], "unknown"],
        filter=parse_filter(raw_filter),
    )
    return query, raw_filter, sold_out + draw(st.lists(changes, max_size=20)), scores


def best_of(eligible, scores, k):
    return [IDS[item] for item in sorted(eligible, key=lambda item: (-scores[item], item))[:k]]


@pytest.mark.parametrize("probes", [None, [INDEX.nlist] * 2, [1, 2]], ids=["exact", "all", "few"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(scenes(), st.booleans(), st.booleans())
def test_every_list_is_full_and_eligible_and_exact_search_finds_the_best(
    probes, scene, ranker, churned
):
    query, raw_filter, changed, scores = scene
    pipeline = pipeline_of(ranker, probes, churned)
    # A first request fills the cache, which the changes must then put right.
    pipeline.baseline("popular", [query])
    pipeline.catalogue.apply_changes(copy.deepcopy(changed))
    eligible = [n for n in brute_force(query, raw_filter, changed) if not churned or n % 5 == 1]
    with mock.patch.object(eligibility, "_MASKED_ITEMS", 0 if probes else SIZE):
        (retrieved,) = drive(pipeline.retrieve([query]), models)
        (recommended,) = drive(pipeline.recommend([query]), models)
        (ranked,) = drive(pipeline.rank([query]), models)
        (popular,) = pipeline.baseline("popular", [query])
        similar = pipeline.similar("i0", query)

    others = [item for item in eligible if item]
    for answer, items in ((retrieved, eligible), (recommended, eligible), (similar, others)):
        found = set(answer.item_ids) & {IDS[item] for item in items}
        assert len(found) == len(answer.item_ids) == min(query.k, len(items))
    assert popular.item_ids == best_of(eligible, POPULAR, query.k)
    known = best_of([item for item in eligible if item < 30], scores, 30)
    assert ranked.item_ids == known + ([] if raw_filter else ["unknown"])
    assert ranked.unknown_items == ["unknown"]
    if probes != [1, 2]:
        assert retrieved.item_ids == best_of(eligible, scores, query.k)
        assert similar.item_ids == best_of(others, VECTORS @ VECTORS[0], query.k)


def test_rank_keeps_seen_candidates_and_drops_unknown_ones_that_are_ruled_out():
    pipeline = pipeline_of()
    pipeline.catalogue.apply_changes([ItemChange("sold out", available=False)])
    query = Query(
        History(np.array([1])), candidates=["new", "no", "sold out", "i1"], exclude=["no"]
    )
    (answer,) = drive(pipeline.rank([query]), models)
    assert answer.item_ids == ["i1", "new"]
    assert pipeline.similar("new", query) is None


@pytest.mark.parametrize("probes", [None, [4, 8]])
@pytest.mark.parametrize("broken", ["user_vector", "scores"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_score_that_is_not_finite_is_a_failure_of_the_model(probes, broken, value):
    def faulty(stage, inputs):
        outputs = models(stage, inputs)
        if broken in outputs:
            outputs[broken][0] = value
        return outputs

    pipeline = pipeline_of(ranker=True, probes=probes)
    queries = [Query(History(np.array([item])), 3, candidates=IDS[:3]) for item in (1, 2)]
    for operation in (pipeline.recommend, pipeline.rank):
        with pytest.raises(ScoreError):
            drive(operation(queries), faulty)


def test_a_plain_request_to_a_large_release_never_reads_the_whole_catalogue():
    pipeline = pipeline_of(ranker=True, probes=[10, 20])
    pipeline.catalogue.apply_changes([ItemChange("i9", available=False)])
    query = Query(History(np.arange(8)), exclude=["i20"])
    with mock.patch.object(eligibility.Eligible, "mask", side_effect=AssertionError):
        for each in (query, replace(query, history=NO_HISTORY)):
            assert len(drive(pipeline.recommend([each]), models)[0].item_ids) == 10
        assert len(pipeline.similar("i1", query).item_ids) == 10


@pytest.mark.parametrize("recall", [0.7, 0.95])
def test_a_tuned_index_has_its_recall_on_other_queries(recall):
    users = np.random.default_rng(1).normal(size=(200, 8)).astype(np.float32)
    probes = tune(INDEX, VECTORS, users[:100], recall)
    catalogue = Catalogue(IDS, ARRAYS, None, ItemIndex(INDEX, DEPTHS, probes[:2]))
    assert recall - 0.02 < measure_recall(catalogue, users[100:]) < recall + 0.08
    assert probes[0] < probes[1] < INDEX.nlist
