"""Our HTTP/2 framing against grpcio's own server, which is strict about the protocol."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import uvloop

from rankline_client.bench.target import RequestFailure
from rankline_client.bench.triton import _GrpcSender
from rankline_client.rpc.channel import GrpcChannel


class Echo:
    def __init__(self, **options):
        self.entered, self.released = threading.Event(), threading.Event()
        self.still_wanted = []
        settings = [(f"grpc.{name}".replace("__", "."), value) for name, value in options.items()]
        self.server = grpc.server(ThreadPoolExecutor(8), options=settings)
        methods = {"Echo": grpc.unary_unary_rpc_method_handler(self.answer)}
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def answer(self, message, context):
        if message == b"hang":
            self.entered.set()
            self.released.wait(60)
            self.still_wanted.append(context.is_active())
        if message == b"refuse":
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "100% full, désolé")
        if message == b"key":
            return dict(context.invocation_metadata())["x-key"].encode()
        return message


@pytest.fixture
def echo():
    started = []

    def start(**options):
        started.append(Echo(**options))
        return started[-1]

    yield start
    for service in started:
        service.released.set()
        service.server.stop(0).wait()


def converse(address, conversation, timeout=60):
    async def run():
        channel, messages = GrpcChannel(address, "/t/Echo", {"x-key": "k"}), []
        sender = _GrpcSender(channel, messages, [[0]], None, timeout)

        def ask(message):
            messages.append(message)
            reply = asyncio.Future()
            sender.send(len(messages) - 1, reply.set_result)
            return reply

        try:
            return await conversation(ask)
        finally:
            await sender.aclose()

    return uvloop.run(run())


@pytest.mark.parametrize(
    "options", [{}, {"http2__bdp_probe": 0, "http2__lookahead_bytes": 1024}], ids=["wide", "narrow"]
)
def test_messages_of_any_size_come_back_whole_side_by_side(echo, options):
    draw = random.Random(0)
    sizes = [0, 1, 16_379, 16_380, 65_530, 65_531, 3_000_000, 3_000_000]
    messages = [draw.randbytes(size) for size in sizes + draw.choices(range(200_000), k=40)]
    replies = converse(echo(**options).address, lambda ask: asyncio.gather(*map(ask, messages)))
    assert [reply == message for reply, message in zip(replies, messages, strict=True)] == [
        True
    ] * 48


def test_statuses_stay_apart_when_they_alternate(echo):
    async def conversation(ask):
        return [await ask(message) for message in [b"key", b"key", b"refuse"] * 20]

    refusal = RequestFailure("gRPC RESOURCE_EXHAUSTED", "100% full, désolé")
    assert converse(echo().address, conversation) == [b"k", b"k", refusal] * 20


def test_a_refusal_in_the_middle_of_a_message_leaves_the_connection_usable(echo):
    async def conversation(ask):
        return await ask(bytes(9_000_000)), await ask(b"next")

    refusal, reply = converse(echo().address, conversation)
    assert (refusal.reason, reply) == ("gRPC RESOURCE_EXHAUSTED", b"next")


def test_calls_beyond_the_servers_limit_wait_and_time_out(echo):
    service = echo(max_concurrent_streams=1)

    async def conversation(ask):
        replies = await asyncio.gather(ask(b"hang"), ask(b"hang"))
        service.released.set()
        return replies

    assert [each.reason for each in converse(service.address, conversation, 0.5)] == ["timeout"] * 2


def test_an_overdue_call_is_not_cancelled_even_by_the_end_of_the_run(echo, eventually):
    service = echo()

    async def conversation(ask):
        while not service.entered.is_set():
            assert (await ask(b"hang")).reason == "timeout"
        threading.Timer(0.3, service.released.set).start()

    converse(service.address, conversation, 0.2)
    assert all(eventually(lambda: service.still_wanted))


def test_a_server_that_shuts_down_finishes_its_calls_and_then_refuses(echo):
    service = echo()

    async def conversation(ask):
        slow = asyncio.ensure_future(ask(b"hang"))
        await asyncio.to_thread(service.entered.wait, 60)
        stopped = service.server.stop(60)
        await asyncio.sleep(0.05)
        service.released.set()
        reply = await slow
        await asyncio.to_thread(stopped.wait, 60)
        return reply, await ask(b"late")

    reply, late = converse(service.address, conversation)
    assert reply == b"hang" and isinstance(late, RequestFailure)


def test_an_http_port_is_told_from_a_grpc_one(server):
    reply = converse(server.url.removeprefix("http://"), lambda ask: ask(b""))
    assert reply == RequestFailure("cannot connect", "it does not speak gRPC")
