import json
import shutil

import numpy as np
import polars as pl
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_client import ItemChange
from rankline_contract.clicks.users import read_users
from rankline_contract.manifest.release import Release
from rankline_server.engines.engine import LocalEngine

CONTEXT = {"tab": "home"}


@pytest.fixture(scope="module")
def ranked(first_run, goal_runs, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranked")
    for model_format, recipe in (("onnx", "dlrm"), ("torchscript", "dlrm-dynamic")):
        options = {"format": model_format, "ranker": goal_runs[recipe], "quiet": True}
        rankline.export(first_run, root / model_format, **options)
    return {"onnx": root / "onnx", "torchscript": root / "torchscript"}


@pytest.fixture(scope="module")
def predicted(feed, goal_runs, offline):
    """By the training code, from whole rows."""

    def labels(user, ids, recipe="dlrm", **changes):
        rows = feed.joined(pl.DataFrame({"user_id": user, "item_id": ids}))
        rows = rows.join(feed.log.select("item_id", "length").unique(), "item_id", "left")
        found = offline(
            goal_runs[recipe], [r | CONTEXT | {"position": 1} | changes for r in rows.to_dicts()]
        )
        return dict(zip(["click", "like", "purchase", "revenue"], found.T, strict=True))

    return labels


def text(name, value):
    return triton.InferInput(name, [1, 1], "BYTES").set_data_from_numpy(np.array([[value]], object))


def scores(reply):
    return pytest.approx([item.score for item in reply.items], abs=1e-5, rel=1e-5)


@pytest.mark.parametrize(
    ("model_format", "recipe"), [("onnx", "dlrm"), ("torchscript", "dlrm-dynamic")]
)
def test_one_release_retrieves_and_ranks_through_triton(
    ranked, predicted, serve, model_format, recipe
):
    with (
        serve(ranked[model_format], "--engine", "triton", "--store", "none") as server,
        rankline.Client(server.url) as client,
        triton.InferenceServerClient(server.grpc_url) as grpc,
    ):
        for user in ("u1", "u2", "a stranger"):
            reply = client.recommend(user, context=CONTEXT)
            assert reply.source == "model" and len(reply.ids) == 10
            assert predicted(user, reply.ids, recipe)["click"] == scores(reply)
        asked = {"context": CONTEXT, "objective": {"like": 1}}
        reply = client.recommend("u1", history=["i3"], **asked)
        assert predicted("u1", reply.ids, recipe)["like"] == scores(reply)
        inputs = {"history": "i3", "user_id": "u1"} | {k: json.dumps(v) for k, v in asked.items()}
        result = grpc.infer("recommend", list(map(text, inputs, inputs.values())))
        assert result.as_numpy("scores")[0] == scores(reply)
        assert grpc.infer("recommend", [text("history", "i3")]).as_numpy("item_ids").size == 10


def test_changed_attributes_reach_grpc_callers_also_in_a_later_release(
    first_run, goal_runs, serve, eventually, tmp_path
):
    def export():
        return rankline.export(first_run, tmp_path, ranker=goal_runs["dlrm"], quiet=True)

    objective = {"click": {"times": "price"}}
    inputs = text("history", "i3"), text("objective", json.dumps(objective))
    export()
    with (
        serve(tmp_path, "--engine", "triton") as server,
        rankline.Client(server.url) as client,
        triton.InferenceServerClient(server.grpc_url) as grpc,
    ):
        last = client.recommend(history=["i3"], objective=objective).ids[-1]
        odd = ItemChange('new "é"\n', {"price": 1, "a,\u2028b": ["x"]})
        client.change_items([ItemChange(last, {"price": 5_000}), odd])
        reply = client.recommend(history=["i3"], objective=objective)
        assert reply.ids[0] == last
        assert grpc.infer("recommend", inputs).as_numpy("scores")[0] == scores(reply)
        later = str(export()).encode()
        eventually(lambda: grpc.infer("recommend", inputs).as_numpy("release")[0, 0] == later)
        assert grpc.infer("recommend", inputs).as_numpy("scores")[0] == scores(reply)


def test_the_warm_up_calls_every_model_that_triton_is_probed_on(ranked):
    release, called = Release.live(ranked["onnx"]), set()
    engine = LocalEngine(release)
    engine.on_stage = lambda stage, _: called.add(stage)
    engine.run_now(release.warm_up())
    assert called == set(release.manifest.tensor_models) == {"retrieve", "rank", "score"}


def test_the_objective_moves_the_lists(feed, ranked, predicted):
    model, prices = (
        rankline.load(ranked["onnx"]),
        dict(feed.items.select("item_id", "price").rows()),
    )

    def shown(**objective):
        lists = [
            model.recommend(f"u{n}", k=4, context=CONTEXT, objective=objective) for n in range(30)
        ]
        return [id_ for reply in lists for id_ in reply.ids]

    def cheerful(ids):
        return np.mean([int(id_[1:]) % 4 == 0 for id_ in ids])

    assert cheerful(shown(like=1)) > 0.9 and cheerful(shown(click=1, like=-20)) < 0.05
    by_count, by_value = shown(purchase=1), shown(purchase={"times": "price"})
    assert np.mean([prices[i] for i in by_value]) > 1.3 * np.mean([prices[i] for i in by_count])
    objective = {"click": 1, "like": -2, "purchase": {"weight": 0.5, "times": "price"}}
    reply = model.rank([*prices, "unknown"], user_id="u5", context=CONTEXT, objective=objective)
    assert reply.items[-1].id == "unknown"
    own, ids = predicted("u5", reply.ids[:-1]), reply.ids[:-1]
    value = own["click"] - 2 * own["like"] + 0.5 * own["purchase"] * [prices[i] for i in ids]
    assert value == pytest.approx([item.score for item in reply.items[:-1]], abs=1e-4)
    assert (np.diff(value) <= 1e-4).all()


def test_it_orders_the_first_runs_candidates_under_the_usual_rules(first_run, ranked, tmp_path):
    rankline.export(first_run, tmp_path, quiet=True)
    first, model = rankline.load(tmp_path), rankline.load(ranked["onnx"])
    assert set(model.recommend("u7", k=24).ids) == set(first.recommend("u7", k=24).ids)
    assert model.retrieve("u7").ids == first.retrieve("u7").ids
    assert model.recommend("u7", context={"position": 5}).items == model.recommend("u7").items
    rules = {"max_per": {"topic": 2}, "pin": [{"id": "i9", "position": 2}], "attributes": True}
    reply = model.recommend("u7", filter={"topic": ["t0", "t1"]}, explain=True, **rules)
    assert sorted(item.attributes["topic"] for item in reply.items) == ["t0", "t0", "t1", "t1"]
    assert reply.ids[1] == "i9"
    seen, cursor = [], ""
    while cursor is not None:
        page = model.recommend("u7", k=15, cursor=cursor)
        seen, cursor = seen + page.ids, page.next_cursor
    assert len(seen) == len(set(seen)) == 40
    assert model.recommend("u7", filter={"topic": ["none"]}).ids == []
    best = model.audience("i4", k=5, objective={"like": 1}, exclude_seen=False)
    own = model.rank(["i4"], user_id=best["user_id"][0], objective={"like": 1})
    assert best["score"][:1].to_list() == scores(own)
    with pytest.raises(rankline.RanklineError, match="export --ranker"):
        first.recommend("u7", objective={"like": 1})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"objective": {"likes": 1}}, "Did you mean 'like'"),
        ({"objective": {}}, "needs a weight"),
        ({"objective": {"like": 0}}, "no order"),
        ({"objective": {"like": "high"}}, "must be a number"),
        ({"objective": {"like": 1e300}}, "lie within"),
        ({"objective": {"like": {"times": "cost"}}}, "attribute 'cost'"),
        ({"context": {"tap": "home"}}, "Did you mean 'tab'"),
    ],
)
def test_a_bad_goal_is_refused(ranked, fields, cause):
    with pytest.raises(rankline.RanklineError, match=cause):
        rankline.load(ranked["onnx"]).recommend("u1", **fields)


