"""The gateway's engine and the load tester, with nginx or a TCP relay between them and Triton."""

import asyncio
import contextlib
import socket
import subprocess

import numpy as np
import pytest

from rankline_client.rpc import connection
from rankline_client.rpc.channel import GrpcChannel
from rankline_contract.errors import ServingError
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.history import History
from rankline_contract.recommender.query import Query
from rankline_server.common.ports import free_port
from rankline_server.engines import engine as engines
from rankline_server.engines.engine import LocalEngine, TritonEngine
from rankline_server.engines.triton.errors import UnavailableError
from rankline_server.supervisor.triton.control import Control
from rankline_server.supervisor.triton.hosting import Hosting
from rankline_server.supervisor.triton.process import TritonProcess

# Run as root, it looks up its user's group, and some systems lack the default one.
NGINX = """
user root; daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{}}
http {{
    access_log off;
    upstream tritons {{ {servers} }}
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen {address} http2; {settings} location / {{ grpc_pass tritons; }} }}
}}
"""
LIVE = "/inference.GRPCInferenceService/ServerLive"


@pytest.fixture(scope="module")
def release(repositories):
    return Release.live(repositories["onnx"])


@pytest.fixture(scope="module")
def triton(release):
    models = list(release.manifest.tensor_models.values())
    with TritonProcess(release.repository, models) as process:
        yield process.grpc_url


@pytest.fixture
def nginx(program, triton, tmp_path, eventually):
    def is_listening(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start(settings="", beside=()):
        address = f"127.0.0.1:{(port := free_port())}"
        config = tmp_path / "nginx.conf"
        servers = "".join(f"server {each};" for each in (triton, *beside))
        config.write_text(NGINX.format(address=address, settings=settings, servers=servers))
        started.append(subprocess.Popen([binary, "-p", tmp_path, "-c", config, "-e", "stderr"]))
        eventually(lambda: started[-1].poll() is not None or is_listening(port))
        return address

    binary, started = program("nginx"), []
    yield start
    for process in started:
        process.kill()
        process.wait()


def queries(count):
    random = np.random.default_rng(0)
    histories = [History(random.integers(100, size=30, dtype=np.int32)) for _ in range(count)]
    return [Query(history, k=10 + row) for row, history in enumerate(histories)]


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario, 90))


@contextlib.asynccontextmanager
async def engine_at(release, url, seconds=30):
    engine = TritonEngine(release, url, seconds)
    try:
        yield engine
    finally:
        await engine.close()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("limit", ["", "client_max_body_size 64k;"], ids=["default", "small"])
def test_a_batch_above_the_proxys_limit_is_split(release, nginx, limit):
    batch, url = queries(80), nginx(limit)
    expected = LocalEngine(release).run_now(release.pipeline.recommend(batch))

    async def scenario():
        async with engine_at(release, url) as engine:
            for _ in range(2):
                answers = await engine.run(release.pipeline.recommend(batch))
                for found, right in zip(answers, expected, strict=True):
                    assert found.scores == pytest.approx(right.scores, abs=1e-4)
                    assert found.item_ids[0] == right.item_ids[0]
            assert engine.healthy

    run(scenario())


@pytest.mark.parametrize(
    ("settings", "status"),
    [("client_max_body_size 1k;", 413)]
    + [(f"return {status};", status) for status in (400, 401, 403, 404, 429, 500, 502, 503, 504)],
)
def test_a_status_fails_the_call_and_only_a_lost_upstream_is_an_outage(
    release, nginx, settings, status
):
    url = nginx(settings)

    async def scenario():
        async with engine_at(release, url) as engine:
            with pytest.raises(ServingError, match=f"HTTP {status}"):
                await engine.run(release.pipeline.recommend(queries(2)))
            assert engine.healthy == (status < 502)

    run(scenario())


@pytest.mark.parametrize("error", [ServingError("The model gave NaN."), ValueError()])
def test_a_fault_in_the_answer_is_no_outage_and_prolongs_none(release, triton, monkeypatch, error):
    def spoiled():
        yield from release.pipeline.recommend(queries(1))
        raise error

    async def scenario():
        async with engine_at(release, triton) as engine:
            with pytest.raises(type(error)):
                await engine.run(spoiled())
            assert engine.healthy
            monkeypatch.setattr(release, "warm_up", spoiled)
            engine._trip("Triton was away.")
            await until(lambda: engine.healthy)

    run(scenario())


