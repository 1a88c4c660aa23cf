import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc

from rankline_contract.errors import ServingError
from rankline_server.common.ports import listen
from rankline_server.engines.triton.client import TensorClient
from rankline_server.supervisor.triton import process
from rankline_server.supervisor.triton.process import TritonProcess

pytestmark = pytest.mark.usefixtures("needs_triton")

OWNER = """
import os, pathlib, signal, sys
from rankline_server.supervisor.triton.process import TritonProcess

signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
triton = TritonProcess(pathlib.Path(sys.argv[1]), ["echo"])
triton.start()
if sys.argv[2] == "fork" and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(triton.pid, triton.grpc_url, flush=True)
sys.stdin.read()
"""
IMPORTS_MODEL = """
import importlib.util
import numpy as np
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        names = ("numpy", "rankline_contract", "pydantic", "onnxruntime")
        found = np.float32([importlib.util.find_spec(name) is not None for name in names])
        return [triton.InferenceResponse([triton.Tensor("y", found)])]
"""


class Footprint:
    """The processes and files of a running Triton."""

    def __init__(self, pid):
        triton = psutil.Process(pid)
        self.processes = [triton.parent(), triton, *triton.children(recursive=True)]
        workspace = Path(triton.cmdline()[1].partition("=")[2]).parent
        maps = [entry.path for entry in triton.memory_maps()]
        self.files = [workspace, *(Path(path) for path in maps if path.startswith("/dev/shm/"))]
        assert len(self.processes) > 2
        assert len(self.left()) > len(self.processes) + 1

    def left(self):
        return [*filter(is_alive, self.processes), *filter(Path.exists, self.files)]


def is_alive(child):
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def infer(url, model, inputs):
    async def call():
        client = TensorClient(url)
        try:
            return await client.infer(model, inputs, 30)
        finally:
            await client.close()

    return asyncio.run(call())


@pytest.fixture
def scratch(monkeypatch):
    """The folder for temporary files, which has to be empty again after the test."""
    # pytest's own folders can be too deep for a Unix socket.
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    folder.rmdir()


