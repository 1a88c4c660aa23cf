"""What holds for every operation: dispatch, registration with PyTorch, and autotuning."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rankline_kernels as kernels
from rankline_kernels import dispatch, force_implementation
from rankline_kernels.gpu import launch

OPERATIONS = {"hstu_attention", "softmax_loss", "norm_gate_dropout", "dot_interaction"}
OPERATIONS |= {"embedding_bag"}


def everything(table, position_bias, time_bias, count=6):
    """One pass through all five operations, over `count` tokens."""
    ids = torch.arange(count, device=table.device) % 5
    x = kernels.embedding_bag(table, ids[:, None, None].expand(-1, 1, 2), mode="mean")
    offsets = torch.tensor([0, 2, count], device=table.device)
    attended = kernels.jagged_hstu_attention(
        x, x, x, offsets, count, position_bias, time_bias, 0.5, ids * 1000
    )
    gated = kernels.norm_gate_dropout(attended, x, 0.0, True)
    pairs = kernels.dot_interaction(torch.cat((gated, x), dim=1))
    return kernels.softmax_loss(gated[:, 0], table, ids, 2.0) + pairs.float().mean()


@pytest.fixture
def inputs(device):
    shapes = [(5, 16), (8,), (kernels.TIME_BUCKETS,)]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "rankline":
            self.seen[operator.name().removeprefix("rankline::")] = (operator, args)
        return operator(*args, **kwargs or {})


def test_the_named_implementation_is_the_one_that_runs(each_implementation, inputs, device):
    with Calls() as calls:
        everything(*inputs).backward()
    assert kernels.implementation(device) == each_implementation
    both_passes = OPERATIONS | {f"{name}_backward" for name in OPERATIONS}
    assert set(calls.seen) == (both_passes if each_implementation == "triton" else set())


def test_schemas_and_shape_functions_are_truthful(with_kernels, inputs):
    with Calls() as calls:
        everything(*inputs).backward()
        optimizer = kernels.RowwiseAdagrad(inputs[0], 0.1)
        ids = torch.tensor([[1]], device=inputs[0].device)
        kernels.embedding_bag(inputs[0], ids, optimizer=optimizer).sum().backward()
    with torch.no_grad():
        for operator, args in calls.seen.values():
            torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))


def test_autocast_chooses_the_type_of_products(with_kernels, inputs, device):
    with torch.autocast(device, torch.bfloat16), Calls() as calls:
        loss = everything(*inputs)
    assert calls.seen["hstu_attention"][1][0].dtype == torch.bfloat16
    assert calls.seen["dot_interaction"][1][0].dtype == torch.bfloat16
    assert torch.bfloat16 in calls.seen["softmax_loss"][1]
    assert loss.dtype == torch.float32


def test_torch_compile_keeps_every_kernel_in_one_graph(with_kernels, inputs):
    called = []

    def record(graph, _):
        called.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compile(everything, backend=record, fullgraph=True)(*inputs)
    assert {f"rankline.{name}.default" for name in OPERATIONS} <= set(called)


def test_fused_update_under_torch_compile(each_implementation, near, device):
    table, ids = torch.ones(3, 4, device=device), torch.tensor([[1], [1]], device=device)
    optimizer = kernels.RowwiseAdagrad(table, 0.25)

    def step(ids):
        return kernels.embedding_bag(table, ids, optimizer=optimizer).sum()

    torch.compile(step, backend="aot_eager")(ids).backward()
    near(table[:, 0], torch.tensor([1, 0.75, 1]))


def test_tuning_trials_leave_no_trace_and_happen_once(agree, inputs, monkeypatch):
    trials = []

    def trial(run, quantiles):
        trials.append(run())
        return [1.0] * len(quantiles)

    monkeypatch.setattr(launch, "candidates", lambda tiles: tiles[:2])
    monkeypatch.setattr(launch, "time_trial", trial)
    monkeypatch.setattr(launch, "_autotuner", launch.cache(launch._autotuner.__wrapped__))
    agree(everything, inputs)
    assert len(trials) == 4 * 2
    agree(lambda *tensors: everything(*tensors, count=17), inputs)
    assert len(trials) == 4 * 2


def test_new_lengths_compile_nothing(with_kernels, inputs, device, monkeypatch):
    if device == "cpu":
        pytest.skip("needs a GPU: the interpreter does not compile")
    everything(*inputs).backward()
    compiled = []
    runtime = launch.triton.knobs.runtime
    monkeypatch.setattr(runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for count in (3, 16, 33, 400):
        everything(*inputs, count=count).backward()
    assert not compiled
    everything(inputs[0].repeat(1, 3), *inputs[1:])
    assert compiled


def test_unordered_sums_respect_deterministic_mode(with_kernels, inputs):
    loss = everything(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="no fixed order"):
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_export_takes_the_pytorch_path(with_kernels, device):
    traced = torch.jit.trace(kernels.dot_interaction, torch.randn(2, 3, 4, device=device))
    assert "aten::matmul" in str(traced.graph) and "rankline::" not in str(traced.graph)

    class Interaction(torch.nn.Module):
        def forward(self, features):
            return kernels.dot_interaction(features)

    exported = torch.export.export(Interaction(), (torch.randn(2, 3, 4, device=device),))
    assert "aten.matmul" in str(exported.graph) and "rankline." not in str(exported.graph)


def test_nothing_falls_back(monkeypatch, device):
    with force_implementation("triton"):
        with pytest.raises(ValueError, match="float64"):
            kernels.dot_interaction(torch.zeros(1, 2, 3, dtype=torch.float64, device=device))
        monkeypatch.setattr(launch, "INTERPRETED", False)
        with pytest.raises(RuntimeError, match="cannot run on cpu"):
            kernels.dot_interaction(torch.zeros(1, 2, 3))
    monkeypatch.setattr(dispatch, "_TRITON_INSTALLED", False)
    assert kernels.implementation("cpu") == "pytorch"
    with pytest.raises(RuntimeError, match="pip install triton"):
        kernels.implementation("cuda")


def test_importing_the_package_leaves_triton_alone():
    check = "import sys, rankline_kernels; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
