"""The generator against the real Triton."""

import base64
import csv
import json

import numpy as np
import pytest

from rankline_client.bench import GrpcTarget, HttpTarget, answers, sweep
from rankline_contract.errors import ConfigError, DataError, ServingError
from rankline_server.supervisor.triton.install import obstacle
from rankline_server.supervisor.triton.process import TritonProcess

CONFIGS = {
    "recommend": """
        max_batch_size: 4
        input { name: "history" data_type: TYPE_STRING dims: -1 }
        input { name: "times" data_type: TYPE_INT64 dims: -1 optional: true }
        output { name: "item_ids" data_type: TYPE_STRING dims: -1 }
        output { name: "scores" data_type: TYPE_FP32 dims: -1 }
        output { name: "source" data_type: TYPE_STRING dims: 1 }
    """,
    "double": """
        input { name: "x" data_type: TYPE_INT32 dims: [2, -1] }
        output { name: "y" data_type: TYPE_INT32 dims: [2, -1] }
    """,
}
MODEL = """
import time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.005)
        return [self.answer({t.name(): t.as_numpy() for t in r.inputs()}) for r in requests]

    def answer(self, given):
        if "x" in given:
            return pb.InferenceResponse([pb.Tensor("y", given["x"] * 2)])
        history = given["history"]
        if b"refuse" in history:
            return pb.InferenceResponse(error=pb.TritonError("No.", pb.TritonError.INVALID_ARG))
        scores = given.get("times", np.ones(history.shape)).astype(np.float32)
        source = np.where(history[:, :1] == b"cold", b"popular", b"model").astype(object)
        outputs = {"item_ids": history, "scores": scores, "source": source}
        return pb.InferenceResponse([pb.Tensor(*output) for output in outputs.items()])
"""
SAMPLES = [
    {"history": {"content": ["a", "é"], "shape": [2]}, "times": {"content": [5, 6], "shape": [2]}},
    {"history": ["b"], "times": [7]},
    {"history": [1, 2, 3], "times": [1, 2, 3]},
]
ECHOES = [
    {"item_ids": ["a", "é"], "scores": [5, 6]},
    {"item_ids": ["b"], "scores": [7]},
    {"item_ids": ["1", "2", "3"], "scores": [1, 2, 3]},
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(reason)
    repository = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1" / "model.py").write_text(MODEL)
        (repository / name / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    with TritonProcess(repository, list(CONFIGS)) as triton:
        yield triton.grpc_url


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_ragged_samples_reach_the_model_at_any_batch_size(url, batch_size):
    assert answers(GrpcTarget(url, "recommend", SAMPLES, batch_size=batch_size)) == ECHOES


def test_any_model_takes_every_form_of_input_data(url):
    raw = base64.b64encode(np.arange(4, dtype=np.int32).tobytes()).decode()
    forms = [[0, 1, 2, 3], {"content": [0, 1, 2, 3], "shape": [2, 2]}, {"b64": raw}]
    target = GrpcTarget(f"grpc://{url}", "double", [{"x": form} for form in forms], version="1")
    assert answers(target) == [{"y": [0, 2, 4, 6]}] * 3


def test_a_binary_header_is_written_in_base64(url):
    assert answers(GrpcTarget(url, "recommend", SAMPLES, headers={"X-Trace-Bin": "AAA"})) == ECHOES
    with pytest.raises(ConfigError, match="base64"):
        answers(GrpcTarget(url, "recommend", SAMPLES, headers={"x-trace-bin": "A"}))


def test_the_breakdown_and_the_batch_size_reach_the_reports(url, run_bench, input_data, tmp_path):
    options = ["--input-data", input_data(SAMPLES, validation_data=ECHOES), "-p", "300"]
    options += ["--concurrency-range", "4", "--json", "-f", tmp_path / "out.csv"]
    run = run_bench(url, "-m", "recommend", "-b", "2", *options)
    assert run.exit_code == 0
    (result,) = json.loads(run.stdout)["results"]
    assert (result["errors"], result["wrong"], list(result["triton"])) == (0, 0, ["recommend"])
    times = result["triton"]["recommend"]
    # One instance sleeps for 5 ms while the other requests queue.
    assert times["compute_infer_ms"] >= 5 and times["queue_ms"] > 0
    assert times["batch_size"] == pytest.approx(2, rel=0.3)
    # Only the requests in flight at the end fall outside the windows.
    samples = round(result["throughput"] * result["seconds"])
    assert result["requests"] < samples <= 2 * result["requests"]
    with (tmp_path / "out.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert int(row["Server Queue"]) == round(times["queue_ms"] * 1000)


def test_errors_fallbacks_and_wrong_answers_are_counted_at_a_rate(url, quick):
    samples = [*SAMPLES[:2], {"history": ["refuse"]}, {"history": ["cold"]}]
    target = GrpcTarget(url, "recommend", samples)
    method = quick(measurement_interval_ms=100, request_distribution="poisson")
    (result,) = sweep(target, rates=[80], method=method, expected=[ECHOES[0]] * 4)
    assert result.wrong == (result.requests + 2) // 4
    assert result.error_reasons == {"gRPC INVALID_ARGUMENT": (result.requests + 1) // 4}
    assert result.fallbacks == result.requests // 4 > 0


def test_the_triton_behind_a_gateway_gives_the_breakdown(url, server, quick, refusing_address):
    from tritonclient import grpc

    tensor = grpc.InferInput("x", [2, 1], "INT32").set_data_from_numpy(np.ones((2, 1), np.int32))
    with grpc.InferenceServerClient(url) as client:
        server.answer = lambda *_: (client.infer("double", [tensor]), (200, {}))[1]
        target = HttpTarget(server.url, [{}], triton_url=url)
        (result,) = sweep(target, concurrency=[1], method=quick(measurement_interval_ms=200))
        assert list(result.triton) == ["double"]

        target = HttpTarget(server.url, [{}], triton_url=refusing_address)
        (result,) = sweep(target, concurrency=[1], method=quick())
        assert result.triton == {} and "no breakdown" in result.warnings[-1]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({}, "lacks the input 'x'"),
        ({"x": [1, 2], "z": [1]}, "has 'z'; the inputs are x"),
        ({"x": [1, 2, 3]}, "3 values"),
        ({"x": {"content": [1, 2], "shape": [1, 2]}}, r"shape \[1, 2\], not \[2, -1\]"),
        ({"x": [1.5, 2]}, "holds 1.5"),
        ({"x": [2**31, 2]}, "holds 2147483648"),
        ({"x": ["1", "2"]}, "holds text"),
        ({"x": {"b64": "AAAA"}}, "cannot be read as INT32"),
    ],
)
def test_a_sample_that_does_not_suit_the_model_is_named(url, sample, message):
    with pytest.raises(DataError, match=f"Sample 2 .*{message}"):
        answers(GrpcTarget(url, "double", [{"x": [1, 2]}, sample]))


def test_a_wrong_model_batch_size_or_port_is_explained(url, refusing_address):
    with pytest.raises(ServingError, match="unknown model"):
        answers(GrpcTarget(url, "absent", SAMPLES))
    with pytest.raises(ConfigError, match="at most 4"):
        answers(GrpcTarget(url, "recommend", SAMPLES, batch_size=5))
    with pytest.raises(DataError, match="different inputs"):
        answers(GrpcTarget(url, "recommend", [SAMPLES[0], {"history": ["a"]}], batch_size=2))
    with pytest.raises(ServingError, match="gRPC port"):
        answers(GrpcTarget(refusing_address, "recommend", SAMPLES))
