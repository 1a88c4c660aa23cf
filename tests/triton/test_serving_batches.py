import asyncio

import numpy as np
import pytest

from rankline_server.triton.client import TensorClient


@pytest.mark.parametrize("model", ["onnx_sums", "torch_sums"])
def test_ragged_requests_share_one_call_and_get_their_own_rows(server, models, model):
    shapes = [(1, 5), (3, 2), (2, 40), (2, 1)]
    requests = [models.sums_request(*shape, seed=seed) for seed, shape in enumerate(shapes)]

    async def call():
        client = TensorClient(server.grpc_url)
        assert await client.is_ready(model)
        alone = await client.infer(model, requests[1])
        together = await asyncio.gather(*(client.infer(model, each) for each in requests))
        await client.close()
        return alone, together

    alone, together = asyncio.run(call())
    assert alone["batch"].tolist() == [[3]] * 3
    np.testing.assert_array_equal(alone["sums"], together[1]["sums"])
    for request, answer in zip(requests, together, strict=True):
        np.testing.assert_array_equal(answer["sums"][:, 0], request["events"].sum((1, 2)))
        assert (answer["batch"] == 8).all()
