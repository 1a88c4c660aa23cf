"""Turns samples into Triton's inference messages, and its replies back into values."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import (
    deserialize_bytes_tensor,
    serialize_byte_tensor,
    triton_to_np_dtype,
)

from rankline_contract.errors import ConfigError, DataError

from .comparing import without_padding
from .samples import Sample, content
from .target import Outputs, Reading, RequestFailure

_WHO_ANSWERED = ("release", "source")


class Signature:
    """A model's inputs, from its config."""

    def __init__(self, config: Any, version: str, sources: Collection[str]) -> None:
        self._sources = [serialize_byte_tensor(np.array([name], object)).item() for name in sources]
        self.model = config.name
        self.version = version
        self.max_batch_size = config.max_batch_size
        self.datatypes = {tensor.name: _datatype(tensor.data_type) for tensor in config.input}
        self.dims = {tensor.name: list(tensor.dims) for tensor in config.input}
        self.required = [tensor.name for tensor in config.input if not tensor.optional]
        self.is_entry_model = self.datatypes.get("history") == "BYTES"

    def batches(self, samples: int, batch_size: int) -> list[list[int]]:
        """Consecutive samples share a request, and the last is filled from the start."""
        if batch_size > (most := max(self.max_batch_size, 1)):
            raise ConfigError(f"{self.model} takes batches of at most {most}. Lower -b.")
        return [
            [(first + row) % samples for row in range(batch_size)]
            for first in range(0, samples, batch_size)
        ]

    def encode(self, samples: Sequence[Sample], batch: Sequence[int]) -> bytes:
        rows = [self._tensors(samples[number], number) for number in batch]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise DataError("Samples with different inputs cannot share a request. Use -b 1.")
        request = service_pb2.ModelInferRequest(model_name=self.model, model_version=self.version)
        for name in rows[0]:
            array = self._stack(name, [row[name] for row in rows])
            request.inputs.add(name=name, datatype=self.datatypes[name], shape=array.shape)
            is_text = array.dtype == object and array.size
            raw = serialize_byte_tensor(array).item() if is_text else array.tobytes()
            request.raw_input_contents.append(raw)
        return bytes(request.SerializeToString())

    def read(self, reply: bytes, rows: int, decode: bool) -> Reading:
        try:
            response = service_pb2.ModelInferResponse.FromString(reply)
            fallback = self.is_entry_model and any(
                output.name == "source" and all(raw != source * rows for source in self._sources)
                for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
            )
            left_out = _WHO_ANSWERED if self.is_entry_model else ()
            return fallback, _rows(response, rows, left_out) if decode else ()
        except (DecodeError, ValueError, struct.error) as error:
            return RequestFailure("unreadable reply", str(error))

    def _tensors(self, sample: Sample, number: int) -> dict[str, np.ndarray]:
        try:
            if unknown := [name for name in sample if name not in self.dims]:
                raise DataError(f"It has {unknown[0]!r}; the inputs are {', '.join(self.dims)}.")
            if missing := [name for name in self.required if name not in sample]:
                raise DataError(f"It lacks the input {missing[0]!r}.")
            return {
                name: _array(name, tensor, self.datatypes[name], self.dims[name])
                for name, tensor in sample.items()
            }
        except DataError as error:
            raise DataError(f"Sample {number + 1} does not suit {self.model}. {error}") from None

    def _stack(self, name: str, rows: list[np.ndarray]) -> np.ndarray:
        if not self.max_batch_size:
            return rows[0]
        if len({row.shape for row in rows}) == 1:
            return np.stack(rows)
        # Only the entry model is known to ignore padding.
        if not self.is_entry_model or rows[0].ndim != 1:
            raise DataError(f"Samples whose {name!r} differ in shape need -b 1.")
        padding = b"" if rows[0].dtype == object else 0
        batch = np.full((len(rows), max(map(len, rows))), padding, rows[0].dtype)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        return batch


def _rows(response: Any, rows: int, left_out: Sequence[str]) -> list[Outputs]:
    answers: list[dict[str, Any]] = [{} for _ in range(rows)]
    for output, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.name in left_out:
            continue
        values = _from_bytes(raw, output.datatype).tolist()
        if output.datatype == "BYTES":
            values = [value.decode(errors="surrogateescape") for value in values]
        width = len(values) // rows
        for row, answer in enumerate(answers):
            answer[output.name] = values[row * width : (row + 1) * width]
    return [without_padding(answer) for answer in answers]


def _datatype(code: int) -> str:
    """Configs and requests spell the types differently."""
    name = str(model_config_pb2.DataType.Name(code)).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def _array(name: str, tensor: Any, datatype: str, dims: list[int]) -> np.ndarray:
    described = tensor if isinstance(tensor, Mapping) else {}
    try:
        if "b64" in described:
            flat = _from_bytes(base64.b64decode(described["b64"], validate=True), datatype)
        else:
            flat = _from_values(content(name, tensor), datatype)
    except (ValueError, TypeError, OverflowError, struct.error) as error:
        raise DataError(f"{name!r} cannot be read as {datatype}: {error}.") from None
    shape = described.get("shape", dims)
    try:
        array = flat.reshape(shape)
    except (ValueError, TypeError):
        raise DataError(
            f'{name!r} has {flat.size} values, which do not make the shape {shape}. Give "shape".'
        ) from None
    sizes = zip(dims, array.shape, strict=False)
    if array.ndim != len(dims) or any(wanted not in (-1, size) for wanted, size in sizes):
        raise DataError(
            f"{name!r} has the shape {list(array.shape)}, not {dims} (with no batch axis)."
        )
    return array


def _from_values(values: list[Any], datatype: str) -> np.ndarray:
    if datatype == "BYTES":
        return np.array([str(value).encode() for value in values], dtype=object)
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if any(isinstance(value, str) for value in values):
        raise ValueError("it holds text")
    if dtype.kind in "iu":
        # NumPy would drop fractions, and before version 2 wrap large numbers around.
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        for value in values:
            if not lowest <= value <= highest or value != math.floor(value):
                raise ValueError(f"it holds {value}")
    return np.array(values, dtype=dtype)


def _from_bytes(raw: bytes, datatype: str) -> np.ndarray:
    if datatype == "BYTES":
        return np.asarray(deserialize_bytes_tensor(raw))
    return np.frombuffer(raw, triton_to_np_dtype(datatype))
