"""Turns arrays into `ModelInferRequest` bytes and `ModelInferResponse` bytes into arrays.

Building and walking protobuf objects is slow, and between calls only the tensors' contents change.
So protobuf handles each combination of shapes once, and the bytes around the contents are reused.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from rankline_contract.base.arrays import Arrays

from .connection import RejectedError
from .datatypes import DATATYPES, DTYPES

_REMEMBERED_SHAPES = 4096
_LENGTH_DELIMITED = 2

_Place = tuple[str, tuple[int, ...], np.dtype, slice]


def encode_request(model: str, inputs: Arrays) -> bytes:
    # Protobuf messages merge when they are concatenated.
    parts = [_model_part(model)]
    for name, array in inputs.items():
        parts += _input_part(name, array.dtype, array.shape), array.tobytes()
    return b"".join(parts)


class ResponseReader:
    def __init__(self) -> None:
        self._layouts: dict[int, tuple[bytes, list[_Place]]] = {}
        """By a response's length: the bytes that describe its outputs, and where each one lies."""

    def read(self, message: bytes) -> Arrays:
        layout = self._layouts.get(len(message))
        if layout is None or not message.startswith(layout[0]):
            return self._parse(message)
        # Slicing copies, which aligns the numbers.
        return {
            name: np.ndarray(shape, dtype, message[span]) for name, shape, dtype, span in layout[1]
        }

    def _parse(self, message: bytes) -> Arrays:
        try:
            response = ModelInferResponse.FromString(message)
            outputs = {
                output.name: np.frombuffer(content, DTYPES[output.datatype]).reshape(output.shape)
                for output, content in zip(
                    response.outputs, response.raw_output_contents, strict=True
                )
            }
        except KeyError as error:
            raise RejectedError(f"an output has the type {error}, which is not a number") from None
        except (DecodeError, ValueError) as error:
            raise RejectedError(f"the answer is malformed ({error})") from None
        self._remember(message, outputs)
        return outputs

    def _remember(self, message: bytes, outputs: Arrays) -> None:
        """Keep the layout if the contents come last and in order, as Triton writes them."""
        field, end = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, len(message)
        places: list[_Place] = []
        for name, array in reversed(outputs.items()):
            written = _field_head(field, array.nbytes) + array.tobytes()
            if not message.endswith(written, 0, end):
                return
            places.insert(0, (name, array.shape, array.dtype, slice(end - array.nbytes, end)))
            end -= len(written)
        if len(self._layouts) >= _REMEMBERED_SHAPES:
            self._layouts.clear()
        self._layouts[len(message)] = message[:end], places


@lru_cache(maxsize=64)
def _model_part(model: str) -> bytes:
    return ModelInferRequest(model_name=model).SerializeToString()


@lru_cache(maxsize=_REMEMBERED_SHAPES)
def _input_part(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """All that precedes an input's contents."""
    if dtype not in DATATYPES:
        raise RejectedError(
            f"input '{name}' has the dtype {dtype}, which is not a number in Triton"
        )
    request = ModelInferRequest()
    request.inputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    field = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
    return request.SerializeToString() + _field_head(field, math.prod(shape) * dtype.itemsize)


def _field_head(field: int, length: int) -> bytes:
    """The key and the varint length that start a protobuf field of bytes."""
    head = [field << 3 | _LENGTH_DELIMITED]
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])
