"""A scripted HTTP server on a free loopback port, and short load tests."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from rankline.commands.bench import bench
from rankline_client.bench import Method


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content) if content else None
        self.server.seen.append((self.path, body))
        self.server.peers.add(self.client_address)
        answer = self.server.answer(self.path, body)
        if answer is None:
            self.close_connection = True
            return
        status, reply = answer
        payload = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(payload)))
            for name, value in self.server.extra_headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(payload)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    """`answer(path, body)` gives (status, reply), or None to hang up."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.peers = set()
        self.extra_headers = {}
        self.answer = lambda path, body: (200, self.listing(["a", "b"]))

    @staticmethod
    def listing(ids, **fields):
        items = [{"id": id_, "score": 1 / place} for place, id_ in enumerate(ids, 1)]
        reply = {"release": "3", "source": "model", "unknown_items": [], "request_id": "r1"}
        return {"items": items, **reply, **fields}

    def handle_error(self, request, client_address):
        """Clients hang up in the middle of a request on purpose here."""


@pytest.fixture
def server():
    with ScriptedServer() as scripted:
        threading.Thread(target=scripted.serve_forever, args=(0.01,), daemon=True).start()
        yield scripted
        scripted.shutdown()


@pytest.fixture
def refusing_address():
    """A port that is ours for the whole test and accepts no connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def quick():
    """Makes a method of three short windows. Its timeout is beyond any busy machine's delay."""

    def method(**changes):
        settings = {"warmup_ms": 0, "measurement_interval_ms": 40, "max_trials": 3}
        return Method(**{**settings, "timeout_ms": 30_000, **changes})

    return method


@pytest.fixture
def input_data(tmp_path):
    def write(samples, **other_keys):
        file = tmp_path / "requests.json"
        file.write_text(json.dumps({"data": samples, **other_keys}))
        return file

    return write


@pytest.fixture
def run_bench():
    """Runs the command with short windows. The address is never left to its default."""
    app = typer.Typer()
    app.command()(bench)

    def run(url, *arguments):
        short = ["--warmup", "0", "-p", "100", "-r", "3", "--timeout", "30000"]
        return CliRunner().invoke(
            app, ["-u", url, *short, *map(str, arguments)], catch_exceptions=False
        )

    return run
