"""Loads that `rankline bench` does not make: a stock gRPC client's, and visits that post events."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc import aio
from tritonclient.utils import np_to_triton_dtype

from rankline_contract.manifest.release import Release

from .servers import WRITE_KEY

CALLERS = 32
LISTS_AN_EVENT = 3
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def tensors(arrays: dict[str, np.ndarray]) -> list[Any]:
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def history_tensors(repository: Path, users: list[str]) -> list[list[Any]]:
    """Each user's latest thousand events, as the inputs of `recommend`."""
    release = Release.live(repository)
    snapshot, ids, requests = release.open_snapshot(), release.pipeline.catalogue.ids, []
    for history in map(snapshot.find, users):
        assert history.times is not None
        named = np.array([[ids[item] for item in history.items[-1_000:]]], object)
        requests.append(tensors({"history": named, "times": history.times[None, -1_000:]}))
    return requests


async def _rate(steps: list[Callable[[], Awaitable[Any]]], seconds: float) -> float:
    """Steps a second, with each one repeated by a caller of its own."""

    async def repeat(step: Callable[[], Awaitable[Any]]) -> int:
        count = 0
        while time.perf_counter() - started < seconds:
            await step()
            count += 1
        return count

    await asyncio.gather(*(step() for step in steps))
    started = time.perf_counter()
    return sum(await asyncio.gather(*map(repeat, steps))) / (time.perf_counter() - started)


def grpc_rate(url: str, requests: Iterator[list[Any]], seconds: float) -> float:
    async def measure() -> float:
        async with aio.InferenceServerClient(url) as client:

            async def call() -> None:
                assert (await client.infer("recommend", next(requests))).as_numpy("item_ids").size

            return await _rate([call] * CALLERS, seconds)

    return asyncio.run(measure())


def grpc_milliseconds(url: str, arrays: dict[str, np.ndarray], calls: int = 5) -> float:
    """From NumPy arrays to scores, so the client's own packing counts."""
    with triton.InferenceServerClient(url) as client:
        times = []
        for _ in range(calls):
            started = time.perf_counter()
            assert client.infer("score", tensors(arrays)).as_numpy("scores").size
            times.append(time.perf_counter() - started)
    return float(np.median(times)) * 1_000


def visits(users: list[str], items: list[str]) -> Iterator[tuple[str, str]]:
    return zip(itertools.cycle(users), itertools.cycle(items))


def visit_rate(
    url: str, visiting: Iterator[tuple[str, str]], body: Callable[[str], Any], seconds: float
) -> float:
    """Lists a second. A visit posts an event, then asks for its lists on the same connection."""
    host, port = url.removeprefix("http://").split(":")
    head = f"host: {host}\r\ncontent-type: application/json\r\nauthorization: Bearer {WRITE_KEY}"

    def visit(reader: Any, writer: Any) -> Callable[[], Awaitable[None]]:
        async def post(route: str, content: Any) -> bytes:
            text = json.dumps(content)
            lines = f"POST /v1/{route} HTTP/1.1", head, f"content-length: {len(text)}", "", text
            writer.write("\r\n".join(lines).encode())
            headers = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(_LENGTH.findall(headers)[0]))
            assert headers.startswith(b"HTTP/1.1 20") and b"degraded" not in reply, reply
            return reply

        async def step() -> None:
            user, item = next(visiting)
            await post("events", {"events": [{"user_id": user, "item_id": item}]})
            for _ in range(LISTS_AN_EVENT):
                assert b'"score"' in await post("recommend", body(user))

        return step

    async def measure() -> float:
        links = [await asyncio.open_connection(host, port) for _ in range(CALLERS)]
        try:
            return LISTS_AN_EVENT * await _rate([visit(*link) for link in links], seconds)
        finally:
            for _, writer in links:
                writer.close()

    return asyncio.run(measure())
