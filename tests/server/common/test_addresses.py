"""Where the gateway and Triton listen. 127.0.0.2 and 127.0.0.3 stand for other addresses."""

import sys

import httpx
import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs all of 127.0.0.0/8.")


def addresses_of_triton(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    (triton,) = [process for process in family if process.name() == "tritonserver"]
    listening = [c.laddr for c in triton.net_connections() if c.status == psutil.CONN_LISTEN]
    return {f"{ip.removeprefix('::ffff:')}:{port}" for ip, port in listening}


@pytest.mark.parametrize(
    ("options", "expected"), [((), "127.0.0.1"), (("--triton-grpc-host", "127.0.0.3"), "127.0.0.3")]
)
def test_grpc_does_not_follow_the_gateway_s_host(serve, repositories, options, expected):
    usual = "--engine", "triton", "--host", "127.0.0.2", "--store", "none"
    with serve(repositories["onnx"], *usual, *options) as server:
        assert server.url.startswith("http://127.0.0.2:")
        assert server.grpc_url.startswith(f"{expected}:")
        listening = addresses_of_triton(server)
        assert server.grpc_url in listening
        assert all(other.startswith("127.0.0.1:") for other in listening - {server.grpc_url})
        reply = httpx.post(f"{server.url}/v1/recommend", json={"user_id": "12348"}, timeout=60)
        assert reply.json()["source"] == "model"


def test_a_grpc_host_that_cannot_be_used_names_its_option(command, repositories):
    options = "--port", 0, "--engine", "triton", "--triton-grpc-host", "a" * 100
    result = command("serve", "--repository", repositories["onnx"], *options)
    assert result.returncode == 2 and "Change --triton-grpc-host" in result.stderr
