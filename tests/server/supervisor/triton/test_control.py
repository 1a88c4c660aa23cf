"""Loading a model runs code, so nothing that other users can see or reach may allow it."""

import asyncio
import re
import socket
import struct
from functools import partial
from pathlib import Path

import hpack
import httpx
import psutil
import pytest
import tritonclient.grpc

from rankline_contract.errors import ServingError
from rankline_server.engines.triton.errors import UnavailableError
from rankline_server.supervisor.triton.control import Control
from rankline_server.supervisor.triton.process import TritonProcess

INDEX = "/inference.GRPCInferenceService/RepositoryIndex"
WAITS_FOR_A_FILE = """
import pathlib, time
folder = pathlib.Path({!r})
(folder / "begun").touch()
while not (folder / "go").exists():
    time.sleep(0.01)

class TritonPythonModel:
    def execute(self, requests): ...
"""


def expected_header(server):
    line = " ".join(psutil.Process(server.pid).cmdline())
    name, value = re.search(r"--grpc-restricted-protocol=[^:]+:(\w+)=(\S+)", line).groups()
    return f"triton-grpc-protocol-{name}", value


def lists_models(url, header, huffman):
    """Sends the header letter for letter, and then twice as a reference to HPACK's table."""

    def frame(kind, flags, stream, payload):
        return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload

    fields = {":method": "POST", ":scheme": "http", ":path": INDEX, ":authority": url}
    fields = [*fields.items(), ("te", "trailers"), ("content-type", "application/grpc"), header]
    host, port = url.split(":")
    encoder, bodies = hpack.Encoder(), b""
    with socket.create_connection((host, port), 30) as peer, peer.makefile("rb") as answers:
        peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b""))
        for stream in (1, 3, 5):
            block = encoder.encode(fields, huffman=huffman)
            peer.sendall(frame(1, 4, stream, block) + frame(0, 1, stream, bytes(5)))
            ended = False
            while not ended:
                if not (head := answers.read(9)):
                    return b"echo" in bodies
                word, flags, answered = struct.unpack(">IBI", head)
                kind, payload = word & 0xFF, answers.read(word >> 8)
                bodies += payload if kind == 0 else b""
                ended = kind == 7 or (answered == stream and (kind == 3 or flags & 1))
            if kind == 7:
                break
    return b"echo" in bodies


@pytest.mark.parametrize("huffman", [False, True])
def test_the_command_line_holds_no_key(server, huffman):
    name, value = expected_header(server)
    for spelling in (name, name.lower()):
        assert not lists_models(server.grpc_url, (spelling, value), huffman)


def test_grpc_clients_can_read_statistics_but_change_nothing(server):
    name, value = expected_header(server)
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        assert client.get_inference_statistics("echo").model_stats[0].name == "echo"
        for call in (
            partial(client.load_model, "unwanted"),
            partial(client.unload_model, "echo"),
            client.get_model_repository_index,
            partial(client.register_system_shared_memory, "region", "/absent", 8),
            client.unregister_system_shared_memory,
            client.unregister_cuda_shared_memory,
            partial(client.update_trace_settings, settings={"trace_rate": "5"}),
            partial(client.update_log_settings, {"log_verbose_level": 1}),
        ):
            with pytest.raises(tritonclient.grpc.InferenceServerException, match="restricted"):
                call(headers={name.lower(): value})
        assert client.is_model_ready("echo") and not client.is_model_ready("unwanted")


def test_http_is_only_on_a_socket_that_others_cannot_reach(server):
    assert server.http_socket.is_socket()
    assert not server.http_socket.parent.stat().st_mode & 0o077
    index = server.metrics_url.replace("metrics", "v2/repository/index")
    assert httpx.post(index, trust_env=False).is_client_error


def test_others_cannot_read_the_requests_in_shared_memory(server, eventually):
    paths = {Path(entry.path) for entry in psutil.Process(server.pid).memory_maps()}
    regions = [path for path in paths if path.is_relative_to("/dev/shm")]
    assert regions
    eventually(lambda: not any(region.stat().st_mode & 0o077 for region in regions), 20)


def test_a_slow_load_holds_up_no_other_call(models, tmp_path):
    models.add_echo(tmp_path)
    models.add_echo(tmp_path, "broken", "raise ValueError('no weights')")
    models.add_echo(tmp_path, "slow", WAITS_FOR_A_FILE.format(str(tmp_path)))
    triton = TritonProcess(tmp_path, [])

    async def scenario():
        with triton:
            control = Control(triton.grpc_url, socket=lambda: triton.http_socket)
            slow = asyncio.ensure_future(control.load("slow"))
            # Triton may give one thread two connections that arrive in the same instant.
            while not (tmp_path / "begun").exists():
                await asyncio.sleep(0.01)
            await control.load("echo")
            assert await control.is_ready("echo")
            with pytest.raises(ServingError, match="no weights") as refusal:
                await control.load("broken")
            assert not isinstance(refusal.value, UnavailableError)
            await control.unload("echo")
            assert await control.is_unloading("echo") or not await control.is_ready("echo")
            assert not slow.done()
            (tmp_path / "go").touch()
            await slow
        with pytest.raises(UnavailableError, match="not running"):
            await control.load("echo")
        await control.close()

    asyncio.run(asyncio.wait_for(scenario(), 120))
