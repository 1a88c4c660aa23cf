"""`--triton-url`, against a Triton that was started apart, in each of its control modes."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
import tritonclient.grpc as triton

from rankline_server.common.ports import free_port
from rankline_server.supervisor.triton import install, keeper
from rankline_server.supervisor.triton.control import Control

START_SCRIPT = Path(__file__).parents[3] / "docker" / "start-triton.sh"
KEY = "only-for-the-gateway"
UNLOAD_AT_ONCE = (
    "from rankline_server.supervisor.triton import hosting\nhosting._LINGER_SECONDS[False] = 0\n"
)
SLOW_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [1] }
output { name: "y" data_type: TYPE_FP32 dims: [1] }
"""
# It loads once its file is gone.
SLOW_MODEL = """
import os, time
open({0!r}, "w").close()
while os.path.exists({0!r}):
    time.sleep(0.01)

class TritonPythonModel:
    def execute(self, requests): ...
"""


@pytest.fixture
def start_triton(eventually):
    """Always on the same port. Without options it runs the Triton image's start command."""
    port = free_port()

    def is_live():
        with (
            contextlib.suppress(triton.InferenceServerException),
            triton.InferenceServerClient(f"127.0.0.1:{port}") as client,
        ):
            return client.is_server_live()

    @contextlib.contextmanager
    def started(repository, *options, socket=""):
        workspace = Path(tempfile.mkdtemp(prefix="other-triton-"))
        binary, variables = install.prepare(workspace)
        variables["PATH"] += os.pathsep + str(binary.parent)
        command = [binary, "--disable-auto-complete-config"] if options else ["sh", START_SCRIPT]
        command += [*options, f"--model-repository={repository}", f"--grpc-port={port}"]
        command += ["--grpc-address=127.0.0.1", "--allow-http=false"] if options else []
        command += [f"--http-port={free_port()}", "--allow-metrics=false"]
        command += [f"--backend-directory={workspace}/backends", "--pinned-memory-pool-byte-size=0"]
        command += [f"--backend-config=python,shm-region-prefix-name={workspace.name}"]
        variables |= {"RANKLINE_TRITON_KEY": KEY, "RANKLINE_TRITON_SOCKET": str(socket)}
        process = subprocess.Popen(command, env=variables, start_new_session=True)
        try:
            eventually(lambda: process.poll() is not None or is_live())
            yield process, f"127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            keeper.remove_files(workspace)

    return started


def listening(process):
    sockets = psutil.Process(process.pid).net_connections()
    return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]


def test_the_start_script_keeps_to_loopback_and_closes_control_over_http(
    start_triton, eventually, tmp_path
):
    with start_triton(tmp_path) as (process, url):
        eventually(lambda: len(listening(process)) == 2)
        assert {each.ip.removeprefix("::ffff:") for each in listening(process)} == {"127.0.0.1"}
        (port,) = [each.port for each in listening(process) if not url.endswith(f":{each.port}")]
        for headers in ({"key": KEY}, {"closed": "always"}, {"closed": ": always"}):
            index = f"http://127.0.0.1:{port}/v2/repository/index"
            assert httpx.post(index, headers=headers, trust_env=False).status_code == 403


def test_with_a_socket_the_gateway_loads_the_models_and_there_is_no_key(
    new_site, run_site, start_triton, eventually, monkeypatch, tmp_path_factory
):
    site, socket = new_site(), tmp_path_factory.mktemp("run") / "http"
    monkeypatch.setenv("RANKLINE_TRITON_SOCKET", str(socket))
    with contextlib.ExitStack() as gateway:
        with start_triton(site.root, socket=socket) as (process, url):
            assert eventually(socket.is_socket) and not socket.stat().st_mode & 0o077
            assert KEY not in " ".join(psutil.Process(process.pid).cmdline())
            assert len(listening(process)) == 1
            with (
                triton.InferenceServerClient(url) as client,
                pytest.raises(triton.InferenceServerException, match="restricted"),
            ):
                client.get_model_repository_index({"triton-grpc-protocol-key": KEY})
            gateway.enter_context(run_site("--triton-url", url, site=site))
            eventually(lambda: site.serves(1))
        # The killed server has left its socket behind.
        with start_triton(site.root, socket=socket):
            eventually(lambda: site.serves(1))