def test_it_serves_exactly_its_models_and_only_on_loopback(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        assert all(map(client.is_model_ready, ["onnx_sums", "torch_sums", "echo"]))
        assert not client.is_model_ready("unwanted")
    assert "nv_inference_exec_count" in httpx.get(server.metrics_url, trust_env=False).text
    sockets = psutil.Process(server.pid).net_connections()
    hosts = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [host.removeprefix("::ffff:") for host in hosts] == ["127.0.0.1"] * 2


def test_stop_answers_queued_requests_and_leaves_nothing(models, tmp_path, scratch, eventually):
    models.add_onnx_sums(tmp_path, edit=lambda config: config.replace("100000", "700000"))
    triton = TritonProcess(tmp_path, ["onnx_sums"])

    def is_queued():
        metrics = httpx.get(triton.metrics_url, trust_env=False).text
        return 'pending_request_count{model="onnx_sums",version="1"} 1' in metrics

    with triton, ThreadPoolExecutor() as pool:
        footprint = Footprint(triton.pid)
        with pytest.raises(ServingError, match="running already"):
            triton.start()
        answer = pool.submit(infer, triton.grpc_url, "onnx_sums", models.sums_request(1, 2))
        eventually(lambda: answer.done() or is_queued())
        triton.stop()
    assert answer.result()["batch"].tolist() == [[1]]
    assert not triton.running
    assert not footprint.left()
    assert "Started GRPCInferenceService" in triton.log_tail()


def test_after_a_crash_it_clears_up_and_can_start_again(repository, scratch, eventually):
    with TritonProcess(repository, ["echo"]) as triton:
        for victim in (lambda: triton.pid, lambda: psutil.Process(triton.pid).ppid()):
            footprint = Footprint(triton.pid)
            os.kill(victim(), signal.SIGKILL)
            eventually(lambda: not triton.running)
            triton.start()
            eventually(lambda footprint=footprint: not footprint.left())
        assert infer(triton.grpc_url, "echo", {"x": np.float32([0, 7])})["y"].tolist() == [0, 7]


@pytest.mark.parametrize("children", ["none", "fork"])
def test_it_ignores_ctrl_c_but_dies_with_its_owner(repository, tmp_path, eventually, children):
    awkward = tmp_path / "temporary files"
    awkward.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, repository, children],
        env={"PATH": os.defpath, "TMPDIR": str(awkward)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as owner:
        pid, url = owner.stdout.readline().split()
        footprint = Footprint(int(pid))
        os.killpg(owner.pid, signal.SIGINT)
        assert "interrupted" in owner.stdout.readline()
        time.sleep(0.2)
        assert infer(url, "echo", {"x": np.float32([0, 7])})["y"].tolist() == [0, 7]
        owner.kill()
        eventually(lambda: not footprint.left())


def test_python_models_can_run_in_an_environment_with_only_numpy(models, tmp_path, monkeypatch):
    environment = tmp_path / "only numpy, voilà"
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    models.add_echo(tmp_path, "imports", IMPORTS_MODEL)
    models.add_onnx_sums(tmp_path)
    request = models.sums_request(8, 2)
    with TritonProcess(tmp_path, ["imports", "onnx_sums"], environment=environment) as triton:
        found = infer(triton.grpc_url, "imports", {"x": np.float32([0])})["y"]
        sums = infer(triton.grpc_url, "onnx_sums", request)["sums"]
    assert found.tolist() == [1, 0, 0, 0]
    np.testing.assert_array_equal(sums[:, 0], request["events"].sum((1, 2)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"batch" data_type: TYPE_INT64', '"batch" data_type: TYPE_FP32', "'batch' is TYPE_FP32"),
        ("max_batch_size", "largest_batch", "largest_batch"),
        ("max_batch_size", 'default_model_filename: "x" max_batch_size', r"m/1/x is missing"),
        ("dims: [1] zero_data", "dims: [1] random_data", "warmup.* out of data bounds"),
    ],
)
def test_a_model_that_cannot_load_is_explained(models, tmp_path, scratch, old, new, message):
    models.add_onnx_sums(tmp_path, "m", lambda config: config.replace(old, new))
    triton = TritonProcess(tmp_path, ["m"])
    with pytest.raises(ServingError, match=message) as failure:
        triton.start()
    assert len(str(failure.value).splitlines()) <= 4
    assert "rankline-triton-" not in str(failure.value)
    assert not triton.running


def test_a_failed_warmup_is_logged_without_tritons_help(models, tmp_path, scratch):
    models.add_onnx_sums(tmp_path, "m", lambda config: config.replace("[1] zero_", "[1] random_"))
    triton = TritonProcess(tmp_path, ["m"])
    with pytest.raises(ServingError):
        triton.start()
    assert re.search(r"The warmup of 'm' failed: .* out of data bounds", triton.log_tail(100))


def test_a_crash_at_start_names_its_signal(models, tmp_path, scratch):
    models.add_echo(tmp_path, source="import os\nos.kill(os.getppid(), 9)\n")
    with pytest.raises(ServingError, match=r"could not start \(Killed\)"):
        TritonProcess(tmp_path, ["echo"]).start()


def test_a_taken_port_is_an_error_if_it_was_chosen_and_otherwise_avoided(repository, monkeypatch):
    with listen("127.0.0.1", 0, "--port") as listener:
        taken = listener.getsockname()[1]
        with pytest.raises(ServingError, match=f"Port {taken} .*--triton-grpc-port"):
            TritonProcess(repository, ["echo"], grpc_port=taken).start()

        unlucky, free_port = [taken], process.free_port
        monkeypatch.setattr(process, "free_port", lambda: unlucky.pop() if unlucky else free_port())
        with TritonProcess(repository, []) as triton:
            assert not unlucky
            assert triton.grpc_url != f"127.0.0.1:{taken}"
