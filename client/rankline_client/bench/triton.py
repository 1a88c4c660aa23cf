"""Drives any Triton model over gRPC, and reads Triton's own timings.

grpc and tritonclient are imported on use: an HTTP run needs neither them nor their threads.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from rankline_contract.errors import DataError, ServingError

from ..urls import split_grpc_url
from .link import (
    PAUSE_AFTER_REFUSAL,
    TIMED_OUT,
    Done,
    Failure,
    Link,
    Outputs,
    check_headers,
    printable,
)
from .method import check_range
from .results import TritonTimes
from .samples import Sample

_INFER = "/inference.GRPCInferenceService/ModelInfer"
_STAGES = ("queue", "compute_input", "compute_infer", "compute_output")
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # A proxy named in the environment, or a hidden retry, would be measured as the server.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
)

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
    ) -> None:
        check_range("The batch size", batch_size, 1)
        self._samples = list(samples)
        if not self._samples:
            raise DataError("There are no samples to send.")
        self._address = split_grpc_url(url)
        self._model, self._version, self._batch_size = model, version, batch_size
        self._metadata = tuple(check_headers(headers).items()) or None
        self.name = f"grpc://{self._address}/{model}"
        self.size = len(self._samples)
        self.varied = any(sample != self._samples[0] for sample in self._samples)

    @asynccontextmanager
    async def _connect(self, timeout: float) -> AsyncIterator[Link]:
        import grpc
        from tritonclient.grpc import service_pb2, service_pb2_grpc

        from .tensors import Signature, decode_reply

        model = {"name": self._model, "version": self._version}
        options = {"timeout": timeout, "metadata": self._metadata}
        async with grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            try:
                described = await stub.ModelMetadata(
                    service_pb2.ModelMetadataRequest(**model), **options
                )
                configured = await stub.ModelConfig(
                    service_pb2.ModelConfigRequest(**model), **options
                )
            except grpc.aio.AioRpcError as error:
                raise ServingError(
                    f"Cannot use {self.name} ({printable(error.details() or '')}). Check that "
                    "this is Triton's gRPC port, and that the model is loaded."
                ) from None
            signature = Signature(described, configured.config, self._version)
            batches = signature.batches(self.size, self._batch_size)
            requests = [signature.encode(self._samples, batch) for batch in batches]
            # With no serialisers, the call takes and gives bytes.
            infer = channel.unary_unary(_INFER)
            link = _Calls(
                lambda request: infer(requests[request], **options),
                lambda reply: decode_reply(reply, self._batch_size),
                batches,
            )
            try:
                yield link
            finally:
                await link.close()

    def _statistics(self, timeout: float) -> Statistics | None:
        return Statistics(self._address, timeout, self._metadata)


class _Calls:
    def __init__(
        self,
        call: Callable[[int], Any],
        decode: Callable[[bytes], Sequence[Outputs]],
        samples: Sequence[Sequence[int]],
    ) -> None:
        import grpc

        self.samples = samples
        self._call, self._decode = call, decode
        self._refused = grpc.aio.AioRpcError
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, request: int, done: Done) -> None:
        task = self._loop.create_task(self._wait(self._call(request), done))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def read(self, reply: bytes, decode: bool) -> tuple[bool, Sequence[Outputs]] | Failure:
        return False, self._decode(reply) if decode else ()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _wait(self, call: Any, done: Done) -> None:
        try:
            reply = await call
        except self._refused as error:
            code = error.code().name
            reply = Failure(f"gRPC {code}", error.details() or "")
            if code == "DEADLINE_EXCEEDED":
                reply = TIMED_OUT
            elif code == "UNAVAILABLE":
                await asyncio.sleep(PAUSE_AFTER_REFUSAL)
        done(reply)


class Statistics:
    """Reads Triton's running totals for all of its models."""

    def __init__(self, address: str, timeout: float, metadata: Any = None) -> None:
        import grpc
        from tritonclient.grpc import service_pb2, service_pb2_grpc

        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        request = service_pb2.ModelStatisticsRequest()
        self._ask = lambda: stub.ModelStatistics(request, timeout=timeout, metadata=metadata)
        self._refused = grpc.aio.AioRpcError

    async def totals(self) -> Totals | None:
        try:
            reply = await self._ask()
        except self._refused:
            return None
        return {
            (model.name, model.version): [
                model.inference_stats.success.count,
                model.inference_count,
                model.execution_count,
                *(getattr(model.inference_stats, stage).ns for stage in _STAGES),
            ]
            for model in reply.model_stats
        }

    async def close(self) -> None:
        await self._channel.close()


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