@contextlib.asynccontextmanager
async def relay(targets):
    """Connects each client to `targets[0]`. Without that entry, the server is frozen for it."""

    async def pump(reader, writer, target):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if target in targets:
                    writer.write(data)

    async def connect(reader, writer):
        target = targets[0]
        answers, requests = await asyncio.open_connection(*target.split(":"))
        await asyncio.gather(pump(reader, requests, target), pump(answers, writer, target))

    with contextlib.closing(await asyncio.start_server(connect, "127.0.0.1")) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def test_a_ping_finds_a_frozen_server_and_the_next_call_its_successor(
    release, triton, nginx, monkeypatch
):
    monkeypatch.setattr(connection, "_PING_SECONDS", 0.3)
    monkeypatch.setattr(engines, "_TRIAL_SECONDS", 600)
    # By default nginx would end the idle connection itself.
    targets = [nginx("keepalive_timeout 600;")]

    async def scenario():
        async with relay(targets) as url, engine_at(release, url) as engine:
            await engine.run(release.warm_up())
            targets[:], engine._seconds = [triton], 0.1
            with pytest.raises(UnavailableError, match="no answer"):
                await engine.run(release.warm_up())
            await until(lambda: engine.healthy)

    run(scenario())


def test_a_failed_trial_gives_up_its_connection(release, triton, nginx):
    targets = [nginx("return 503;")]

    async def scenario():
        async with relay(targets) as url, engine_at(release, url) as engine:
            with pytest.raises(UnavailableError):
                await engine.run(release.warm_up())
            targets.insert(0, triton)
            await until(lambda: engine.healthy)

    run(scenario())


def test_a_server_that_answers_only_pings_is_left_too(release, triton, nginx, monkeypatch):
    monkeypatch.setattr(connection, "_PING_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hung = f"location /inference {{ grpc_pass 127.0.0.1:{mute.getsockname()[1]}; }}"
        targets = [nginx(hung)]

        async def scenario():
            async with relay(targets) as url:
                channel = GrpcChannel(url, LIVE)
                for _ in range(50):
                    with contextlib.suppress(connection.CallError):
                        await channel.call(b"", 0.2)
                        return await channel.close()
                    targets.insert(0, triton)
            pytest.fail("It kept to the old connection.")

        run(scenario())


def call_many(url, calls):
    async def scenario():
        channel = GrpcChannel(url, LIVE)
        try:
            asked = (channel.call(b"", 60) for _ in range(calls))
            return await asyncio.gather(*asked, return_exceptions=True)
        finally:
            await channel.close()

    return run(scenario())


def test_the_calls_that_a_goaway_left_unstarted_are_repeated(nginx):
    assert set(call_many(nginx("keepalive_requests 20;"), 300)) == {b"\x08\x01"}


def test_a_proxys_status_is_the_reason(nginx):
    assert [error.reason for error in call_many(nginx("return 429;"), 2)] == ["HTTP 429"] * 2


def test_control_calls_pass_a_proxy_that_retires_connections(release, nginx):
    model = next(iter(release.manifest.tensor_models.values()))
    passing, refusing = Control(nginx("keepalive_requests 3;")), Control(nginx("return 403;"))

    async def scenario():
        assert [await passing.is_ready(model) for _ in range(20)] == [True] * 20
        with pytest.raises(UnavailableError, match="403"):
            await refusing.is_ready(model)
        await passing.close()

    run(scenario())


@pytest.mark.parametrize("other", ["none", "empty", "loaded"])
def test_an_address_with_several_servers_behind_it_is_named(nginx, release, other):
    async def warnings(url):
        hosting = Hosting(url, None, (said := []).append, lambda **_: None)
        # These servers take no load from outside. Each stands as a load would have left it.
        hosting._load = lambda _: asyncio.sleep(0)
        # Its trial call may reach the server that lacks the model.
        with contextlib.suppress(ServingError):
            await hosting.load(release, "stamp")
        await hosting.close()
        return said

    models = list(release.manifest.tensor_models.values())
    with contextlib.ExitStack() as stack:
        second = TritonProcess(release.repository, models * (other == "loaded"))
        beside = [] if other == "none" else [stack.enter_context(second).grpc_url]
        said = asyncio.run(warnings(nginx(beside=beside)))
    assert ["several Triton servers" in line for line in said] == [True] * len(beside)
