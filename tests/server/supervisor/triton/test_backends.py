import asyncio
import json

import numpy as np
import onnx
import pytest
import torch
import tritonclient.grpc
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_contract.errors import ConfigError, ServingError
from rankline_server.engines.triton.client import TensorClient
from rankline_server.supervisor.triton import DEVICE_VARIABLE
from rankline_server.supervisor.triton.backends.batching import run_batch
from rankline_server.supervisor.triton.backends.config import ModelConfig, TensorConfig
from rankline_server.supervisor.triton.backends.onnx_backend import OnnxBackend
from rankline_server.supervisor.triton.backends.torch_backend import TorchBackend
from rankline_server.supervisor.triton.control import Control


@pytest.fixture(autouse=True)
def as_triton_starts_them(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")


@pytest.mark.parametrize("model", ["onnx_sums", "torch_sums"])
def test_ragged_requests_share_one_call_and_get_their_own_rows(server, models, model):
    shapes = [(1, 5), (3, 2), (2, 40), (2, 1)]
    requests = [models.sums_request(*shape, seed=seed) for seed, shape in enumerate(shapes)]

    async def call():
        client = TensorClient(server.grpc_url)
        control = Control(server.grpc_url)
        assert await control.is_ready(model)
        await control.close()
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


def test_a_stock_client_gets_only_the_outputs_it_asks_for(server, models):
    request = models.sums_request(8, 3)
    inputs = [
        tritonclient.grpc.InferInput(name, array.shape, "INT64").set_data_from_numpy(array)
        for name, array in request.items()
    ]
    wanted = [tritonclient.grpc.InferRequestedOutput("sums")]
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        result = client.infer("onnx_sums", inputs, outputs=wanted)
    np.testing.assert_array_equal(result.as_numpy("sums")[:, 0], request["events"].sum((1, 2)))
    assert result.as_numpy("batch") is None


@pytest.mark.parametrize("model", ["onnx_sums", "torch_sums"])
def test_a_failed_batch_leaves_the_model_serving(server, models, model):
    good = models.sums_request(8, 2)

    async def call():
        client = TensorClient(server.grpc_url)
        with pytest.raises(ServingError, match=r"out of (data )?bounds"):
            await client.infer(model, {**good, "widths": good["widths"] + 50})
        answer = await client.infer(model, good)
        await client.close()
        return answer

    np.testing.assert_array_equal(asyncio.run(call())["sums"][:, 0], good["events"].sum((1, 2)))


RAGGED = ModelConfig(
    path=None,
    batched=True,
    inputs=[TensorConfig("events", "INT64", (-1, 3), True), TensorConfig("widths", "INT64", (1,))],
    outputs=[],
    parameters={},
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 6)), min_size=1, max_size=6))
def test_any_batch_is_one_call_and_is_split_by_rows(models, shapes):
    requests = [models.sums_request(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    calls = []

    def session(inputs):
        calls.append(inputs["events"].ndim)
        rows = np.split(inputs["events"], 3 * inputs["widths"].cumsum()[:-1])
        return {"sums": np.array([row.sum() for row in rows])}

    answers = run_batch(session, RAGGED, requests)
    assert calls == [1]
    assert [answer["sums"].tolist() for answer in answers] == [
        request["events"].sum((1, 2)).tolist() for request in requests
    ]


def test_an_output_without_one_row_for_each_input_row_is_refused(models):
    with pytest.raises(ServingError, match=r"shape \[1\], but the batch has 2 rows"):
        run_batch(lambda _: {"sums": np.zeros(1)}, RAGGED, [models.sums_request(2, 1)])


def tensor(name, dims=(2,), **more):
    return {"name": name, "data_type": "TYPE_FP32", "dims": list(dims), **more}


def load(backend, folder, inputs, outputs, **more):
    """Open a model as Triton would, from a config in the JSON form that Triton passes."""
    config = {"max_batch_size": 4, "input": inputs, "output": outputs, **more}
    arguments = {
        "model_config": json.dumps(config),
        "model_repository": str(folder.parent),
        "model_version": folder.name,
    }
    return backend.open(ModelConfig.from_arguments(arguments, backend.default_file))


def save_identity(path, shape):
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    graph = f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}"
    onnx.save(onnx.parser.parse_model(header + graph), path)


X, Y = tensor("x"), tensor("y")
ONE_AXIS = {"dims": [1], "reshape": {"shape": []}}


@pytest.mark.parametrize(
    ("shape", "inputs", "outputs", "more", "message"),
    [
        ("1, 2", [X], [Y], {}, "needs a dynamic first axis"),
        ("b, 3", [X], [Y], {}, r"'x' is \[-1, 2\] in the config but \[-1, 3\]"),
        ("b, 2", [tensor("x", [-1])], [Y], {}, r"'x' is \[-1, -1\] in the config"),
        ("b, n", [X], [Y], {}, r"'y' is \[-1, 2\] in the config but \[-1, -1\]"),
        ("b, 2, 1", [X], [Y], {}, "'x' is"),
        ("b, 2", [X, tensor("pruned")], [Y], {}, "has the inputs"),
        ("b, 2", [X], [tensor("z")], {}, "no output 'z'"),
        ("b, 2", [tensor("x", data_type="TYPE_INT32")], [Y], {}, "TYPE_INT32"),
        ("b, 2", [tensor("x", data_type="TYPE_STRING")], [Y], {}, "only numbers"),
        ("b, 2", [tensor("x", allow_ragged_batch=True)], [Y], {}, "ragged"),
        ("b, 2", [tensor("x", optional=True)], [Y], {}, "optional"),
        ("b, 2", [X], [], {}, "must list"),
        ("b, 2", [X], [Y], {"batch_input": [{}]}, "native backend"),
        (
            "b, 2",
            [X],
            [Y],
            {"parameters": {"intra_op_thread_count": {"string_value": "all"}}},
            "whole number",
        ),
    ],
)
def test_onnx_configs_that_do_not_fit_the_graph(tmp_path, shape, inputs, outputs, more, message):
    save_identity(tmp_path / "model.onnx", shape)
    with pytest.raises(ConfigError, match=message):
        load(OnnxBackend(), tmp_path, inputs, outputs, **more)


@pytest.mark.parametrize(
    ("shape", "inputs", "outputs", "more", "sizes"),
    [
        ("b, n", [X], [tensor("y", [-1])], {}, (3, 2)),
        ("b", [tensor("x", **ONE_AXIS)], [tensor("y", **ONE_AXIS)], {}, (3,)),
        ("2", [X], [Y], {"max_batch_size": 0}, (2,)),
    ],
)
def test_onnx_configs_that_fit_a_graph_in_a_folder(tmp_path, shape, inputs, outputs, more, sizes):
    (tmp_path / "model.onnx").mkdir()
    save_identity(tmp_path / "model.onnx" / "model.onnx", shape)
    session = load(OnnxBackend(), tmp_path, inputs, outputs, **more)
    assert session({"x": np.ones(sizes, np.float32)})["y"].shape == sizes


class Arithmetic(torch.nn.Module):
    def forward(self, left, right):
        return left - right, left * right


class ReturnsDict(torch.nn.Module):
    def forward(self, x):
        return {"y": x}


def load_arithmetic(models, folder, inputs, outputs, **more):
    models.save_script(Arithmetic(), folder / "model.pt")
    return load(TorchBackend(), folder, [*map(tensor, inputs)], [*map(tensor, outputs)], **more)


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ({"right": 2, "left": 5}, ["a", "b"], {"a": 3, "b": 10}),
        ({"in__1": 2, "in__0": 5}, ["out__1", "out__0"], {"out__0": 3, "out__1": 10}),
        ({"b": 5, "a": 2}, ["out__1"], {"out__1": 10}),
        ({"right": 5, "in__0": 2}, ["out__1", "other"], {"out__1": 3, "other": 10}),
    ],
)
def test_torchscript_binds_by_name_then_index_then_order(
    models, tmp_path, inputs, outputs, expected
):
    unoptimized = {"DISABLE_OPTIMIZED_EXECUTION": {"string_value": "true"}}
    session = load_arithmetic(models, tmp_path, inputs, outputs, parameters=unoptimized)
    answer = session({name: np.full((1, 2), value, np.float32) for name, value in inputs.items()})
    assert {name: array[0, 0] for name, array in answer.items()} == expected


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["left"], ["a"], r"forward\(\) takes"),
        (["a__0", "b__0"], ["a"], "distinct positions"),
        (["left", "right"], ["a__2"], "only 2"),
        (["left", "right"], ["a", "b", "c"], "only 2"),
    ],
)
def test_torchscript_configs_that_do_not_fit(models, tmp_path, inputs, outputs, message):
    with pytest.raises(ConfigError, match=message):
        load_arithmetic(models, tmp_path, inputs, outputs)


def test_the_parameter_that_aborts_the_native_backend_is_refused(models, tmp_path):
    fatal = {"INTER_OP_THREAD_COUNT": {"string_value": "1"}}
    with pytest.raises(ConfigError, match="Remove INTER_OP_THREAD_COUNT"):
        load_arithmetic(models, tmp_path, ["left", "right"], ["a"], parameters=fatal)


def test_torchscript_results_must_be_tensors_of_the_configured_type(models, tmp_path):
    session = load_arithmetic(models, tmp_path, ["left", "right"], ["a"])
    with pytest.raises(ServingError, match="'a' is float64, but the config says float32"):
        session({"left": np.ones((1, 2)), "right": np.ones((1, 2))})
    models.save_script(ReturnsDict(), tmp_path / "model.pt")
    with pytest.raises(ConfigError, match="only tensors, not Dict"):
        load(TorchBackend(), tmp_path, [X], [Y])
