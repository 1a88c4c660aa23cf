"""The pipeline against plain references, with small NumPy functions as its tensor models."""

import ast
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rankline_contract
from rankline_contract.base.arrays import as_float32
from rankline_contract.base.ragged import find, summed
from rankline_contract.base.tensor_calls import drive
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import RequestError
from rankline_contract.recommender.encoding import encode, request_time
from rankline_contract.recommender.features import FEATURES
from rankline_contract.recommender.history import History, Snapshot
from rankline_contract.recommender.mapping import map_history
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.selection import best_first
from rankline_contract.recommender.settings import EventTypes, Gaps, Settings
from rankline_contract.recommender.stages import shortlists
from rankline_contract.recommender.user_cache import UserCache

seeded = settings(derandomize=True, deadline=None, max_examples=60)
SIZE = 40
IDS = [f"i{index}" for index in range(SIZE)]
TYPES = EventTypes(["buy", "view"], [True, False], [True, False])
INPUTS = {"retrieve": ["events", "sizes"], "rank": ["features", "items", "user_attributes"]}
SETTINGS = Settings(6, 8, INPUTS, False, 0, Gaps(10, 100, 1000), True, TYPES, len(FEATURES), 2)

_random = np.random.default_rng(0)
CATALOGUE = Catalogue(
    IDS,
    {
        "vectors": _random.normal(size=(SIZE, 5)).astype(np.float32),
        "moments": np.array([0, 500]),
        "popularity": _random.random((2, SIZE, 4)).astype(np.float16),
        "text_vectors": _random.normal(size=(SIZE, 3)).astype(np.float32),
        "pair_offsets": np.arange(SIZE - 2) * 4,
        "pair_items": np.ravel([_random.permutation(SIZE)[:4] for _ in range(SIZE - 3)]),
        "pair_strengths": _random.random((4 * (SIZE - 3), 4)).astype(np.float16),
        "pair_baskets": np.ones(1),
        "pair_fading": 0.5 ** np.arange(5),
        "pair_blend": np.ones(6),
    },
)
WEIGHTS = _random.normal(size=len(FEATURES)).astype(np.float32)
PIPELINE = Pipeline(SETTINGS, CATALOGUE)


def models(stage, inputs):
    if stage == "rank":
        return {"scores": (inputs["features"] * WEIGHTS).sum(2)}
    items = inputs["events"][:, :, 0]
    users = (CATALOGUE.vectors[items] * (items >= 0)[:, :, None]).sum(1)
    scores = users @ CATALOGUE.vectors.T
    for row, events in zip(scores, inputs["events"], strict=True):
        row[events[events[:, 4] == 1, 0]] = -1e6
    # Shorter than asked, so that the search of the whole catalogue is tested too.
    top = np.argsort(-scores, 1)[:, : min(inputs["sizes"][:, 1].max(), 12)]
    return {"items": top, "scores": np.take_along_axis(scores, top, 1), "user_vector": users}


item_ids = st.sampled_from(IDS)
events = st.lists(st.tuples(item_ids, st.integers(0, 9), st.sampled_from(TYPES.names)), max_size=30)


@st.composite
def queries(draw):
    past = draw(events)
    ids, times, types = ([event[field] for event in past] for field in range(3))
    history = map_history(CATALOGUE, TYPES, ids, times if draw(st.booleans()) else None, types)
    return Query(
        history,
        k=draw(st.integers(1, SIZE + 5)),
        exclude=draw(st.lists(item_ids, max_size=30)),
        exclude_seen=draw(st.booleans()),
        time=draw(st.none() | st.integers(0, 2000)),
    )


def eligible(query):
    history = query.history
    bought = history.items[history.types == 0] if query.exclude_seen else []
    return [i for i in range(SIZE) if i not in bought and IDS[i] not in query.exclude]


@seeded
@given(queries())
def test_retrieval_equals_a_search_of_the_whole_catalogue(query):
    (answer,) = drive(PIPELINE.retrieve([query]), models)
    scores = CATALOGUE.trends_at(query.time).scores
    if len(query.history.items):
        scores = CATALOGUE.vectors @ CATALOGUE.vectors[query.history.items[-6:]].sum(0)
    expected = sorted(eligible(query), key=lambda item: (-scores[item], item))[: query.k]
    assert answer.item_ids == [IDS[item] for item in expected]
    assert answer.source == ("model" if len(query.history.items) else "popular")


@seeded
@given(st.lists(queries(), min_size=1, max_size=6), st.sampled_from([1, 4]))
def test_a_ranked_list_is_full_eligible_and_the_same_in_any_batch(batch, copies):
    batch = batch * copies
    for query, answer in zip(batch, drive(PIPELINE.recommend(batch), models), strict=True):
        allowed = {IDS[item] for item in eligible(query)}
        assert len(set(answer.item_ids) & allowed) == len(answer.item_ids)
        assert len(answer.item_ids) == min(query.k, len(allowed))
        (alone,) = drive(PIPELINE.recommend([query]), models)
        assert answer.scores == pytest.approx(alone.scores, abs=1e-4)


