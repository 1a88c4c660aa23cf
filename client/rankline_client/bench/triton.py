"""Drives any Triton model over gRPC, and reads Triton's own timings.

tritonclient is slow to import, so that waits until its messages are needed.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from rankline_contract.errors import DataError, ServingError

from ..protocol.urls import split_grpc_url
from .channel import Channel, frame_message
from .link import Done, Failure, Link, Reading, check_headers
from .method import check_range
from .results import TritonTimes
from .samples import Sample

if TYPE_CHECKING:
    from .tensors import Signature

_SERVICE = "/inference.GRPCInferenceService"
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
    ) -> None:
        check_range("The batch size", batch_size, 1)
        self._samples = list(samples)
        if not self._samples:
            raise DataError("There are no samples to send.")
        self._address = split_grpc_url(url)
        self.model, self._version, self._batch_size = model, version, batch_size
        self._headers = check_headers(headers)
        self.name = f"grpc://{self._address}/{model}"
        self.size = len(self._samples)
        self.varied = any(sample != self._samples[0] for sample in self._samples)

    @asynccontextmanager
    async def _connect(self, timeout: float) -> AsyncIterator[Link]:
        channel = Channel(self._address, self._headers, timeout)
        try:
            signature = await self._signature(channel)
            batches = signature.batches(self.size, self._batch_size)
            requests = [signature.encode(self._samples, batch) for batch in batches]
            yield _Calls(channel, requests, batches, signature)
        finally:
            await channel.close()

    def _statistics(self, timeout: float) -> Statistics | None:
        return Statistics(self._address, self._headers, timeout)

    async def _signature(self, channel: Channel) -> Signature:
        from tritonclient.grpc import service_pb2

        from .tensors import Signature

        request = service_pb2.ModelConfigRequest(name=self.model, version=self._version)
        reply = await channel.ask(f"{_SERVICE}/ModelConfig", request.SerializeToString())
        if isinstance(reply, Failure):
            raise ServingError(
                f"Cannot use {self.name} ({reply}). Check that this is Triton's gRPC port, and "
                "that the model is loaded."
            )
        return Signature(service_pb2.ModelConfigResponse.FromString(reply).config, self._version)


class _Calls:
    def __init__(
        self,
        channel: Channel,
        requests: Sequence[bytes],
        samples: Sequence[Sequence[int]],
        signature: Signature,
    ) -> None:
        self.samples, self.batch_size = samples, len(samples[0])
        self._channel, self._signature = channel, signature
        self._head = channel.head(f"{_SERVICE}/ModelInfer")
        self._messages = [frame_message(request) for request in requests]

    def send(self, request: int, done: Done) -> None:
        self._channel.call(self._head, self._messages[request], done)

    def read(self, reply: bytes, decode: bool) -> Reading:
        return self._signature.read(reply, len(self.samples[0]), decode)


class Statistics:
    """Reads Triton's running totals for all of its models."""

    def __init__(self, address: str, headers: Mapping[str, str], timeout: float) -> None:
        from tritonclient.grpc import service_pb2

        self._channel = Channel(address, headers, timeout)
        self._parse = service_pb2.ModelStatisticsResponse.FromString

    async def totals(self) -> Totals | None:
        reply = await self._channel.ask(f"{_SERVICE}/ModelStatistics", b"")
        if isinstance(reply, Failure):
            return None
        return {
            (model.name, model.version): [
                model.inference_stats.success.count,
                model.inference_count,
                model.execution_count,
                *(getattr(model.inference_stats, stage).ns for stage in _STAGES),
            ]
            for model in self._parse(reply).model_stats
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
