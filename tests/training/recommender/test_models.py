"""The contract of every model: it learns, resumes, and serves the scores that it evaluates."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

import rankline
from rankline_contract.recommender.history import History
from rankline_contract.recommender.query import Query
from rankline_training.config.loading import load
from rankline_training.fit.checkpoint import Checkpoint, write_tensors
from rankline_training.recommender.config import ENCODERS, RANKERS, RECIPES, Recipe
from rankline_training.recommender.models.encoder import Sequences
from rankline_training.recommender.models.hstu import Hstu
from rankline_training.recommender.models.hstu_ranker import HstuRanker
from rankline_training.recommender.run import Run

SMALL = {
    "retrieval": {"epochs": 4, "width": 16, "max_length": 12, "dropout": 0.1},
    "candidates": 30,
}
RANKED = {"ranker": {"keep": "always", "epochs": 6, "batch_lists": 8, "max_users": 400}}
MODELS = {
    "hstu": ("hstu", {"retrieval.channels": False}),
    "hstu-large": ("hstu-large", {"retrieval.blocks": 3}),
    "sasrec": ("sasrec", {"retrieval.loss.negatives": "per-position", "retrieval.loss.count": 16}),
    "two-tower": ("two-tower", {}),
    "hinge": ("two-tower", {"retrieval.loss": {"kind": "hinge", "hard_count": 2}}),
    "fused-ids": ("two-tower", {"retrieval.fused_ids": True}),
    "dynamic-ids": ("two-tower", {"retrieval.tables": {"sparse_embedx_threshold": 1}}),
    "tdm": ("tdm", {"retrieval.tree": {"beam": 12, "recluster": True}}),
    "hllm": ("hllm", {"retrieval.text.cache": False}),
    "llm-id": ("llm-id", {}),
    "dlrm-ranker": ("default", RANKED),
    "hstu-ranker": ("default", RANKED | {"ranker.model": "hstu"}),
}


def item_file(numbers):
    """From 60 on, an item is described as the one 60 before it."""
    return pl.DataFrame(
        {"item": f"i{n}", "price": n % 60 / 2, "title": f"Volume {n % 60}"} for n in numbers
    )


@pytest.fixture(scope="module", params=MODELS)
def train(request, ring_log):
    recipe, settings = MODELS[request.param]
    items = item_file(range(60))
    users = pl.DataFrame({"user": [f"u{n}" for n in range(200)], "land": ["x", "y"] * 100})

    def run(out, **options):
        options |= {"items": items, "users": users, "recipe": recipe, "settings": SMALL | settings}
        return rankline.train(ring_log(), out, quiet=True, **options)

    return run


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("model") / "run")


def test_every_built_in_model_is_held_to_this():
    recipes = [load(Recipe, RECIPES, *entry) for entry in MODELS.values()]
    assert {recipe.retrieval.model for recipe in recipes} == set(ENCODERS.built_in)
    assert {recipe.ranker.model for recipe in recipes if recipe.ranker} == set(RANKERS.built_in)


def test_it_learns(run):
    metrics = rankline.evaluate(run)["metrics"]
    served = metrics.get("ranker", metrics["retrieval"])
    assert served["ndcg@10"] > max(0.4, 3 * metrics["popularity"]["ndcg@10"])


def test_it_resumes_to_the_same_weights(train, run, tmp_path, monkeypatch):
    add = Checkpoint.add

    def stop_in_each_phase(self, *arguments):
        add(self, *arguments)
        if len(self.records) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "add", stop_in_each_phase)
    curves = Run.open(run).record.training.curves.values()
    for _ in [curve for curve in curves if len(curve) >= 2]:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "run", resume=True)
    resumed = train(tmp_path / "run", resume=True)
    assert Run.open(resumed).record.checksums == Run.open(run).record.checksums


@pytest.mark.parametrize("model_format", ["onnx", "torchscript"])
def test_it_serves_the_scores_that_it_evaluates(run, tmp_path, model_format):
    rankline.export(run, tmp_path / "repository", format=model_format)
    served, stored = rankline.load(tmp_path / "repository"), Run.open(run)
    eager, users = stored.eager(), [f"u{n}" for n in range(20)]
    histories = [stored.snapshot().find(user) for user in users]
    queries = [Query(history, time=int(history.times[-1]) + 60) for history in histories]
    batch = eager.run(eager.pipeline.recommend(queries))
    for user, query, expected in zip(users, queries, batch, strict=True):
        scores = [item.score for item in served.recommend(user, time=query.time).items]
        assert scores == pytest.approx(expected.scores, abs=1e-4)


def test_new_items_join_it_and_known_ones_keep_their_scores(run, tmp_path, with_items):
    stored = Run.open(run)
    grown = with_items(stored, item_file([*range(60), 70, 100]), tmp_path, print)
    before, after = stored.eager(), Run.open(grown.folder).eager()
    known = list(before.pipeline.catalogue.ids)
    assert list(after.pipeline.catalogue.ids) == [*known, "i70", "i100"]

    def scores(eager, history, candidates):
        items = eager.pipeline.catalogue.look_up(history)[0]
        answer = eager.run(eager.pipeline.rank([Query(History(items), candidates=candidates)]))[0]
        return dict(zip(answer.item_ids, answer.scores, strict=True))

    walk = ["i7", "i8", "i9"]
    assert scores(after, walk, known) == pytest.approx(scores(before, walk, known), abs=1e-5)
    # Each is found where its twin is, and leads to what follows its twin.
    for new, other, twin in (("i70", "i100", 10), ("i100", "i70", 40)):
        found = scores(after, [f"i{twin - 2}", f"i{twin - 1}"], [new, other])
        assert found[new] > found[other]
        following = scores(after, [new], [f"i{twin + 1}", f"i{51 - twin}"])
        assert following[f"i{twin + 1}"] > following[f"i{51 - twin}"]


def test_withdrawn_items_leave_its_lists_and_still_count_in_histories(run, tmp_path, with_items):
    stored = Run.open(run)
    offered = [*range(0, 60, 3), 70]
    after = with_items(stored, item_file(offered), tmp_path / "few", print).eager()
    whole = with_items(stored, item_file([*range(60), 70]), tmp_path / "all", print).eager()
    catalogue, ids = after.pipeline.catalogue, {f"i{number}" for number in offered}
    query = Query(History(catalogue.look_up(["i6", "i7", "i8"])[0]), 60, exclude_seen=True)
    (found,) = after.run(after.pipeline.recommend([query]))
    assert set(found.item_ids) == ids - {"i6"}
    (expected,) = whole.run(whole.pipeline.rank([replace(query, candidates=found.item_ids)]))
    # The ring goes on by one step or two, and i70 is described as i10.
    assert found.item_ids[0] == expected.item_ids[0] in ("i9", "i70")


def test_it_continues_on_new_events_and_learns_new_items(run, tmp_path):
    """The new users leave the ring after i8, for an item that the first run never met."""
    walk = ["i6", "i7", "i8", "novelty", "i30"]
    rows = [
        (f"n{n}", i, 1_620_000_000 + 86_400 * (n + day))
        for n in range(150)
        for day, i in enumerate(walk)
    ]
    new = pl.DataFrame(rows, ["user", "item", "time"], orient="row")
    settings = {"retrieval.epochs": 3, "retrieval.learning_rate": 0.03}
    second = Run.open(
        rankline.train(new, tmp_path / "run", warm_start=run, settings=settings, quiet=True)
    )
    eager, before = second.eager(), Run.open(run).eager().pipeline.catalogue
    catalogue = eager.pipeline.catalogue
    assert list(catalogue.ids) == [*before.ids, "novelty"]
    assert catalogue.attributes_of("i7") == before.attributes_of("i7")

    def after(history):
        query = Query(History(catalogue.look_up(history)[0]), k=5)
        return eager.run(eager.pipeline.retrieve([query]))[0].item_ids

    assert "novelty" in after(walk[:3]) and "i30" in after(walk[:4])
    assert "i46" in after(["i43", "i44", "i45"])
    assert len(second.snapshot()) == 350


def histories():
    torch.manual_seed(0)
    times = torch.randint(10**6, (4, 9)).cumsum(1)
    items, types = torch.randint(50, (4, 9)), torch.randint(2, (4, 9))
    return Sequences(items, torch.tensor([9, 1, 4, 8]), times, times + 5000, types)


def unsettled(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(("channels", "timed"), [(False, True), (True, True), (True, False)])
def test_the_serving_form_equals_the_full_pass(blocks, heads, channels, timed):
    batch, model = histories(), unsettled(Hstu(50, 8, blocks, heads, 12, 0, timed, 2, channels))
    batch = batch if timed else batch._replace(times=None, next_times=None)
    torch.testing.assert_close(model.for_serving()(batch), model.latest(batch))


def test_candidates_in_one_pass_score_as_each_does_alone():
    batch, model = histories(), unsettled(HstuRanker(3, 50, 6, 8, 8, 9, 0.0, True, 2))
    model.prepare(torch.randn(9, 3), None)
    model.take_vectors(torch.randn(50, 6))
    features, items = torch.randn(4, 5, 3), torch.randint(50, (4, 5))
    together = model.score(features, items, batch)
    for row, length in enumerate(batch.lengths):
        own = Sequences(*(v[row, None] if v.dim() == 1 else v[row, None, :length] for v in batch))
        for place in range(5):
            alone = model.score(
                features[row, None, place, None], items[row, None, place, None], own
            )
            torch.testing.assert_close(alone[0, 0], together[row, place], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(
        together, model.score(features, items, batch._replace(items=49 - batch.items))
    )


def test_the_hstu_ranker_loads_weights_by_their_stored_names(tmp_path):
    trained, loaded = (unsettled(HstuRanker(3, 50, 6, 8, 8, 9, 0.0, True, 2)) for _ in range(2))
    write_tensors(tmp_path / "rank", trained.state_dict(prefix="ranker."))
    loaded.load_weights(tmp_path / "rank")
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


def test_two_towers_retrieve_an_item_with_no_events_from_its_attributes(tmp_path):
    random, kinds = np.random.default_rng(0), ["tea", "wool", "ink", "oak", "tin"]
    log = [
        (f"u{user}", f"{kinds[user % 5]}{n}")
        for user in range(200)
        for n in random.choice(8, 6, replace=False)
    ]
    items = pl.DataFrame([{"item": f"{kind}{n}", "kind": kind} for kind in kinds for n in range(9)])
    frame, settings = pl.DataFrame(log, ["user", "item"], orient="row"), {"retrieval.epochs": 8}
    run = rankline.train(
        frame, tmp_path / "run", items=items, recipe="two-tower", settings=settings, quiet=True
    )
    rankline.export(run, tmp_path / "repository")
    served = rankline.load(tmp_path / "repository")
    for kind in kinds:
        assert f"{kind}8" in served.recommend(history=[f"{kind}0", f"{kind}1"], k=7).ids