@seeded
@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 12))
def test_ties_go_to_the_lower_index(scores, k):
    items = np.arange(len(scores))[::-1]
    found, _ = best_first(items, np.array(scores, np.float32), k)
    expected = sorted(zip(scores, items, strict=True), key=lambda pair: (-pair[0], pair[1]))
    assert found.tolist() == [item for _, item in expected[:k]]


def test_the_ranker_sees_the_record_with_an_item_beyond_the_encoders_window():
    history = map_history(CATALOGUE, TYPES, ["i3", "i3", *["i9"] * 7], [0, 100, *[300] * 7])
    query = Query(history, time=400)
    (retrieved,) = drive(shortlists([query], SETTINGS), models)
    (batch,) = PIPELINE.batches([query], [retrieved])
    assert 3 in PIPELINE.candidates(batch)[0]
    rows = PIPELINE.ranker_inputs(batch, [np.array([3, 5])])["features"][0]
    known, new = (dict(zip(FEATURES, row, strict=True)) for row in rows[:2])
    expected = {
        "count": 2,
        "events_since": 8,
        "baskets_since": 2,
        "time_since": 3,
        "time_since_first": 4,
    }
    assert {name: np.expm1(known[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert not any(new[name] for name in expected)
    assert known["trending"] == CATALOGUE.arrays["popularity"][0, 3, 0]


@pytest.mark.parametrize(
    ("asked", "taken"), [(None, 150), (0, 60), (400, 400), (1050, 1050), (1051, None)]
)
def test_the_models_see_only_gaps_that_training_had(asked, taken):
    assert request_time(History(np.array([1]), np.array([50])), asked, SETTINGS.gaps) == taken


def test_events_are_ordered_by_time_and_look_ahead_to_the_next_basket():
    history = map_history(
        CATALOGUE, TYPES, ["i4", "?", "i1", "i2"], [70, 5, 20, None], [None, None, "view", "buy"]
    )
    assert history.unknown_items == ["?"]
    rows = encode([Query(history, time=90, exclude_seen=True)], SETTINGS)["events"][0]
    assert rows.tolist() == [[1, 20, 70, 1, 0], [2, 20, 70, 0, 1], [4, 70, 90, 0, 1]]
    with pytest.raises(RequestError, match="knows buy, view"):
        map_history(CATALOGUE, TYPES, ["i1"], None, ["click"])


@seeded
@given(st.dictionaries(st.text(max_size=6), st.lists(st.integers(0, 99), max_size=5), max_size=12))
def test_a_snapshot_finds_exactly_its_users(histories):
    offsets = np.cumsum([0, *map(len, histories.values())])
    items = np.array([item for row in histories.values() for item in row])
    snapshot = Snapshot.build(
        list(histories), offsets, items, None, None, np.zeros((len(histories), 0))
    )
    assert {user: snapshot.find(user).items.tolist() for user in snapshot.user_ids()} == histories
    assert not len(snapshot.find("a longer id").items)


def test_the_contract_imports_only_what_triton_has_and_is_valid_on_python_3_10():
    imported = set()
    for path in Path(rankline_contract.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"numpy", "faiss", "triton_python_backend_utils"}


@seeded
@given(st.lists(queries(), min_size=1, max_size=4), st.sampled_from([1, 2_000, 1 << 20]))
def test_the_user_cache_changes_no_list_and_keeps_its_bound(batch, most_bytes):
    cached, encoded = Pipeline(SETTINGS, CATALOGUE), []
    cached.cache = UserCache(most_bytes)

    def counted(stage, inputs):
        encoded.extend(inputs.get("events", ()))
        return models(stage, inputs)

    first = batch[0]
    others = [
        replace(first, time=(first.time or 0) + 50),
        replace(first, exclude_seen=not first.exclude_seen),
        replace(first, k=first.k + 9),
    ]
    for asked in (batch * 2, others, batch):
        encoded.clear()
        found, expected = (
            drive(cached.recommend(asked), counted),
            drive(PIPELINE.recommend(asked), models),
        )
        assert [answer.item_ids for answer in found] == [answer.item_ids for answer in expected]
        assert len(encoded) <= len({id(query) for query in asked})
        assert cached.cache.bytes <= most_bytes
    assert not encoded or most_bytes < 1 << 20


@pytest.mark.parametrize("catalogue", [50, 5_000, 5_000_000])
def test_finding_and_summing_agree_for_any_size_of_catalogue(catalogue):
    random = np.random.default_rng(0)
    some = random.integers(catalogue, size=60)
    distinct, items = np.unique(some[:30]), random.choice(some, 200)
    found, places = find(distinct, items)
    assert found.tolist() == np.isin(items, distinct).nonzero()[0].tolist()
    assert distinct[places].tolist() == items[found].tolist()
    terms = (random.random(200) * (items % 3 > 0)).astype(np.float32)
    keys, sums = summed(items, terms)
    assert keys.tolist() == np.unique(items).tolist()
    assert sums == pytest.approx([terms[items == key].sum() for key in keys])


def test_every_finite_float16_converts_exactly():
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    assert as_float32(halves).tobytes() == halves.astype(np.float32).tobytes()
