"""What the Numba kernels share.

Kernels check no bounds, so their callers do. They allocate nothing and call no NumPy function,
which keeps compiling short. Inner indices are unsigned, which spares the test for a negative one.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba import uint64
from numba.core import cgutils
from numba.extending import intrinsic

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
# For what kernels call. Inlined, it needs no wrapper, and counts no references to its arrays.
helper = numba.njit(forceinline=True, no_cpython_wrapper=True, error_model="numpy")

AHEAD = 12  # How many rows ahead a kernel asks for memory.


@intrinsic
def prefetch(_context: Any, array: Any, index: Any) -> Any:
    """Start to load the two cache lines from `array[index]` on, as a row often straddles them.
    The cache misses of many rows then overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        place = context.cast(builder, arguments[1], index, numba.intp)
        offset = builder.mul(place, builder.extract_value(view.strides, 0))
        address = cgutils.pointer_add(builder, view.data, offset, cgutils.voidptr_t)
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        for line in (address, cgutils.pointer_add(builder, address, 63)):
            builder.call(function, [line, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(array, index), generate


@intrinsic
def add_run(_context: Any, target: Any, to: Any, source: Any, at: Any, count: Any) -> Any:
    """`target.flat[to : to + count] += source.flat[at : at + count]`, eight floats at a time.

    LLVM's own vector loops start at 32 floats, which is wider than most rows.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target_data, source_data = (
            context.make_array(signature.args[place])(context, builder, arguments[place]).data
            for place in (0, 2)
        )
        end = arguments[4]
        whole = builder.and_(end, end.type(-8))
        for lanes, start, stop in ((8, end.type(0), whole), (1, whole, end)):
            kind = ir.VectorType(ir.FloatType(), lanes)
            with cgutils.for_range_slice(builder, start, stop, end.type(lanes)) as (step, _):
                into, added = (
                    builder.bitcast(
                        builder.gep(data, [builder.add(first, step)]), kind.as_pointer()
                    )
                    for data, first in ((target_data, arguments[1]), (source_data, arguments[3]))
                )
                total = builder.fadd(*(builder.load(one, align=4) for one in (into, added)))
                builder.store(total, into, align=4)
        return context.get_dummy_value()

    if not target.dtype == source.dtype == numba.float32 or {target.layout, source.layout} != {"C"}:
        return None
    return numba.void(target, numba.intp, source, numba.intp, numba.intp), generate


@helper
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
