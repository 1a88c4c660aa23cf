"""Item-to-item counts, against plain loops, and from a log to what a release serves."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rankline
from rankline_contract.catalogue.pairs import Pairs
from rankline_contract.recommender.query import Query
from rankline_training.recommender.data.dataset import build_dataset
from rankline_training.recommender.data.pair_counts import Blend, PairCounts
from rankline_training.recommender.data.part import Part
from rankline_training.recommender.run import Run

START, DAY = 1_600_000_000, 86_400
seeded = settings(derandomize=True, deadline=None, max_examples=60)
kinds = st.sampled_from(["view", "purchase", "purchase", "dislike"])
rows = st.tuples(st.sampled_from("ab"), st.sampled_from("stuvwx"), st.integers(0, 12), kinds)
# Short enough for every window to reach a history's end.
logs = st.lists(rows, max_size=8).map(lambda log: [*log, ("a", "s", 3, "purchase")])


def dataset(log):
    return build_dataset(pl.DataFrame(log, ["user", "item", "time", "event"], orient="row"))


def frame(histories):
    events = [
        (u, item, START + DAY * n) for u, own in histories.items() for n, item in enumerate(own)
    ]
    return pl.DataFrame(events, ["user", "item", "time"], orient="row")


def counted(data, source_events):
    return PairCounts.of(Part.whole(data), True, source_events)


def dense(pairs, values):
    size = len(pairs.offsets) - 1
    table = np.zeros((size, size, values.shape[1]))
    table[np.arange(size).repeat(np.diff(pairs.offsets)), pairs.items] = values
    return table


@seeded
@given(logs)
def test_each_pair_is_counted_in_its_column(log):
    liked, expected = [event for event in log if event[3] != "dislike"], Counter()
    for user, source, then, _ in liked:
        steps = sorted({event[2] for event in liked if event[0] == user})
        for other, target, now, kind in liked:
            if (other, kind) == (user, "purchase") and (now != then or source != target):
                later = steps.index(now) - steps.index(then)
                column = 4 if later < 0 else 5 if later == 0 else later.bit_length() - 1
                expected[source, target, column] += 1
    data = dataset(log)
    pairs = counted(data, 16)
    table, ids = dense(pairs, pairs.counts), data.item_ids
    assert {(ids[a], ids[b], c): table[a, b, c] for a, b, c in np.argwhere(table)} == expected
    rows = pairs.blended(Blend())
    table, fewer = dense(rows, rows.strengths), rows.without(np.array([0]))
    table[0] = table[:, 0] = 0
    assert np.array_equal(dense(fewer, fewer.strengths), table)


@seeded
@given(logs, st.lists(st.tuples(st.integers(0, 8), st.integers(0, 3)), min_size=1, max_size=7))
def test_a_request_sums_the_rows_of_its_latest_events(log, history):
    counts = counted(dataset(log), 4)
    arrays = counts.blended(Blend(fading=0.5)).arrays()
    # Items from 6 on joined later, and have no row.
    table = np.zeros((9, 9, 4))
    table[: len(counts.popularity), : len(counts.popularity)] = dense(
        counts, arrays["pair_strengths"]
    )
    items, times = np.array(sorted(history, key=lambda event: event[1]), np.int32).T
    ago = np.array([len(set(times[times > time])) for time in times[-4:]])
    expected = np.concatenate(
        [np.average(table[items[-4:]], 0, weights).T for weights in (ago == 0, 0.5**ago, ago >= 0)]
    )
    related, candidates = (
        Pairs(arrays).related([SimpleNamespace(items=items, times=times)]),
        np.array([0, 2, 3, 7], np.int32),
    )
    np.testing.assert_allclose(related.features(candidates), expected[:, candidates], rtol=1e-5)
    found, scores = related.scored()
    assert found.tolist() == expected[4].nonzero()[0].tolist()
    np.testing.assert_allclose(scores, expected[4, found], rtol=1e-5)
    assert Pairs(arrays).lacks(np.arange(9)).tolist() == (~table.any((1, 2))).tolist()


def test_a_hub_keeps_its_strongest_pairs_and_a_huge_basket_costs_only_its_size():
    visits = {f"u{n}": ["hub", f"i{n}"] for n in range(300)}
    visits |= {f"again{n}": ["hub", f"i{200 + n % 100}"] for n in range(300)}
    pairs = counted(data := build_dataset(frame(visits)), 16)
    kept = {data.item_ids[item] for item in pairs.items[: pairs.offsets[1]]}
    assert kept == {f"i{n}" for n in range(200, 300)}
    basket = pl.DataFrame({"user": "u", "item": np.arange(20_000).astype(str), "time": START})
    assert counted(build_dataset(basket), 16).counts.sum() <= 32 * 20_000


@pytest.mark.parametrize("noise", [0, 1])
def test_validation_chooses_how_far_back_to_look(noise, tmp_path):
    """With noise, every second event says nothing, and what counts is the one before it."""
    random, histories = np.random.default_rng(0), {}
    for user in range(400):
        walk = [f"i{n % 150}" for n in random.integers(150) + np.arange(6)]
        if noise:
            walk = [x for item in walk for x in (item, f"n{random.integers(40)}")]
        histories[f"u{user}"] = walk
    run = rankline.train(frame(histories), tmp_path / "run", recipe="transitions", quiet=True)
    blend = Blend.stored(Run.open(run).eager().pipeline.catalogue.arrays)
    assert (blend.window > Blend().window) == bool(noise)


def test_the_recipe_serves_what_follows_and_a_warm_start_counts_on(ring_log, tmp_path):
    run = rankline.train(ring_log(), tmp_path / "run", recipe="transitions", quiet=True)
    report = rankline.evaluate(run)
    assert report["served"] == "transitions" and report["metrics"]["transitions"]["ndcg@10"] > 0.8
    rankline.export(run, repository := tmp_path / "repository", quiet=True)
    reply = rankline.load(repository).recommend(history=["i5", "i6"], k=50, exclude=["i8"])
    assert (reply.source, reply.ids[:2], len(reply.ids)) == ("transitions", ["i7", "i9"], 50)

    later = frame({f"new{n}": ["i6", "novelty"] for n in range(90)})
    later = later.with_columns(pl.col("time") + 200 * DAY)
    run = rankline.train(later, tmp_path / "next", warm_start=run, quiet=True)
    rankline.export(run, repository, force=True, quiet=True)
    assert set(rankline.load(repository).recommend(history=["i6"], k=2).ids) == {"novelty", "i7"}


def test_a_ranker_with_no_steps_to_speak_of_is_as_good_as_the_counts(ring_log, tmp_path):
    """Retrieval is untrained and offers 2 of 300 items, so the counts must bring the candidates."""
    untrained = {"max_steps": 1, "learning_rate": 1e-9}
    given = {"retrieval": untrained | {"start": "random"}, "ranker": untrained, "candidates": 8}
    run = rankline.train(ring_log(400, 300), tmp_path / "run", settings=given, quiet=True)
    report = rankline.evaluate(run)
    ndcg = {name: row["ndcg@10"] for name, row in report["metrics"].items()}
    assert report["served"] == "ranker" and ndcg["ranker"] > 0.9 * ndcg["transitions"]
    assert ndcg["transitions"] > 0.7 > 0.2 > ndcg["retrieval"]


def test_words_in_common_rank_items_that_no_history_connects(tmp_path, with_items):
    """A user stays with one brand, whose items are too many for the counts to know them."""
    random = np.random.default_rng(0)
    picks = {f"u{n}": 10 * random.integers(150) + random.permutation(10)[:4] for n in range(500)}
    log = frame({user: [f"i{n}" for n in own] for user, own in picks.items()})
    items = pl.DataFrame(
        {"item": f"i{n}", "title": f"Brand{n // 10} soap {n}"} for n in range(1500)
    )
    given = {"retrieval": {"max_steps": 1, "start": "random"}, "ranker.keep": "always"}
    run = Run.open(rankline.train(log, tmp_path / "run", items=items, settings=given, quiet=True))
    new = pl.DataFrame({"item": ["own", "other"], "title": ["Brand7 oil", "Brand90 oil"]})
    (tmp_path / "grown").mkdir()
    eager = with_items(run, pl.concat((items, new)), tmp_path / "grown", print).eager()
    catalogue = eager.pipeline.catalogue
    history = run.snapshot().find(next(u for u, own in picks.items() if own[0] // 10 == 7))
    (answer,) = eager.run(eager.pipeline.rank([Query(history, candidates=["other", "own"])]))
    assert answer.item_ids == ["own", "other"]
    own, other = catalogue.text_vectors[-2:] @ catalogue.text_vectors[history.items[0]]
    assert own > 0.8 > 0.3 > other
