"""The kernels run on a GPU if there is one, and in Triton's interpreter otherwise."""

import importlib.util
import os
import sys

import pytest
import torch

from rankline_kernels import force_implementation

if importlib.util.find_spec("triton") is None:
    pytest.skip("The triton package has builds for Linux only.", allow_module_level=True)
if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    if "triton" in sys.modules:
        raise pytest.UsageError("Triton was imported too early. Set TRITON_INTERPRET=1 for pytest.")
    os.environ["TRITON_INTERPRET"] = "1"

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
# The largest error allowed, as a share of the expected tensor's largest entry.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N: run every Nth test, from the Ith on")


def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("--shard", "0/1").split("/"))
    items[:] = items[shard::shards]


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=TOLERANCE, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def use_tile(monkeypatch):
    """Seed the test, and pin one tile so that a failure repeats. Call it to pin another."""
    from rankline_kernels.gpu import launch

    def pin(number):
        monkeypatch.setattr(launch, "candidates", lambda tiles: (tiles[number % len(tiles)],))

    torch.manual_seed(0)
    pin(0)
    return pin


@pytest.fixture(params=["triton", "pytorch"])
def each_implementation(request):
    with force_implementation(request.param):
        yield request.param


@pytest.fixture
def with_kernels():
    with force_implementation("triton"):
        yield


def assert_near(actual, expected, dtype=torch.float32):
    assert actual.shape == expected.shape
    largest = float(expected.detach().abs().max()) if expected.numel() else 0.0
    bound = TOLERANCE[dtype] * largest + 1e-9
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=bound)


@pytest.fixture
def near():
    return assert_near


@pytest.fixture
def agree():
    """Check a function's output and every gradient: by the kernels, against float32 PyTorch.

    With a `reference`, check the PyTorch path against that instead.
    """

    def check(function, inputs, dtype=torch.float32, reference=None):
        ours = [x.to(DEVICE, dtype).detach().requires_grad_() for x in inputs]
        theirs = [x.detach().float().requires_grad_() for x in ours]
        with force_implementation("pytorch" if reference else "triton"):
            actual = function(*ours)
        with force_implementation("pytorch"):
            expected = (reference or function)(*theirs)
        assert_near(actual, expected, dtype)
        # Reversed axes, so that the backward pass meets a strided gradient.
        upstream = torch.randn(actual.shape[::-1]).permute(list(range(actual.dim()))[::-1])
        upstream = upstream.to(DEVICE, actual.dtype)
        grads = torch.autograd.grad(actual, ours, upstream)
        wanted = torch.autograd.grad(expected, theirs, upstream.to(expected.dtype))
        for actual_grad, expected_grad in zip(grads, wanted, strict=True):
            assert_near(actual_grad, expected_grad, dtype)

    return check