def test_with_the_key_the_gateway_loads_the_models_also_after_a_restart(
    new_site, run_site, start_triton, eventually, monkeypatch, command
):
    site = new_site()
    with contextlib.ExitStack() as gateway:
        with start_triton(site.root) as (process, url):
            keyless = command("serve", "--repository", site.root, "--port", 0, "--triton-url", url)
            assert keyless.returncode == 2 and "restricted" in keyless.stderr

            monkeypatch.setenv("RANKLINE_TRITON_KEY", KEY)
            options = "--triton-url", url, "--triton-timeout", 1
            gateway.enter_context(run_site(*options, site=site, prelude=UNLOAD_AT_ONCE))
            eventually(lambda: site.serves(1))
            site.promote(2)
            eventually(lambda: site.serves(2))
            with triton.InferenceServerClient(url) as client:
                eventually(lambda: not any(map(client.is_model_ready, ("r1_retrieve", "r1_rank"))))
            eventually(lambda: site.serves(2))
            site.set_variant("old", 1)
            eventually(lambda: site.ask(variant="old") == "1")

            process.send_signal(signal.SIGSTOP)
            assert [site.ask(), site.ask()] == ["popular"] * 2
            process.send_signal(signal.SIGCONT)
            eventually(lambda: site.serves(2))

        assert site.ask() == "popular" and site.call("/health/ready")[0] == 200
        eventually(lambda: not site.metric("rankline_triton_up"))
        with start_triton(site.root):
            eventually(lambda: site.serves(2) and site.metric("rankline_triton_up"))
            eventually(lambda: site.ask(variant="old") == "1")
        assert KEY not in site.log()


def test_a_model_can_be_checked_while_it_loads_over_grpc(start_triton, tmp_path):
    folder, loading = tmp_path / "models" / "slow", tmp_path / "loading"
    folder.mkdir(parents=True)
    (folder / "config.pbtxt").write_text(SLOW_CONFIG)

    async def scenario(control):
        for version in (1, 2):
            (folder / str(version)).mkdir()
            (folder / str(version) / "model.py").write_text(SLOW_MODEL.format(str(loading)))
            load = asyncio.ensure_future(control.load("slow"))
            while not (loading.exists() or load.done()):
                await asyncio.sleep(0.01)
            assert await control.is_ready("slow") == (version == 2) and not load.done()
            loading.unlink()
            await load
            assert await control.is_ready("slow", version)
        await control.close()

    with start_triton(folder.parent) as (_, url):
        asyncio.run(asyncio.wait_for(scenario(Control(url, KEY)), 120))


def test_without_control_the_gateway_waits_until_triton_has_the_models(
    new_site, run_site, start_triton, eventually, tmp_path
):
    site, copy = new_site(), tmp_path / "copy"
    shutil.copytree(site.root, copy)
    (copy / "r2_retrieve").rename(tmp_path / "late")
    polling = "--model-control-mode=poll", "--repository-poll-secs=1"
    with contextlib.ExitStack() as gateway:
        with start_triton(copy, "--model-control-mode=none") as (_, url):
            site.set_variant("canary", 2, 1)
            gateway.enter_context(run_site("--triton-url", url, site=site))
            site.grpc_url = None
            assert site.ask(user_id="u") == "1" and site.metric("rankline_variants_behind")
            site.promote(2)
            eventually(lambda: site.log().count("Release 2 waits for Triton") == 2)
            eventually(lambda: site.serves(1))
        shutil.rmtree(copy / "recommend")
        with start_triton(copy, *polling):
            eventually(lambda: site.serves(1))
            (tmp_path / "late").rename(copy / "r2_retrieve")
            eventually(lambda: site.serves(2) and site.ask(variant="canary") == "2")
    assert "Refused" not in site.log()
