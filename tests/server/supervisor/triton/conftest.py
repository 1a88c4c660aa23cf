import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from rankline_server.supervisor.triton.process import TritonProcess

# Sums each row of a ragged batch. `batch` tells every row how many rows shared its call.
SUMS_GRAPH = """
<ir_version: 10, opset_import: ["" : 20]>
sums (int64[n] events, int64[b, 1] widths) => (int64[b, 1] sums, int64[b, 1] batch) {
    zero = Constant<value = int64 {0}>()
    three = Constant<value = int64 {3}>()
    origin = Constant<value = int64[1] {0}>()
    padded = Concat<axis = 0>(origin, events)
    running = CumSum(padded, zero)
    sizes = Mul(widths, three)
    ends = CumSum(sizes, zero)
    starts = Sub(ends, sizes)
    after = Gather(running, ends)
    before = Gather(running, starts)
    sums = Sub(after, before)
    rows = Shape<end = 1>(widths)
    zeros = Mul(widths, zero)
    batch = Add(zeros, rows)
}
"""
SUMS_CONFIG = """
max_batch_size: 8
input { name: "widths" data_type: TYPE_INT64 dims: [1] }
input { name: "events" data_type: TYPE_INT64 dims: [-1, 3] allow_ragged_batch: true }
output { name: "sums" data_type: TYPE_INT64 dims: [1] }
output { name: "batch" data_type: TYPE_INT64 dims: [1] }
instance_group { count: 1 }
dynamic_batching { preferred_batch_size: [8] max_queue_delay_microseconds: 100000 }
model_warmup {
  name: "zeros" batch_size: 2
  inputs { key: "events" value { data_type: TYPE_INT64 dims: [4, 3] zero_data: true } }
  inputs { key: "widths" value { data_type: TYPE_INT64 dims: [1] zero_data: true } }
}
"""
# Returns its input after sleeping for the first value, in seconds. A negative one is an error.
ECHO_MODEL = """
import time
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        values = requests[0].inputs()[0].as_numpy()
        if values.size and values[0] < 0:
            return [triton.InferenceResponse([], triton.TritonError("négatif"))]
        time.sleep(float(values[:1].sum()))
        return [triton.InferenceResponse([triton.Tensor("y", values)])]
"""
ECHO_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1] }
"""


def add_model(repository, name, config):
    """Write a model's config and return its version folder."""
    folder = repository / name / "1"
    folder.mkdir(parents=True)
    (folder.parent / "config.pbtxt").write_text(f'name: "{name}"\n{config}')
    return folder


def add_echo(repository, name="echo", source=ECHO_MODEL):
    (add_model(repository, name, ECHO_CONFIG) / "model.py").write_text(source, encoding="utf-8")


def add_onnx_sums(repository, name="onnx_sums", edit=lambda config: config):
    folder = add_model(repository, name, edit(f'backend: "onnxruntime"{SUMS_CONFIG}'))
    onnx.save(onnx.parser.parse_model(SUMS_GRAPH), folder / "model.onnx")


def add_torch_sums(repository):
    import torch

    class Sums(torch.nn.Module):
        def forward(self, events, widths):
            running = torch.cat([events.new_zeros(1), events]).cumsum(0)
            ends = (3 * widths).cumsum(0)
            return running[ends] - running[ends - 3 * widths], 0 * widths + len(widths)

    config = f'backend: "pytorch" default_model_filename: "sums.pt"{SUMS_CONFIG}'
    save_script(Sums(), add_model(repository, "torch_sums", config) / "sums.pt")


def save_script(module, path):
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.script(module).save(str(path))


def sums_request(rows, width, seed=0):
    events = np.random.default_rng(seed).integers(0, 1000, (rows, width, 3))
    return {"events": events, "widths": np.full((rows, 1), width)}


@pytest.fixture(scope="session")
def models():
    return SimpleNamespace(
        add_echo=add_echo,
        add_onnx_sums=add_onnx_sums,
        save_script=save_script,
        sums_request=sums_request,
    )


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton") / "Zoë's models $HOME"
    add_onnx_sums(folder)
    add_torch_sums(folder)
    add_echo(folder)
    add_echo(folder, "unwanted")
    return folder


@pytest.fixture(scope="session")
def server(repository):
    with TritonProcess(repository, ["onnx_sums", "torch_sums", "echo"]) as triton:
        yield triton
