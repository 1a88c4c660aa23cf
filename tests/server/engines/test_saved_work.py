"""What a request is spared: second calls to Triton, and encoding a history again."""

import httpx
import pytest
import tritonclient.grpc as triton


@pytest.mark.parametrize(("model_format", "ranks_there"), [("onnx", False), ("torchscript", True)])
def test_a_small_onnx_ranker_costs_no_call(serve, repositories, model_format, ranks_there):
    def rows_ranked():
        (model,) = grpc.get_inference_statistics("r1_rank").model_stats
        return model.inference_count

    with (
        serve(repositories[model_format], "--engine", "triton") as server,
        triton.InferenceServerClient(server.grpc_url) as grpc,
    ):
        before = rows_ranked()
        # These rank five rows each, and the supervisor's trials one.
        for _ in range(20):
            reply = httpx.post(f"{server.url}/v1/recommend", json={"user_id": "12348", "k": 1000})
            assert reply.json()["source"] == "model"
        assert (rows_ranked() - before >= 100) == ranks_there


def test_a_history_is_encoded_again_after_an_event_or_an_erasure(gateway, eventually):
    def ask():
        return shop.ask(user_id="u1", time=2_000_000_000)["items"]

    def encoded(times):
        eventually(lambda: shop.metric("stage_seconds_count", stage="retrieve") == times)

    with gateway() as shop:
        first = ask()
        assert ask() == ask() == first
        encoded(1)
        shop.post({"user_id": "u1", "item_id": "i7"}).raise_for_status()
        assert ask() == ask() != first
        encoded(2)
        shop.http.delete("/v1/users/u2").raise_for_status()
        eventually(lambda: ask() and shop.metric("stage_seconds_count", stage="retrieve") == 3)
