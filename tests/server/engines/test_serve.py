import os
import signal
import socket
import subprocess
import venv
from pathlib import Path

import numpy
import psutil
import pytest
import tritonclient.grpc as triton

import rankline
from rankline_server.serve import Options, Supervisor
from rankline_server.supervisor import pool
from rankline_server.supervisor.triton.process import TritonProcess


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_leaves_no_process_behind(needs_triton, serve, repositories, eventually, stop):
    with serve(repositories["onnx"], "--workers", 2) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert "tritonserver" in [process.name() for process in family]
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(server.process.pid, stop)
        assert server.process.wait(60) == (-stop if stop == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, family)))
    assert "Engine: triton" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


def test_a_frozen_worker_is_replaced(repository, eventually, monkeypatch):
    said = []
    with Supervisor(Options(repository, "local", port=0), said.append) as server:
        family = psutil.Process().children()
        (worker,) = [p for p in family if "--multiprocessing-fork" in p.cmdline()]
        worker.suspend()
        with monkeypatch.context() as patched:
            patched.setattr(pool, "_PING_SECONDS", 0.02)
            eventually(lambda: said)
        assert is_gone(worker) and "stopped responding" in said[0]
        with rankline.Client(server.url, timeout=60) as client:
            assert client.recommend("12348").source == "model"


@pytest.mark.parametrize("engine", ["local", "triton"])
def test_a_first_release_that_cannot_load_is_explained(command, repository, engine, request):
    if engine == "triton":
        request.getfixturevalue("needs_triton")
    damaged = "r1.history" if engine == "local" else "r1_rank/config.pbtxt"
    (repository / damaged).write_text("nonsense")
    before = set(psutil.Process().children())
    ports = "--port", 0, "--triton-grpc-port", 0
    result = command("serve", "--repository", repository, "--engine", engine, *ports)
    assert result.returncode == 2 and f"{damaged} is damaged" in result.stderr
    left = set(psutil.Process().children()) - before
    assert all("resource_tracker" in process.cmdline()[-1] for process in left)


@pytest.mark.parametrize("flag", ["--port", "--triton-grpc-port"])
def test_a_taken_port_is_named(needs_triton, command, repositories, flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        ports = {"--port": 0, "--triton-grpc-port": 0, flag: port}
        result = command("serve", "--repository", repositories["onnx"], *sum(ports.items(), ()))
    assert result.returncode == 2
    assert f"Port {port}" in result.stderr and flag in result.stderr


def test_a_server_that_lacks_the_models_is_refused(command, repositories):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        result = command(
            "serve", "--repository", repositories["onnx"], "--port", 0, "--triton-url", url
        )
    assert result.returncode == 2 and "r1_retrieve and r1_rank" in result.stderr


def test_recommend_needs_only_numpy(repositories, tmp_path, grpc_inputs):
    bare = tmp_path / "bare"
    venv.create(bare, symlinks=True)
    (packages,) = bare.glob("lib/*/site-packages")
    for folder in Path(numpy.__file__).parent.parent.glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    for module, found in (("numpy", True), ("pydantic", False), ("rankline_contract", False)):
        attempt = [bare / "bin" / "python", "-c", f"import {module}"]
        assert (subprocess.run(attempt, cwd=bare, capture_output=True).returncode == 0) == found

    repository, history = repositories["onnx"], ["85123A", "22423"]
    models = ["r1_retrieve", "r1_rank", "recommend"]
    with (
        TritonProcess(repository, models, environment=bare) as server,
        triton.InferenceServerClient(server.grpc_url) as client,
    ):
        found = client.infer("recommend", grpc_inputs(history=[history])).as_numpy("item_ids")
    expected = rankline.load(repository).recommend(history=history).ids
    assert [id_.decode() for id_ in found[0]] == expected
