"""Real gateways on a tiny stored release, and a real Redis. All of them listen on loopback.

The release has the items i0 to i19, the event types purchase (seen) and view, and a ranker.
"""

import asyncio
import contextlib
import socket
import subprocess
import tarfile
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankline_server.common.options import GatewayOptions, WorkerSetup
from rankline_server.common.ports import free_port
from rankline_server.http import app
from rankline_server.store import open_store, prepare_store

ROOT = Path(__file__).parents[2]
ITEMS = {f"i{number}" for number in range(20)}


@pytest.fixture(scope="session")
def unpack(tmp_path_factory):
    """Gives a fresh repository, with its run beside it."""

    def unpacked():
        folder = tmp_path_factory.mktemp("stored")
        with tarfile.open(ROOT / "tests/formats/run2-release2-history1.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return folder / "repository"

    return unpacked


@pytest.fixture
def in_process(tmp_path_factory):
    """Runs a gateway on the test's own event loop, and gives it with a client."""

    @contextlib.asynccontextmanager
    async def running(repository, **options):
        metrics, options = tmp_path_factory.mktemp("metrics"), GatewayOptions(log="none", **options)
        gateway = app.Gateway(WorkerSetup(repository, metrics, options))
        client = httpx.AsyncClient(
            transport=httpx.ASGITransport(gateway), base_url="http://gateway"
        )
        async with gateway.runtime.running(), client:
            yield gateway, client

    return running


class Redis:
    def __init__(self, program, eventually, folder, *options):
        self._eventually, self.folder = eventually, folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder]
        self._command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", *options]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        self._eventually(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as s:
            s.sendall(b"PING\r\n")
            return s.recv(100).startswith((b"+PONG", b"-NOAUTH"))


@pytest.fixture
def start_redis(program, eventually, tmp_path_factory):
    started = []

    def start(*options):
        folder = tmp_path_factory.mktemp("redis")
        started.append(Redis(program("redis-server"), eventually, folder, *options))
        return started[-1]

    yield start
    for redis in started:
        redis.kill()


@pytest.fixture(params=["sqlite", "redis"])
def store_address(request, tmp_path, start_redis):
    return str(tmp_path / "events.db") if request.param == "sqlite" else start_redis().url


@pytest.fixture
def on_store(tmp_path):
    """Runs a coroutine function on the store at an address."""

    def run(address, work, session_seconds=3600):
        async def opened():
            prepared = prepare_store(str(address), tmp_path, lambda warning: None)
            store = open_store(prepared, session_seconds)
            try:
                return await work(store)
            finally:
                await store.close()

        return asyncio.run(opened())

    return run


class Gateway:
    def __init__(self, server, repository, http):
        self.repository, self.http = repository, http
        self.url, self.log, self.process = server.url, server.log, server.process
        self.port = httpx.URL(server.url).port

    def ask(self, route="recommend", **body):
        reply = self.http.post(f"/v1/{route}", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def ids(self, route="recommend", **body):
        return [item["id"] for item in self.ask(route, **body)["items"]]

    def trending(self, **query):
        reply = self.http.get("/v1/trending", params=query).raise_for_status().json()
        return {item["id"]: item["score"] for item in reply["items"]}

    def seen(self, **who):
        """The items that this user or session has bought, as far as the gateway knows."""
        return ITEMS - set(self.ids(k=20, exclude_seen=True, **who))

    def post(self, *events):
        return self.http.post("/v1/events", json={"events": events})

    def put(self, *items):
        return self.http.put("/v1/items", json={"items": items})

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        text = self.http.get("/metrics").raise_for_status().text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        name = f"rankline_{name}"
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)


@pytest.fixture(scope="session")
def gateway(serve, unpack):
    """Starts one. Each request takes a new connection, so that it may reach any worker."""

    @contextlib.contextmanager
    def started(*options, repository=None):
        repository = repository or unpack()
        fresh = httpx.Limits(max_keepalive_connections=0)
        with (
            serve(repository, "--engine", "local", *options) as server,
            httpx.Client(base_url=server.url, timeout=60, limits=fresh, verify=False) as http,
        ):
            yield Gateway(server, repository, http)

    return started


@pytest.fixture(scope="session")
def shop(gateway):
    """Two workers on the default store. A test uses its own ids, and undoes its item changes."""
    with gateway("--workers", "2") as started:
        yield started
