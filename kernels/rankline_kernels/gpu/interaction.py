"""The strict lower triangle of XXᵀ for each sample, and its gradient (G + Gᵀ)X.

The square is never written. A program takes BLOCK features, and SLICE of their numbers at a time.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.library import custom_op

from .direct import eager_or_registered
from .launch import block_for, blocks, dot_precision, on_device, with_dense_rows
from .tiles import dot, load_rows, store_rows

_SLICE_BYTES = 256
_WARPS = 2


@triton.jit
def _place(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return rows * (rows - 1) // 2 + columns


@triton.jit
def interaction_forward(
    features: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if tl.program_id(2) > tl.program_id(1):
        return
    sample = tl.program_id(0).to(tl.int64)
    features += sample * (COUNT * SIZE)
    rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    products = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, SIZE, SLICE):
        numbers = first + tl.arange(0, SLICE)
        left = load_rows(features, rows * SIZE, rows < COUNT, numbers, SIZE)
        right = left
        if COUNT > BLOCK:
            right = load_rows(features, columns * SIZE, columns < COUNT, numbers, SIZE)
        products = dot(left, tl.trans(right), products, PRECISION)
    out += sample * (COUNT * (COUNT - 1) // 2) + _place(rows[:, None], columns[None, :])
    below = (columns[None, :] < rows[:, None]) & (rows < COUNT)[:, None]
    tl.store(out, products.to(out.dtype.element_ty), mask=below)


@triton.jit
def interaction_backward(
    features: tl.tensor,
    upstream: tl.tensor,
    grad: tl.tensor,
    upstream_stride: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    start = sample * (COUNT * SIZE)
    upstream += sample * upstream_stride
    rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    numbers = tl.program_id(2) * SLICE + tl.arange(0, SLICE)
    total = tl.zeros((BLOCK, SLICE), tl.float32)
    for first in range(0, COUNT, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        high = tl.maximum(rows[:, None], columns[None, :])
        low = tl.minimum(rows[:, None], columns[None, :])
        pairs = tl.load(upstream + _place(high, low), mask=(low < high) & (high < COUNT), other=0.0)
        others = load_rows(features + start, columns * SIZE, columns < COUNT, numbers, SIZE)
        total = dot(pairs, others, total, PRECISION)
    store_rows(grad + start, rows * SIZE, rows < COUNT, numbers, SIZE, total)


def _constants(features: Tensor) -> dict[str, Any]:
    _, count, size = features.shape
    block = min(block_for(count), 64)
    return {
        "COUNT": count,
        "SIZE": size,
        "BLOCK": block,
        "SLICE": min(block_for(size), _SLICE_BYTES // features.element_size()),
        "PRECISION": dot_precision(features.dtype),
        "num_warps": _WARPS if block < 64 else 4,
        "num_stages": 1,
    }


def _products(features: Tensor) -> Tensor:
    out, constants = _result(features), _constants(features)
    tiles = blocks(features.shape[1], constants["BLOCK"])
    with on_device(features):
        if out.numel():
            grid = (features.shape[0], tiles, tiles)
            interaction_forward[grid](features.contiguous(), out, **constants)
    return out


def _gradient(features: Tensor, upstream: Tensor) -> Tensor:
    if not upstream.numel():
        return features.new_zeros(features.shape)
    batch, count, size = features.shape
    grad, constants = features.new_empty(features.shape), _constants(features)
    upstream = with_dense_rows(upstream)
    with on_device(features):
        grid = (batch, blocks(count, constants["BLOCK"]), blocks(size, constants["SLICE"]))
        interaction_backward[grid](
            features.contiguous(), upstream, grad, upstream.stride(0), **constants
        )
    return grad


def _result(features: Tensor) -> Tensor:
    batch, count, _ = features.shape
    return features.new_empty(batch, count * (count - 1) // 2)


def _remember(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_forward_op = custom_op("rankline::dot_interaction", _products, mutates_args=())
_backward_op = custom_op("rankline::dot_interaction_backward", _gradient, mutates_args=())
_forward_op.register_fake(_result)
_backward_op.register_fake(lambda features, upstream: features.new_empty(features.shape))
_forward_op.register_autograd(
    lambda ctx, upstream: _backward_op(*ctx.saved_tensors, upstream), setup_context=_remember
)
interact = eager_or_registered(
    _forward_op,
    _products,
    _remember,
    lambda ctx, upstream: _gradient(ctx.saved_tensors[0], upstream),
)
