"""What the Numba kernels share.

Kernels check no bounds, so their callers do. They allocate nothing and call no NumPy function,
which keeps compiling short. Inner indices are unsigned, which spares the test for a negative one.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import uint64
from numba.core import cgutils
from numba.extending import intrinsic

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")

AHEAD = 12  # How many rows ahead a kernel asks for memory.


@intrinsic
def prefetch(_context: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]`, so that the cache misses of many rows overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        place = context.cast(builder, arguments[1], index, numba.intp)
        offset = builder.mul(place, builder.extract_value(view.strides, 0))
        address = cgutils.pointer_add(builder, view.data, offset, cgutils.voidptr_t)
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(array, index), generate


@kernel
def spread(key: Any) -> Any:
    """Hash a key, since keys may be consecutive numbers."""
    mixed = key * uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> uint64(32))) * uint64(0xD6E8FEB86659FD93)


@kernel
def _copy_runs(source: Any, origins: Any, target: Any, destinations: Any, sizes: Any) -> None:
    for run in range(len(sizes)):
        origin, destination = uint64(origins[run]), uint64(destinations[run])
        for step in range(uint64(sizes[run])):
            target[destination + step] = source[origin + step]


def copy_runs(
    source: np.ndarray,
    origins: np.ndarray,
    target: np.ndarray,
    destinations: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Copy runs of floats from one flat array to another."""
    # One type for each argument, so that one compiled version serves every caller.
    source = source.view()
    source.flags.writeable = False
    origins, destinations, sizes = (
        np.array(array, np.int64) for array in (origins, destinations, sizes)
    )
    _copy_runs(source, origins, target, destinations, sizes)
