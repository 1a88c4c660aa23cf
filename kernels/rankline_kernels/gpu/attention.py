"""The attention operator. Sequence i is the `lengths[i]` tokens from `starts[i]` on."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ..layout import TIME_BUCKETS, time_buckets
from .attention_kernels import COPIES, LANES, attention_backward, attention_forward
from .launch import (
    KEEPS_TENSORS,
    Tile,
    announce_atomics,
    block_for,
    blocks,
    dot_precision,
    on_device,
    packed,
    tuned,
)

_LARGEST_HEAD = 256
_SHORT = 256
_TUNING_KEY = "length_class KEY VALUE PRECISION"


def _forward_tiles(row_bytes: int) -> tuple[Tile, ...]:
    if row_bytes <= 256:
        return Tile(64, 32, 4, 2), Tile(64, 64, 4, 1), Tile(32, 32, 4, 1)
    return (Tile(32, 16, 4, 1),)


def _backward_tiles(row_bytes: int) -> tuple[Tile, ...]:
    if row_bytes <= 256:
        return Tile(32, 64, 4, 1), Tile(16, 64, 4, 1), Tile(32, 32, 4, 1)
    return (Tile(16, 16, 4, 1),)


@cache
def bucket_edges(device: torch.device) -> Tensor:
    """The smallest gap in each bucket, found by bisection so that it is the twin's to the unit."""
    buckets = torch.arange(TIME_BUCKETS, device="cpu")
    below, edges = torch.full_like(buckets, -1), torch.full_like(buckets, (1 << 60) - 1)
    for _ in range(60):
        middle = (below + edges) // 2
        reached = time_buckets(middle) >= buckets
        below, edges = torch.where(reached, below, middle), torch.where(reached, middle, edges)
    return edges.to(device)


def _arguments(
    vectors: tuple[Tensor, ...], tables: tuple[Tensor | None, ...], longest: int, scale: float
) -> tuple[tuple[Tensor | None, ...], dict[str, Any], int]:
    """What both kernels take by position and by name, and the bytes in a row of a tile."""
    q, k, v = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in vectors)
    heads, key, value = q.shape[1], q.shape[2], v.shape[2]
    if max(key, value) > _LARGEST_HEAD:
        raise ValueError(
            f"The attention kernel takes heads of up to {_LARGEST_HEAD} numbers, not "
            f"{max(key, value)}. Use more heads, or "
            'rankline_kernels.force_implementation("pytorch").'
        )
    position_bias = tables[-2]
    assert position_bias is not None
    named = {
        "q_stride": q.stride(0),
        "k_stride": k.stride(0),
        "v_stride": v.stride(0),
        "scale": scale,
        "positions": position_bias.shape[0],
        "longest": longest,
        "length_class": int(longest > _SHORT),
        "HEADS": heads,
        "KEY": key,
        "VALUE": value,
        "KEY_BLOCK": block_for(key),
        "VALUE_BLOCK": block_for(value),
        "PRECISION": dot_precision(q.dtype),
    }
    inputs = (q, k, v, *map(packed, tables), bucket_edges(q.device))
    return inputs, named, block_for(max(key, value)) * q.element_size()


@custom_op("rankline::hstu_attention", mutates_args=(), tags=KEEPS_TENSORS)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    lengths: Tensor,
    num_targets: Tensor | None,
    times: Tensor | None,
    query_times: Tensor | None,
    position_bias: Tensor,
    time_bias: Tensor | None,
    longest: int,
    scale: float,
) -> Tensor:
    tables = (starts, lengths, num_targets, times, query_times, position_bias, time_bias)
    inputs, named, row_bytes = _arguments((q, k, v), tables, longest, scale)
    out = v.new_zeros(v.shape)
    programs = lengths.shape[0] * q.shape[1]
    with on_device(q, k, v, *tables):
        if out.numel():
            kernel = tuned(attention_forward, _forward_tiles(row_bytes), _TUNING_KEY)
            kernel[lambda tile: (programs, blocks(longest, tile["ROWS"]))](*inputs, out, **named)
    return out


@custom_op("rankline::hstu_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    vectors: list[Tensor],
    tables: list[Tensor | None],
    longest: int,
    scale: float,
    learn_positions: bool,
    learn_times: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    announce_atomics("HSTU attention")
    inputs, named, row_bytes = _arguments(tuple(vectors), tuple(tables), longest, scale)
    q, k, v = vectors
    grad_q = q.new_zeros(q.shape, dtype=torch.float32)
    grad_k, grad_v = k.new_zeros(k.shape), v.new_zeros(v.shape)
    by_distance = grad_q.new_zeros(COPIES.value, longest)
    by_bucket = grad_q.new_zeros(COPIES.value, TIME_BUCKETS, LANES.value)
    sums = {"grad_q": grad_q, "by_distance": by_distance, "by_bucket": by_bucket}
    if not learn_positions:
        del sums["by_distance"]
    if not learn_times:
        del sums["by_bucket"]
    lengths = tables[1]
    assert lengths is not None
    programs = lengths.shape[0] * q.shape[1]
    with on_device(grad):
        if grad.numel():
            kernel = tuned(
                attention_backward, _backward_tiles(row_bytes), _TUNING_KEY, " ".join(sums)
            )
            kernel[lambda tile: (programs, blocks(longest, tile["COLUMNS"]))](
                *inputs,
                grad.contiguous(),
                *(grad_q, grad_k, grad_v, sums.get("by_distance"), sums.get("by_bucket")),
                **named,
            )
    grad_positions = _fit(by_distance.sum(0), named["positions"]).mul_(scale)
    return grad_q.to(q.dtype), grad_k, grad_v, grad_positions, by_bucket.sum((0, 2)).mul_(scale)


def _fit(by_distance: Tensor, positions: int) -> Tensor:
    """Distances beyond the table share its last entry."""
    spare = positions - by_distance.shape[0]
    if spare < 0:
        return torch.cat((by_distance[: positions - 1], by_distance[positions - 1 :].sum()[None]))
    return torch.nn.functional.pad(by_distance, (0, spare)) if spare else by_distance


@attend.register_fake
def _attend_shape(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


@_gradients.register_fake
def _gradient_shapes(
    grad: Tensor, vectors: list[Tensor], tables: list[Tensor], *_: Any
) -> tuple[Tensor, ...]:
    biases = (tables[-2].new_empty(size) for size in (tables[-2].shape[0], TIME_BUCKETS))
    return *(x.new_empty(x.shape) for x in vectors), *biases


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.longest, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved, learning = list(ctx.saved_tensors), ctx.needs_input_grad[8:10]
    *vectors, positions, times = _gradients(
        grad, saved[:3], saved[3:], ctx.longest, ctx.scale, *learning
    )
    biases = (positions if learning[0] else None, times if learning[1] else None)
    return *vectors, *[None] * 5, *biases, None, None


attend.register_autograd(_backward, setup_context=_remember)
