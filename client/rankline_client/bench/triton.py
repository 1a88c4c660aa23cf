"""Drives any Triton model over gRPC, and reads Triton's own timings.

tritonclient is slow to import, so that waits until its messages are needed.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from rankline_contract.errors import DataError, ServingError

from ..protocol.urls import split_grpc_url
from ..rpc.channel import MODEL_INFER, GrpcChannel
from ..rpc.connection import NEVER_SENT, UNREACHABLE, CallError
from ..rpc.control import ControlClient
from .method import check_range
from .results import TritonTimes
from .samples import Sample
from .target import (
    PAUSE_AFTER_REFUSAL,
    SOURCES,
    Done,
    Reading,
    RequestFailure,
    Sender,
    TritonAccess,
    check_headers,
)

if TYPE_CHECKING:
    from .tensors import Signature

_LEAST_DRAIN_SECONDS = 5.0
_STAGES = ("queue", "compute_input", "compute_infer", "compute_output")

Totals = dict[tuple[str, str], list[int]]
"""By model and version: requests, rows, executions, then the nanoseconds of each stage."""


class GrpcTarget:
    """Sends `samples` to a Triton model in turn, `batch_size` to a request."""

    def __init__(
        self,
        url: str,
        model: str,
        samples: Iterable[Sample],
        *,
        version: str = "",
        batch_size: int = 1,
        headers: Mapping[str, str] | None = None,
        sources: Collection[str] = SOURCES,
    ) -> None:
        check_range("The batch size", batch_size, 1)
        self._samples = list(samples)
        if not self._samples:
            raise DataError("There are no samples to send.")
        self._address = split_grpc_url(url)
        self.model, self._version, self._batch_size = model, version, batch_size
        self._headers, self._sources = check_headers(headers), sources
        self._triton: TritonAccess | None = self._address, self._headers
        self.name = f"grpc://{self._address}/{model}"
        self.size = len(self._samples)
        self.varied = any(sample != self._samples[0] for sample in self._samples)

    @asynccontextmanager
    async def _connect(self, timeout: float) -> AsyncIterator[Sender]:
        signature = await self._signature(timeout)
        batches = signature.batches(self.size, self._batch_size)
        requests = [signature.encode(self._samples, batch) for batch in batches]
        channel = GrpcChannel(self._address, MODEL_INFER, self._headers)
        async with aclosing(_GrpcSender(channel, requests, batches, signature, timeout)) as sender:
            yield sender

    async def _signature(self, timeout: float) -> Signature:
        from .tensors import Signature

        try:
            async with aclosing(ControlClient(self._address, self._headers)) as control:
                answer = await control.call(
                    "get_model_config", self.model, self._version, seconds=timeout
                )
        except CallError as error:
            raise ServingError(
                f"Cannot use {self.name} ({_failure(error)}). Check that this is Triton's gRPC "
                "port, and that the model is loaded."
            ) from None
        return Signature(answer.config, self._version, self._sources)


class _GrpcSender:
    def __init__(
        self,
        channel: GrpcChannel,
        requests: Sequence[bytes],
        samples: Sequence[Sequence[int]],
        signature: Signature,
        timeout: float,
    ) -> None:
        self.samples, self.batch_size = samples, len(samples[0])
        self._channel, self._requests, self._signature = channel, requests, signature
        self._timeout = timeout
        self._calls: set[asyncio.Task[None]] = set()

    def send(self, request: int, done: Done) -> None:
        call = asyncio.create_task(self._call(request, done))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    def read(self, reply: bytes, decode: bool) -> Reading:
        return self._signature.read(reply, self.batch_size, decode)

    async def aclose(self) -> None:
        """Hanging up cancels the running calls, so wait for as long as they keep ending."""
        for call in self._calls:
            call.cancel()
        try:
            before, seconds = await self._channel.drain(0), max(self._timeout, _LEAST_DRAIN_SECONDS)
            while (left := await self._channel.drain(seconds)) not in (0, before):
                before = left
        finally:
            await self._channel.close()

    async def _call(self, request: int, done: Done) -> None:
        try:
            done(await self._channel.call(self._requests[request], self._timeout))
        except CallError as error:
            if error.reason in (UNREACHABLE, NEVER_SENT):
                await asyncio.sleep(PAUSE_AFTER_REFUSAL)
            done(_failure(error))


def _failure(error: CallError) -> RequestFailure:
    return RequestFailure(error.reason, error.detail.removeprefix(f"{error.reason}: "))


async def read_totals(control: ControlClient, timeout: float) -> Totals | None:
    """Triton's running totals for all of its models."""
    try:
        answer = await control.call("get_inference_statistics", seconds=timeout)
    except CallError:
        return None
    return {
        (model.name, model.version): [
            model.inference_stats.success.count,
            model.inference_count,
            model.execution_count,
            *(getattr(model.inference_stats, stage).ns for stage in _STAGES),
        ]
        for model in answer.model_stats
    }


def times_between(before: Totals, after: Totals) -> dict[str, TritonTimes]:
    """Mean times of each model that served a request, over all of its versions."""
    gains: dict[str, list[int]] = {}
    for (model, version), totals in after.items():
        earlier = before.get((model, version))
        # A model that was loaded again counts from zero.
        if earlier and earlier[0] <= totals[0]:
            totals = [now - then for now, then in zip(totals, earlier, strict=True)]
        so_far = gains.get(model, [0] * len(totals))
        gains[model] = [a + b for a, b in zip(so_far, totals, strict=True)]
    return {
        model: TritonTimes(requests, rows / max(runs, 1), *(ns / requests / 1e6 for ns in stages))
        for model, (requests, rows, runs, *stages) in sorted(gains.items())
        if requests
    }
