"""Memory-maps safetensors files. The library itself is absent from a stock Triton container."""

from __future__ import annotations

import json
import math
import mmap
from pathlib import Path

import numpy as np

from ..errors import StorageError

Arrays = dict[str, np.ndarray]

_DTYPES = {
    "U8": "u1",
    "I32": "<i4",
    "I64": "<i8",
    "U64": "<u8",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
}
_HEADER_START = 8


def map_arrays(path: Path) -> Arrays:
    """Return read-only views of the file, which all processes that map it share."""
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data_start = _HEADER_START + int.from_bytes(content[:_HEADER_START], "little")
        header = json.loads(content[_HEADER_START:data_start])
        header.pop("__metadata__", None)
        return {
            name: np.frombuffer(
                content,
                _DTYPES[entry["dtype"]],
                count=math.prod(entry["shape"]),
                offset=data_start + entry["data_offsets"][0],
            ).reshape(entry["shape"])
            for name, entry in header.items()
        }
    except FileNotFoundError:
        raise StorageError(f"{path} is missing.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def map_if_present(path: Path, newest_version: int) -> Arrays | None:
    """For an optional file that holds its own `format_version`."""
    if not path.exists():
        return None
    arrays = map_arrays(path)
    if (version := int(arrays["format_version"][0])) > newest_version:
        raise StorageError(
            f"{path} has format version {version}, and this Rankline reads up to "
            f"{newest_version}. Upgrade Rankline."
        )
    return arrays


def as_float32(values: np.ndarray) -> np.ndarray:
    """As float32. Finite float16 goes by its bits, several times quicker than NumPy converts."""
    if values.dtype != np.float16:
        return values.astype(np.float32)
    bits = values.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000
    return bits.view(np.float32) * np.float32(2.0**112)
