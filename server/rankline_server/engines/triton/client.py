"""Calls the tensor models of any Triton server over gRPC, from asyncio."""

from __future__ import annotations

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from rankline_contract.base.arrays import Arrays
from rankline_contract.errors import ServingError

from .channel import Channel
from .connection import CallError, OversizedError, RejectedError
from .errors import TooLargeError, UnavailableError
from .messages import ResponseReader, encode_request

SERVICE = "/inference.GRPCInferenceService"
_READY_SECONDS = 2.0
# Triton reports a dead Python process with the same status as an error in the model.
_DEAD_STUB = "is not healthy"


def failure(channel: Channel, action: str, error: CallError) -> ServingError:
    """An UnavailableError, unless the call itself was at fault."""
    kind: type[ServingError] = UnavailableError
    if isinstance(error, RejectedError) and _DEAD_STUB not in str(error):
        kind = TooLargeError if isinstance(error, OversizedError) else ServingError
    return kind(f"Triton at {channel.address} could not {action}: {error}")


class TensorClient:
    """`url` is `host:port`, or `grpcs://host:port` for TLS.

    Concurrent calls share one connection, which is opened, and reopened, when a call needs it.
    """

    def __init__(self, url: str) -> None:
        self._channel = Channel(url)
        self._reader = ResponseReader()
        self._infer = self._channel.method(f"{SERVICE}/ModelInfer")
        self._ready = self._channel.method(f"{SERVICE}/ModelReady")

    async def infer(self, model: str, inputs: Arrays, timeout: float | None = None) -> Arrays:
        """Return all the model's outputs, as read-only arrays. `timeout` is in seconds."""
        try:
            request = encode_request(model, inputs)
            return self._reader.read(await self._channel.call(self._infer, request, timeout))
        except CallError as error:
            raise failure(self._channel, f"run '{model}'", error) from None

    async def is_ready(self, model: str) -> bool:
        """False also when the server cannot be reached."""
        request = service_pb2.ModelReadyRequest(name=model).SerializeToString()
        try:
            answer = await self._channel.call(self._ready, request, _READY_SECONDS)
            return service_pb2.ModelReadyResponse.FromString(answer).ready
        except (CallError, DecodeError):
            return False

    def reconnect(self) -> None:
        self._channel.reconnect()

    async def close(self) -> None:
        """Give running calls two seconds to finish, then disconnect."""
        await self._channel.close()