def test_placements_variants_changes_and_erasure(
    first_run, goal_runs, predicted, serve, command, tmp_path
):
    first = shutil.copytree(first_run, tmp_path / "first")
    ranker, repository = shutil.copytree(goal_runs["dlrm"], tmp_path / "ranker"), tmp_path / "r"
    rankline.export(first, repository, ranker=ranker, quiet=True)
    export = "export", first, "--repository", repository, "--ranker", ranker
    result = command(*export, "--objective", '{"like": 1}', "--variant", "likes")
    assert result.returncode == 0 and "reads 'tab' from each request's context" in result.stderr
    rankline.export(first, repository, variant="plain", quiet=True)
    with serve(repository, "--engine", "local") as server, rankline.Client(server.url) as client:

        def ask(variant="live", **fields):
            return client.recommend("u1", context=CONTEXT, variant=variant, **fields)

        likes = ask(objective={"like": 1})
        assert ask("likes").items == likes.items != ask().items
        client.put_placement("fun", objective={"like": 1})
        assert ask(placement="fun").items == likes.items
        assert ask("plain", placement="fun").degraded == ("objective",)
        with pytest.raises(rankline.RanklineError, match="no label 'fun'"):
            client.put_placement("fun", objective={"fun": 1})

        # The recommender's file has the price, and only the click model's has the tags.
        change = {"price": 3, "tags": None}
        client.change_items([ItemChange("i8", change), ItemChange("new", {"topic": "t1"})])
        for item, changed in (("i8", change), ("new", {"topic": "t1"})):
            reply = client.rank(
                [item], user_id="u1", context=CONTEXT, objective={"revenue": 1}, variant="live"
            )
            assert predicted("u1", [item], **changed)["revenue"] == scores(reply)

        assert not client.erase_user("u1").pending
        reply = ask(exclude=["i8", "new"])
        assert predicted("u1", reply.ids, segment=None, age=None)["click"] == scores(reply)
    for file in (ranker / "users.safetensors", repository / "r1.users", repository / "r2.users"):
        assert len(read_users(file)["ids"]) == 199
    for name in ("likes", "plain"):
        command("variants", "remove", name, "--repository", repository)
    assert command("releases", "prune", "--keep", 1, "--repository", repository).returncode == 0
    assert [path.name for path in repository.glob("*.users")] == ["r1.users"]


def test_what_cannot_be_a_second_stage_is_refused(first_run, goal_runs, click_runs, tmp_path):
    for options, cause in (
        ({"ranker": first_run}, "takes a click model's run"),
        ({"ranker": click_runs["dlrm"]}, "no item column"),
        ({"objective": {"like": 1}}, "--ranker"),
        ({"ranker": goal_runs["dlrm"], "objective": {"fun": 1}}, "no label 'fun'"),
        ({"ranker": goal_runs["dlrm"], "objective": {"like": {"times": "cost"}}}, "'cost'"),
    ):
        with pytest.raises(rankline.RanklineError, match=cause):
            rankline.export(first_run, tmp_path / "repository", quiet=True, **options)
    assert not list(tmp_path.glob("repository/*/*"))
