import asyncio
import contextlib
import shutil
import subprocess

import grpc
import numpy as np
import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from tritonclient.grpc import service_pb2, service_pb2_grpc

from rankline_client.rpc import connection
from rankline_contract.errors import ServingError
from rankline_server.common.ports import free_port
from rankline_server.engines.triton.client import TensorClient, encode_request, read_response
from rankline_server.engines.triton.datatypes import DTYPES
from rankline_server.engines.triton.errors import UnavailableError
from rankline_server.supervisor.triton.control import Control
from rankline_server.supervisor.triton.process import TritonProcess


@pytest.fixture(params=[uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def run(request):
    return lambda scenario: request.param(asyncio.wait_for(scenario, 60))


@contextlib.asynccontextmanager
async def connect(url):
    client = TensorClient(url)
    try:
        yield client
    finally:
        await client.close()


@contextlib.asynccontextmanager
async def controlling(url):
    control = Control(url)
    try:
        yield control
    finally:
        await control.close()


async def echo(client, *values, timeout=None):
    return (await client.infer("echo", {"x": np.float32(values)}, timeout))["y"].tolist()


async def echo_many(client, sizes):
    """Concurrent calls, each of which must get its own values back."""
    arrays = [np.arange(size, dtype=np.float32) * call for call, size in enumerate(sizes, 1)]
    answers = await asyncio.gather(*(client.infer("echo", {"x": array}) for array in arrays))
    for array, answer in zip(arrays, answers, strict=True):
        np.testing.assert_array_equal(answer["y"], array)


def mirror(request):
    outputs = [{"name": x.name, "datatype": x.datatype, "shape": x.shape} for x in request.inputs]
    return service_pb2.ModelInferResponse(
        outputs=outputs, raw_output_contents=request.raw_input_contents
    )


ARRAYS = numpy_st.arrays(
    st.sampled_from(list(DTYPES.values())), numpy_st.array_shapes(min_dims=0, min_side=0)
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.text(min_size=1, max_size=3), ARRAYS, max_size=3))
def test_arrays_survive_protobuf_in_any_memory_order(arrays):
    flipped = {name: np.asarray(np.flip(array)) for name, array in arrays.items()}
    transposed = {name: array.T for name, array in arrays.items()}
    for inputs in (arrays, flipped, transposed):
        request = service_pb2.ModelInferRequest.FromString(encode_request("m", inputs))
        assert request.model_name == "m"
        outputs = read_response(mirror(request).SerializeToString())
        assert list(outputs) == list(inputs)
        for name, array in inputs.items():
            np.testing.assert_array_equal(outputs[name], array, strict=True)
            assert outputs[name].flags.aligned


def test_answers_of_every_size_reach_their_own_callers(server, run):
    async def scenario():
        async with connect(server.grpc_url) as client:
            await echo_many(client, [5_000_000, *range(0, 20_000, 199), 1_100_000])

    run(scenario())


def test_errors_carry_tritons_words_and_spare_other_calls(server, run):
    async def scenario():
        async with connect(f"grpc://{server.grpc_url}") as client:
            failed, answered = await asyncio.gather(
                echo(client, -1), echo(client, 0, 1), return_exceptions=True
            )
            assert str(failed) == f"Triton at {server.grpc_url} could not run 'echo': négatif"
            assert answered == [0, 1]
            with pytest.raises(ServingError, match="unknown model"):
                await client.infer("unwanted", {"x": np.float32([0])})
            with pytest.raises(ServingError, match="FP64"):
                await client.infer("echo", {"x": np.zeros(1)})
            with pytest.raises(ServingError, match="not a number"):
                await client.infer("echo", {"x": np.array(["text"])})
        async with controlling(server.grpc_url) as control:
            assert [await control.is_ready(name) for name in ("echo", "unwanted")] == [True, False]

    run(scenario())


def test_late_answers_are_dropped(server, run):
    async def scenario():
        async with connect(server.grpc_url) as client:
            await echo(client, 0)
            with pytest.raises(ServingError, match=r"no answer within 0\.01 seconds"):
                await echo(client, 0.25, 1, timeout=0.01)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(echo(client, 0.125, 2), 0.01)
            assert await echo(client, 0, 3) == [0, 3]

    run(scenario())


def test_it_reconnects_to_a_restarted_triton(repository):
    triton = TritonProcess(repository, ["echo"], grpc_port=(port := free_port()))

    async def scenario():
        async with connect(url := f"127.0.0.1:{port}") as client, controlling(url) as control:
            for _ in range(2):
                with pytest.raises(UnavailableError, match="Connection refused"):
                    await control.is_ready("echo")
                with pytest.raises(ServingError, match="cannot connect: Connection refused"):
                    await echo(client, 0)
                with triton:
                    assert await control.is_ready("echo")
                    assert await echo(client, 0, 1) == [0, 1]

    uvloop.run(scenario())


def test_an_http_port_is_recognised_as_the_wrong_one(server, run):
    async def scenario():
        async with connect(server.metrics_url.removesuffix("/metrics")) as client:
            with pytest.raises(ServingError, match="does not speak gRPC"):
                await echo(client, 0)

    run(scenario())


def test_close_lets_running_calls_finish_and_refuses_new_ones(server, run):
    async def scenario():
        async with connect(server.grpc_url) as client:
            await echo(client, 0)
            running = asyncio.ensure_future(echo(client, 0.0625))
            await asyncio.sleep(0)
        assert await running == [0.0625]
        with pytest.raises(ServingError, match="closed"):
            await echo(client, 0)

    run(scenario())


@pytest.mark.parametrize(
    "url", ["", ":1", "localhost:x", "ftp://localhost", "localhost:1/v2", "[::"]
)
def test_bad_urls(url):
    with pytest.raises(ServingError, match="not a gRPC address"):
        TensorClient(url)


class Echo(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Stands in for a server or proxy with limits that the pip Triton is not started with."""

    def __init__(self):
        self.peers, self.cancelled = set(), 0
        self.open = asyncio.Event()
        self.open.set()

    async def ModelReady(self, request, context):
        self.peers.add(context.peer())
        await self.open.wait()
        return service_pb2.ModelReadyResponse(ready=True)

    async def RepositoryModelLoad(self, request, context):
        await asyncio.Event().wait()

    async def ModelInfer(self, request, context):
        self.peers.add(context.peer())
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        response = mirror(request)
        response.outputs[0].name = "y"
        return response


@contextlib.asynccontextmanager
async def stand_in(options=None, credentials=None):
    service, server = Echo(), grpc.aio.server(options=list((options or {}).items()))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(service, server)
    if credentials:
        url = f"grpcs://127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    else:
        url = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        async with connect(url) as client:
            yield service, client, url
    finally:
        await server.stop(None)


def test_it_keeps_to_a_servers_limits_on_streams_and_windows():
    limits = {
        "grpc.max_concurrent_streams": 2,
        "grpc.http2.lookahead_bytes": 1024,
        "grpc.http2.bdp_probe": 0,
    }

    async def scenario():
        async with stand_in(limits) as (service, client, _):
            await echo_many(client, range(1, 60_000, 1500))
            assert len(service.peers) == 1

    uvloop.run(scenario())


def test_no_call_fails_when_the_server_retires_connections():
    async def scenario():
        async with stand_in({"grpc.max_connection_age_ms": 100}) as (service, client, _):
            while len(service.peers) < 4:
                await echo_many(client, range(1, 9))

    uvloop.run(asyncio.wait_for(scenario(), 60))


def test_a_connection_that_runs_out_of_stream_ids_is_replaced():
    async def scenario():
        async with stand_in() as (service, client, _):
            await echo(client, 0)
            client._channel._connections[-1]._next_stream = 2**31 - 5
            await echo_many(client, range(1, 9))
            assert len(service.peers) == 2

    uvloop.run(scenario())


def test_overdue_calls_are_not_cancelled_and_shed_further_load(monkeypatch):
    monkeypatch.setattr(connection, "_MOST_ABANDONED", 3)

    async def scenario():
        async with stand_in() as (service, client, _):
            await echo(client, 0)
            service.open.clear()
            for message in ("no answer", "no answer", "no answer", "3 calls overdue"):
                with pytest.raises(ServingError, match=message):
                    await echo(client, 0, timeout=0.02)
            service.open.set()
            while client._channel._connections[-1]._abandoned:
                await asyncio.sleep(0.01)
            assert await echo(client, 5) == [5]
            assert service.cancelled == 0

    uvloop.run(asyncio.wait_for(scenario(), 60))


def test_control_keeps_a_connection_until_it_goes_silent_and_then_gives_up_a_load(monkeypatch):
    async def scenario():
        async with stand_in() as (service, _, url), controlling(url) as control:
            assert await control.is_ready("echo") and await control.is_ready("echo")
            assert len(service.peers) == 1
            service.open.clear()
            with monkeypatch.context() as patch:
                patch.setattr("rankline_server.supervisor.triton.control._QUICK_SECONDS", 0.05)
                with pytest.raises(UnavailableError, match=r"no answer within 0\.05 seconds"):
                    await control.load("echo")
            service.open.set()
            earlier = set(service.peers)
            assert await control.is_ready("echo") and service.peers > earlier

    uvloop.run(asyncio.wait_for(scenario(), 60))


def test_proxy_variables_are_ignored(server, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")

    async def scenario():
        async with controlling(server.grpc_url) as control:
            assert await control.is_ready("echo")

    uvloop.run(scenario())


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_tls_checks_the_certificate(tmp_path, monkeypatch, variable):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    subprocess.run(["openssl", "rehash", tmp_path], check=True, capture_output=True)
    trusted = tmp_path / "certificate.pem" if variable == "SSL_CERT_FILE" else tmp_path
    pair = [(tmp_path / name).read_bytes() for name in ("key", "certificate.pem")]

    async def scenario():
        async with stand_in(credentials=grpc.ssl_server_credentials([pair])) as (_, client, url):
            with pytest.raises(ServingError, match="CERTIFICATE_VERIFY_FAILED"):
                await echo(client, 0)
            async with controlling(url) as control:
                with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
                    await control.is_ready("echo")
            monkeypatch.setenv(variable, str(trusted))
            async with connect(url) as trusting, controlling(url) as control:
                assert await control.is_ready("echo")
                await echo_many(trusting, [1, 100_000])

    uvloop.run(scenario())
