"""out = dropout(gate · (x - mean) / std), in one pass each way.

Nothing but the inputs and a seed is kept: the backward pass draws the same mask again.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import custom_op

from ..checks import NORM_EPSILON
from .direct import eager_or_registered
from .launch import block_for, blocks, on_device, with_dense_rows
from .tiles import load_rows, store_rows

_EPSILON = tl.constexpr(NORM_EPSILON)
_TILE_ENTRIES = 2048
_WIDEST = 1 << 15


@triton.jit
def _kept(seed: tl.tensor, rows: tl.tensor, p: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask for `rows`. One round of Philox yields four numbers, and none is wasted."""
    counters = rows[:, None] * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[None, :]
    first, second, third, fourth = tl.rand4x(tl.load(seed), counters)
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth)) >= p


@triton.jit(do_not_specialize=["count"])
def norm_gate(
    attended: tl.tensor,
    gate: tl.tensor,
    seed: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    grad_gate: tl.tensor,
    attended_stride: tl.tensor,
    gate_stride: tl.tensor,
    count: tl.tensor,
    p: tl.tensor,
    boost: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Forward if `upstream` is None. Otherwise `out` receives the gradient of `attended`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, features = rows < count, tl.arange(0, BLOCK)
    x = load_rows(attended, rows * attended_stride, valid, features, SIZE).to(tl.float32)
    gates = load_rows(gate, rows * gate_stride, valid, features, SIZE).to(tl.float32)
    if upstream is not None:
        passed = load_rows(upstream, rows * SIZE, valid, features, SIZE).to(tl.float32)
    centred = tl.where((features < SIZE)[None, :], x - (tl.sum(x, 1) / SIZE)[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1) / SIZE + _EPSILON)[:, None]
    normed = centred * inverse_std
    if upstream is None:
        passed = normed
    if seed is not None:
        passed = tl.where(_kept(seed, rows, p, BLOCK), passed * boost, 0.0)
    result = passed * gates
    if upstream is not None:
        store_rows(grad_gate, rows * SIZE, valid, features, SIZE, passed * normed)
        drift = tl.sum(result, 1)[:, None] + normed * tl.sum(result * normed, 1)[:, None]
        result = (result - drift / SIZE) * inverse_std
    store_rows(out, rows * SIZE, valid, features, SIZE, result)


def _launch(
    attended: Tensor, gate: Tensor, seed: Tensor | None, p: float, *buffers: Tensor | None
) -> None:
    count, size = attended.shape
    if size > _WIDEST:
        raise ValueError(f"The norm kernel takes rows of up to {_WIDEST} numbers, not {size}.")
    attended, gate = with_dense_rows(attended), with_dense_rows(gate)
    block = block_for(size)
    rows = max(_TILE_ENTRIES // block, 1)
    with on_device(attended, gate):
        if attended.numel():
            norm_gate[(blocks(count, rows),)](
                *(attended, gate, seed, *buffers, attended.stride(0), gate.stride(0), count),
                *(p, 1 / (1 - p) if p < 1 else 0.0),
                SIZE=size,
                BLOCK=block,
                ROWS=rows,
                num_warps=min(max(rows * block // 512, 1), 16),
            )


def _normalise(attended: Tensor, gate: Tensor, seed: Tensor | None, p: float) -> Tensor:
    out = _result(attended, gate)
    _launch(attended, gate, seed, p, None, out, None)
    return out


def _gradients(
    attended: Tensor, gate: Tensor, seed: Tensor | None, p: float, grad: Tensor
) -> tuple[Tensor, Tensor]:
    grads = _empty_gradients(attended, gate)
    _launch(attended, gate, seed, p, grad.contiguous(), *grads)
    return grads


def _result(attended: Tensor, gate: Tensor, *_: Any) -> Tensor:
    return gate.new_empty(gate.shape, dtype=torch.promote_types(attended.dtype, gate.dtype))


def _empty_gradients(attended: Tensor, gate: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return attended.new_empty(gate.shape), gate.new_empty(gate.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.p = inputs[3]


def _backward(gradients: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *gradients(*ctx.saved_tensors, ctx.p, grad), None, None


_forward_op = custom_op("rankline::norm_gate_dropout", _normalise, mutates_args=())
_backward_op = custom_op("rankline::norm_gate_dropout_backward", _gradients, mutates_args=())
_forward_op.register_fake(_result)
_backward_op.register_fake(_empty_gradients)
_forward_op.register_autograd(partial(_backward, _backward_op), setup_context=_remember)
gated_norm = eager_or_registered(_forward_op, _normalise, _remember, partial(_backward, _gradients))
