"""What was evaluated is what is served, whatever the format, the engine or the protocol."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_contract.recommender.mapping import map_history
from rankline_contract.recommender.query import Query
from rankline_training.recommender.run import Run

TOLERANCE, DAY = 1e-4, 86_400
WAYS = [(form, engine) for form in ("onnx", "torchscript") for engine in ("triton", "local")]
on_triton = pytest.mark.parametrize("server", WAYS[::2], indirect=True, ids="-".join)


@pytest.fixture(scope="module")
def servers(repositories, serve):
    with ExitStack() as stack:
        yield cache(
            lambda form, engine: stack.enter_context(serve(repositories[form], "--engine", engine))
        )


@pytest.fixture(params=WAYS, ids="-".join)
def server(request, servers):
    return servers(*request.param)


@pytest.fixture(scope="module")
def eager(retail_run):
    return Run.open(retail_run).eager()


@pytest.fixture(scope="module")
def histories(retail_run, eager):
    """Ids and times of real customers, from one event to hundreds."""
    snapshot, ids = Run.open(retail_run).snapshot(), eager.pipeline.catalogue.ids
    found = sorted(map(snapshot.at, range(len(snapshot))), key=lambda history: len(history.items))
    return [([ids[i] for i in h.items], h.times.tolist()) for h in found[:: len(found) // 24]]


def offline(eager, operation, ids, times=None, **options):
    history = map_history(eager.pipeline.catalogue, None, ids, times)
    query = Query(history, **{"time": int(time.time())} | options)
    return eager.run(getattr(eager.pipeline, operation)([query]))[0]


def assert_same(ids, scores, expected):
    """Only items whose scores are within the tolerance may trade places."""
    np.testing.assert_allclose(scores, expected.scores, atol=TOLERANCE, rtol=0)
    known = dict(zip(expected.item_ids, expected.scores, strict=True))
    deserved = [known.get(id_, expected.scores[-1]) for id_ in ids]
    np.testing.assert_allclose(scores, deserved, atol=TOLERANCE, rtol=0)
    assert len(set(ids)) == len(ids) and len(set(ids) - set(known)) <= 1


@pytest.mark.parametrize("operation", ["recommend", "retrieve", "rank"])
def test_concurrent_http_requests_match_eager_pytorch(server, eager, histories, operation):
    options = {"k": 20}
    if operation == "rank":
        options = {"candidates": eager.pipeline.catalogue.ids[:450]}

    def ask(history):
        events = [rankline.Event(*event) for event in zip(*history, strict=True)]
        return getattr(client, operation)(history=events, time=history[1][-1] + DAY, **options)

    with rankline.Client(server.url, timeout=60) as client, ThreadPoolExecutor(8) as pool:
        for history, reply in zip(histories, pool.map(ask, histories), strict=True):
            expected = offline(eager, operation, *history, time=history[1][-1] + DAY, **options)
            assert_same(reply.ids, [item.score for item in reply.items], expected)


@pytest.mark.parametrize("server", [WAYS[0], WAYS[1]], indirect=True, ids="-".join)
def test_held_out_customers_reproduce_the_offline_metric(server, retail_run, held_out):
    report = rankline.evaluate(retail_run)
    assert len(held_out) == report["users"] > 400

    def ndcg(ask):
        total = 0
        for user, moment, basket in held_out:
            ids = ask(user, time=moment).ids
            gain = sum(1 / math.log2(rank + 2) for rank, id_ in enumerate(ids) if id_ in basket)
            total += gain / sum(1 / math.log2(rank + 2) for rank in range(min(len(basket), 10)))
        return pytest.approx(total / len(held_out), abs=0.001)

    with rankline.Client(server.url, timeout=60) as client:
        assert report["metrics"]["ranker"]["ndcg@10"] == ndcg(client.recommend)
        assert report["metrics"]["retrieval"]["ndcg@10"] == ndcg(client.retrieve)


@on_triton
def test_a_stock_grpc_client_gets_the_same_lists(server, eager, histories, grpc_inputs):
    width = max(len(ids) for ids, _ in histories)
    padded = [ids + [""] * (width - len(ids)) for ids, _ in histories]
    times = [times + [0] * (width - len(times)) for _, times in histories]
    counts = [[5 + row] for row in range(len(histories))]
    with triton.InferenceServerClient(server.grpc_url) as client:
        plain = client.infer("recommend", grpc_inputs(history=padded))
        timed = client.infer("recommend", grpc_inputs(history=padded, times=times, k=counts))

    assert plain.as_numpy("release").tolist() == [[b"1"]] * len(histories)
    for row, (ids, moments) in enumerate(histories):
        for result, given, k in ((plain, None, 10), (timed, moments, 5 + row)):
            found = [id_.decode() for id_ in result.as_numpy("item_ids")[row]]
            assert not any(found[k:])
            expected = offline(eager, "recommend", ids, given, k=k)
            assert_same(found[:k], result.as_numpy("scores")[row, :k], expected)


@on_triton
def test_triton_batches_requests_of_mixed_lengths(server, histories, grpc_inputs):
    def counts(model):
        (stats,) = client.get_inference_statistics(model).model_stats
        return np.array([stats.inference_count, stats.execution_count])

    def mean_batch(model, requests):
        before = counts(model)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda inputs: client.infer(model, inputs), requests * 8))
        return np.divide(*counts(model) - before)

    def tensors(length):
        events = triton.InferInput("events", [1, length, 5], "INT64")
        sizes = triton.InferInput("sizes", [1, 2], "INT64")
        events.set_data_from_numpy(np.zeros((1, length, 5), np.int64))
        return [events, sizes.set_data_from_numpy(np.array([[length, 10]]))]

    with triton.InferenceServerClient(server.grpc_url) as client:
        assert mean_batch("recommend", [grpc_inputs(history=[ids]) for ids, _ in histories]) > 1
        assert mean_batch("r1_retrieve", [tensors(length) for length in range(1, 33)]) > 1


@pytest.mark.parametrize("server", WAYS[:1], indirect=True, ids="-".join)
def test_a_malformed_grpc_request_fails_alone(server, histories, grpc_inputs):
    ids = histories[5][0]
    requests = {
        "k must be between": grpc_inputs(history=[ids], k=[[0]]),
        "Give one for each event": grpc_inputs(history=[ids], times=[[1]]),
        "not UTF-8": grpc_inputs(history=[[b"\xff"]]),
        "milliseconds": grpc_inputs(history=[ids], time=[[1_700_000_000_000]]),
        "fine": grpc_inputs(history=[ids], k=[[3]]),
    }

    def outcome(inputs):
        try:
            return "fine" * (client.infer("recommend", inputs).as_numpy("scores").shape == (1, 3))
        except triton.InferenceServerException as error:
            assert "INVALID_ARGUMENT" in error.status()
            return error.message()

    with triton.InferenceServerClient(server.grpc_url) as client, ThreadPoolExecutor(10) as pool:
        outcomes = pool.map(outcome, list(requests.values()) * 10)
        for expected, found in zip(list(requests) * 10, outcomes, strict=True):
            assert expected in found


@pytest.mark.parametrize("server", WAYS[:1], indirect=True, ids="-".join)
def test_a_gateway_can_use_another_triton(server, serve, repositories):
    with serve(repositories["onnx"], "--triton-url", server.grpc_url) as second:
        first_reply, second_reply = (
            httpx.post(f"{url}/v1/recommend", json={"user_id": "12348"}).json()
            for url in (server.url, second.url)
        )
    assert first_reply["source"] == "model" and first_reply["items"] == second_reply["items"]
