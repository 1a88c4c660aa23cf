"""Loads, unloads and tries the models of any Triton server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

import httpx
import numpy as np
from google.protobuf import json_format, text_format
from tritonclient.grpc import InferInput, model_config_pb2
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from rankline_client.rpc.connection import LOST, UNREACHABLE, CallError
from rankline_client.rpc.control import ControlClient
from rankline_contract.base.arrays import Arrays
from rankline_contract.errors import ConfigError, ServingError, StorageError
from rankline_releases.triton_config import CONFIG_FILE
from rankline_server.common.background import first_of
from rankline_server.engines.triton.client import failure, parse_url
from rankline_server.engines.triton.errors import ControlClosedError, UnavailableError

from . import KEY_VARIABLE

_KEY_HEADER = "triton-grpc-protocol-key"
_QUICK_SECONDS, _LOAD_SECONDS = 10.0, 600.0
# What Triton says to a client without the key, and in the modes `poll` and `none`.
_CLOSED = ("protocol is restricted", "load / unload is not allowed")
# What the same answers are called over gRPC.
_STATUSES = {404: "gRPC NOT_FOUND", 503: "gRPC UNAVAILABLE"}


class Control:
    """Calls raise UnavailableError, ControlClosedError, or ServingError with Triton's reason.

    They go over gRPC, with `key`. If `socket` is given, it says where Triton's HTTP API is at the
    moment, and models are loaded, unloaded and listed there. `tritonclient` cannot speak HTTP on
    a Unix socket, so `httpx` makes those three calls.
    """

    def __init__(
        self, url: str, key: str | None = None, socket: Callable[[], Path | None] | None = None
    ) -> None:
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE} may hold only printable ASCII characters.")
        self._address, tls = parse_url(url)
        self._client = ControlClient(self._address, {_KEY_HEADER: key} if key else {}, tls)
        self._socket = socket

    async def load(self, model: str, config: Any = None) -> None:
        """Return once the model is ready. `config` stands in for its config.pbtxt."""
        action, given = f"load '{model}'", {}
        if config is not None:
            given["config"] = json_format.MessageToJson(config, preserving_proto_field_name=True)
        if self._socket:
            loading = self._post(f"models/{model}/load", given, action, None)
        else:
            call = self._call(action, "load_model", model, seconds=None, **given)
            loading = first_of(call, self._watch(model))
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
            await self._call(action, "unload_model", model)

    async def is_ready(self, model: str, version: int | None = None) -> bool:
        try:
            return await self._call(f"check '{model}'", "is_model_ready", model, str(version or ""))
        except ServingError as error:
            # Whoever refuses the question, such as a proxy, the model is not to blame.
            raise UnavailableError(str(error)) from None

    async def is_unloading(self, model: str) -> bool:
        action = "list its models"
        if self._socket:
            listed = (await self._post("index", {}, action)).json()
            return any((each["name"], each.get("state")) == (model, "UNLOADING") for each in listed)
        index = await self._call(action, "get_model_repository_index")
        return any(each.name == model and each.state == "UNLOADING" for each in index.models)

    async def instances(self, model: str) -> int:
        answer = await self._call(f"describe '{model}'", "get_model_config", model)
        return sum(group.count for group in answer.config.instance_group)

    async def answered(self, model: str) -> int:
        """How many requests the model has answered."""
        answer = await self._call(f"report on '{model}'", "get_inference_statistics", model)
        return sum(each.inference_stats.success.count for each in answer.model_stats)

    async def try_out(self, model: str, inputs: Arrays) -> None:
        """Wait for the model's answer, however long it takes."""
        tensors = [
            InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in inputs.items()
        ]
        await self._call(f"run '{model}'", "infer", model, tensors, seconds=None)

    async def ping(self) -> None:
        """Wait for a sign of life, however long it takes."""
        await self._call("answer", "is_server_live", seconds=None)

    async def close(self) -> None:
        await self._client.aclose()

    async def _watch(self, model: str) -> NoReturn:
        """Raise if Triton's machine vanishes, which a call that only waits would not notice."""
        while True:
            await asyncio.sleep(2 * _QUICK_SECONDS)
            await self.is_ready(model)

    async def _call(self, action: str, method: str, *arguments: Any, **named: Any) -> Any:
        named.setdefault("seconds", _QUICK_SECONDS)
        try:
            return await self._client.call(method, *arguments, **named)
        except CallError as error:
            raise self._failure(action, error) from None

    async def _post(
        self,
        path: str,
        parameters: dict[str, str],
        action: str,
        seconds: float | None = _QUICK_SECONDS,
    ) -> httpx.Response:
        if (socket := self._socket and self._socket()) is None:
            raise self._failure(action, CallError(UNREACHABLE, "it is not running"))
        # A Unix socket has no TLS, and reading the system's certificates is slow.
        transport = httpx.AsyncHTTPTransport(uds=str(socket), verify=False)
        url = f"http://triton/v2/repository/{quote(path)}"
        try:
            async with httpx.AsyncClient(transport=transport, timeout=seconds) as client:
                response = await client.post(url, json={"parameters": parameters})
            if response.is_success:
                return response
            status = _STATUSES.get(response.status_code, f"HTTP {response.status_code}")
            error = CallError(status, response.json()["error"])
        except (httpx.HTTPError, ValueError, KeyError) as lost:
            error = CallError(LOST, f"no answer at {socket} ({str(lost) or type(lost).__name__})")
        raise self._failure(action, error)

    def _failure(self, action: str, error: CallError) -> ServingError:
        if any(words in str(error) for words in _CLOSED):
            return ControlClosedError(str(error))
        return failure(self._address, action, error)


def read_config(folder: Path) -> Any:
    path = folder / CONFIG_FILE
    try:
        return text_format.Parse(path.read_bytes(), model_config_pb2.ModelConfig())
    except FileNotFoundError:
        raise StorageError(f"{path} is missing.") from None
    except (OSError, text_format.ParseError, UnicodeError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def blank_inputs(config: Any) -> Arrays:
    """The smallest request that the config admits: one row of zeros and empty strings."""
    inputs = {}
    for place, tensor in enumerate(config.input):
        if not (tensor.optional and place):
            kind = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")
            shape = [1] * bool(config.max_batch_size) + [max(size, 1) for size in tensor.dims]
            blank, dtype = (b"", object) if kind == "STRING" else (0, triton_to_np_dtype(kind))
            inputs[tensor.name] = np.full(shape, blank, dtype)
    return inputs
