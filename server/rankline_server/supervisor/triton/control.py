"""Loads, unloads and tries the models of any Triton server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import numpy as np
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import triton_to_np_dtype

from rankline_contract.errors import ConfigError, ServingError, StorageError
from rankline_releases.triton_config import CONFIG_FILE
from rankline_server.engines.triton.channel import Channel
from rankline_server.engines.triton.client import SERVICE, failure
from rankline_server.engines.triton.connection import CallError, RejectedError
from rankline_server.engines.triton.errors import ControlClosedError, UnavailableError

from . import KEY_VARIABLE

_KEY_HEADER = "triton-grpc-protocol-key"
_QUICK_SECONDS, _LOAD_SECONDS = 10.0, 600.0
# What Triton says to a client without the key, and in the modes `poll` and `none`.
_CLOSED = ("protocol is restricted", "load / unload is not allowed")
_SERVER_FAULTS = (httpx.codes.NOT_FOUND, httpx.codes.SERVICE_UNAVAILABLE)
_STRING_LENGTH_BYTES = 4


class Control:
    """Calls raise UnavailableError, ControlClosedError, or ServingError with Triton's reason.

    They go over gRPC, with `key`. If `socket` is given, it says where Triton's HTTP API is at the
    moment, and models are loaded, unloaded and listed there.
    """

    def __init__(
        self, url: str, key: str | None = None, socket: Callable[[], Path | None] | None = None
    ) -> None:
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE} may hold only printable ASCII characters.")
        self._channel = Channel(url)
        self._headers = {_KEY_HEADER: key} if key else {}
        self._socket = socket

    async def load(self, model: str, config: Any = None) -> None:
        """Return once the model is ready. `config` stands in for its config.pbtxt."""
        action, parameters = f"load '{model}'", {}
        request = service_pb2.RepositoryModelLoadRequest(model_name=model)
        if config is not None:
            text = json_format.MessageToJson(config, preserving_proto_field_name=True)
            parameters["config"] = request.parameters["config"].string_param = text
        if self._socket:
            loading = self._post(f"models/{model}/load", parameters, action, None)
        else:
            loading = self._call("RepositoryModelLoad", request, action, None)
        try:
            await asyncio.wait_for(loading, _LOAD_SECONDS)
        except asyncio.TimeoutError:
            raise ServingError(f"Triton did not load '{model}' in {_LOAD_SECONDS:g} s.") from None

    async def unload(self, model: str) -> None:
        """Returns at once. Triton answers the requests that the model has accepted."""
        action = f"unload '{model}'"
        if self._socket:
            await self._post(f"models/{model}/unload", {}, action)
        else:
            request = service_pb2.RepositoryModelUnloadRequest(model_name=model)
            await self._call("RepositoryModelUnload", request, action)

    async def is_ready(self, model: str, version: int | None = None) -> bool:
        request = service_pb2.ModelReadyRequest(name=model, version=str(version or ""))
        try:
            return (await self._call("ModelReady", request, f"check '{model}'")).ready
        except ServingError as error:
            # Whoever refuses the question, such as a proxy, the model is not to blame.
            raise UnavailableError(str(error)) from None

    async def is_unloading(self, model: str) -> bool:
        action = "list its models"
        if self._socket:
            listed = (await self._post("index", {}, action)).json()
            return any((each["name"], each.get("state")) == (model, "UNLOADING") for each in listed)
        index = await self._call("RepositoryIndex", service_pb2.RepositoryIndexRequest(), action)
        return any(each.name == model and each.state == "UNLOADING" for each in index.models)

    async def instances(self, model: str) -> int:
        request = service_pb2.ModelConfigRequest(name=model)
        answer = await self._call("ModelConfig", request, f"describe '{model}'")
        return sum(group.count for group in answer.config.instance_group)

    async def answered(self, model: str) -> int:
        """How many requests the model has answered."""
        request = service_pb2.ModelStatisticsRequest(name=model)
        answer = await self._call("ModelStatistics", request, f"report on '{model}'")
        return sum(each.inference_stats.success.count for each in answer.model_stats)

    async def try_out(self, request: Any) -> None:
        """Wait for the answer to a ModelInferRequest, however long it takes."""
        await self._call("ModelInfer", request, f"run '{request.model_name}'", None)

    async def ping(self) -> None:
        """Wait for a sign of life, however long it takes."""
        await self._call("ServerLive", service_pb2.ServerLiveRequest(), "answer", None)

    async def close(self) -> None:
        await self._channel.close(patient=False)

    async def _call(
        self, name: str, request: Any, action: str, seconds: float | None = _QUICK_SECONDS
    ) -> Any:
        method = self._channel.method(f"{SERVICE}/{name}", self._headers)
        try:
            answer = await self._channel.call(method, request.SerializeToString(), seconds)
        except CallError as error:
            raise self._failure(action, error) from None
        try:
            return getattr(service_pb2, f"{name}Response").FromString(answer)
        except DecodeError:
            raise self._failure(action, CallError("the answer is malformed")) from None

    async def _post(
        self,
        path: str,
        parameters: dict[str, str],
        action: str,
        seconds: float | None = _QUICK_SECONDS,
    ) -> httpx.Response:
        if (socket := self._socket and self._socket()) is None:
            raise self._failure(action, CallError("it is not running"))
        # A Unix socket has no TLS, and reading the system's certificates is slow.
        transport = httpx.AsyncHTTPTransport(uds=str(socket), verify=False)
        url = f"http://triton/v2/repository/{quote(path)}"
        try:
            async with httpx.AsyncClient(transport=transport, timeout=seconds) as client:
                response = await client.post(url, json={"parameters": parameters})
            if response.is_success:
                return response
            error = CallError if response.status_code in _SERVER_FAULTS else RejectedError
            reason = error(response.json()["error"])
        except (httpx.HTTPError, ValueError, KeyError) as lost:
            reason = CallError(f"no answer at {socket} ({str(lost) or type(lost).__name__})")
        raise self._failure(action, reason)

    def _failure(self, action: str, error: CallError) -> ServingError:
        if any(words in str(error) for words in _CLOSED):
            return ControlClosedError(str(error))
        # A Python model's traceback follows "At:", and is in Triton's log too.
        reason = type(error)(str(error).partition("\n\nAt:")[0].rstrip(";\n"))
        return failure(self._channel, action, reason)


def read_config(folder: Path) -> Any:
    path = folder / CONFIG_FILE
    try:
        return text_format.Parse(path.read_bytes(), model_config_pb2.ModelConfig())
    except FileNotFoundError:
        raise StorageError(f"{path} is missing.") from None
    except (OSError, text_format.ParseError, UnicodeError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def blank_request(model: str, config: Any) -> Any:
    """The smallest request that the config admits: one row of zeros and empty strings."""
    request = service_pb2.ModelInferRequest(model_name=model)
    for tensor in config.input:
        if not tensor.optional:
            kind = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")
            shape = [1] * bool(config.max_batch_size) + [max(size, 1) for size in tensor.dims]
            if kind == "STRING":
                kind, width = "BYTES", _STRING_LENGTH_BYTES
            else:
                width = np.dtype(triton_to_np_dtype(kind)).itemsize
            request.inputs.add(name=tensor.name, datatype=kind, shape=shape)
            request.raw_input_contents.append(bytes(width * int(np.prod(shape))))
    return request
