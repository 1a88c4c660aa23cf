"""Calls the tensor models of any Triton server over gRPC, from asyncio."""

from __future__ import annotations

from urllib.parse import urlsplit

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from rankline_client.rpc.channel import MODEL_INFER, GrpcChannel
from rankline_client.rpc.connection import CallError
from rankline_contract.base.arrays import Arrays
from rankline_contract.errors import ServingError
from rankline_server.common.ports import bracketed

from .datatypes import DATATYPES, DTYPES
from .errors import TooLargeError, UnavailableError

_USES_TLS = {"grpc": False, "http": False, "grpcs": True, "https": True}
_CLOSE_SECONDS = 2.0
# These say that Triton, or a proxy's way to it, is down. Any other status is about the call.
_OUTAGES = {
    f"gRPC {name}" for name in ("CANCELLED", "DEADLINE_EXCEEDED", "NOT_FOUND", "UNAVAILABLE")
}
_OUTAGES |= {"HTTP 502", "HTTP 503", "HTTP 504"}
# Triton reports a dead Python process with the same status as an error in the model.
_DEAD_STUB = "is not healthy"


class TensorClient:
    """`url` is `host:port`, or `grpcs://host:port` for TLS.

    Concurrent calls share one connection, which is opened, and reopened, when a call needs it.
    """

    def __init__(self, url: str) -> None:
        self._address, tls = parse_url(url)
        self._channel = GrpcChannel(self._address, MODEL_INFER, tls=tls)

    async def infer(self, model: str, inputs: Arrays, timeout: float | None = None) -> Arrays:
        """Return all the model's outputs, as read-only arrays. `timeout` is in seconds."""
        try:
            return read_response(await self._channel.call(encode_request(model, inputs), timeout))
        except CallError as error:
            raise failure(self._address, f"run '{model}'", error) from None

    def reconnect(self) -> None:
        self._channel.reconnect()

    async def close(self) -> None:
        """Give running calls two seconds to finish, then disconnect."""
        await self._channel.drain(_CLOSE_SECONDS)
        await self._channel.close()


def parse_url(url: str) -> tuple[str, bool]:
    """The `host:port`, and whether to use TLS."""
    try:
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        tls, host = _USES_TLS[parts.scheme], (parts.hostname or "").encode("idna").decode()
        if not host or parts.username or parts.path.strip("/") or parts.query:
            raise ValueError(url)
        port = (443 if tls else 8001) if parts.port is None else parts.port
    except (KeyError, ValueError):
        raise ServingError(
            f"{url!r} is not a gRPC address. Write HOST:PORT, or grpcs://HOST:PORT for TLS."
        ) from None
    return f"{bracketed(host)}:{port}", tls


def failure(address: str, action: str, error: CallError) -> ServingError:
    """An UnavailableError, unless the call itself was at fault."""
    # A Python model's traceback follows "At:", and is in Triton's log too.
    why = str(error).partition("\n\nAt:")[0].rstrip(";\n")
    text = f"Triton at {address} could not {action}: {why}"
    if error.reason == "HTTP 413":
        return TooLargeError(f"{text}. Raise the proxy's limit on the size of a request.")
    if "message larger than max" in why:
        return TooLargeError(text)
    has_status = error.reason.startswith(("gRPC ", "HTTP "))
    if has_status and error.reason not in _OUTAGES and _DEAD_STUB not in why:
        return ServingError(text)
    return UnavailableError(text)


def encode_request(model: str, inputs: Arrays) -> bytes:
    request = ModelInferRequest(model_name=model)
    for name, array in inputs.items():
        if array.dtype not in DATATYPES:
            raise ServingError(f"Input '{name}' of '{model}' is {array.dtype}, not a number.")
        request.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request.SerializeToString()


def read_response(message: bytes) -> Arrays:
    try:
        response = ModelInferResponse.FromString(message)
        return {
            output.name: np.frombuffer(content, DTYPES[output.datatype]).reshape(output.shape[:])
            for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
        }
    except KeyError as error:
        raise ServingError(
            f"An output of '{response.model_name}' is {error}, not a number."
        ) from None
    except (DecodeError, ValueError) as error:
        raise ServingError(f"Triton's answer is malformed ({error}).") from None
