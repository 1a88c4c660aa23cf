"""The softmax loss operator. It multiplies in `dtype`, and gives gradients in the inputs' types."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op
from torch.nn import functional

from .launch import (
    Tile,
    announce_atomics,
    block_for,
    blocks,
    dot_precision,
    on_device,
    packed,
    tuned,
    with_dense_rows,
)
from .loss_kernels import merge_shares, pool_gradient, sweep_pool, target_gradient

_WIDEST_ROW_BYTES = 512
_TYPICAL_TILE = 128
_ALIGNMENT = 16
_TUNING_KEY = "SIZE PRECISION"


def _sweep_tiles(row_bytes: int, dtype: torch.dtype) -> tuple[Tile, ...]:
    if dtype == torch.float32:
        return Tile(64, 32, 4, 2), Tile(32, 32, 4, 1)
    if row_bytes <= 256:
        return Tile(128, 64, 8, 3), Tile(128, 128, 8, 2), Tile(64, 64, 4, 3)
    return Tile(128, 64, 8, 2), Tile(64, 32, 4, 2)


def _gradient_tiles(row_bytes: int, dtype: torch.dtype) -> tuple[Tile, ...]:
    tiles = _sweep_tiles(row_bytes, dtype)
    return tuple(tile._replace(rows=tile.columns, columns=tile.rows) for tile in tiles)


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def _shares(owned: int, swept: int, device: torch.device) -> int:
    """Into how many parts to cut the `swept` axis, so that a short `owned` axis fills the GPU."""
    wanted = 2 * _processors(device) // blocks(owned, _TYPICAL_TILE)
    return max(min(wanted, blocks(swept, _TYPICAL_TILE)), 1)


def _operand(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    """Aligned rows can be fetched ahead of their use, which repays a padded copy many times."""
    spare = -vectors.shape[1] % _ALIGNMENT
    return (functional.pad(vectors, (0, spare)) if spare else vectors).to(dtype).contiguous()


def bitmap(pairs: Tensor, count: int, items: int) -> Tensor:
    """A row of bits for each of `count` queries, set at its items."""
    words = blocks(items, 32)
    places = (pairs[0].long() * words * 32 + pairs[1]).sort().values
    # A repeat adds nothing. `unique` would make the host wait for the GPU.
    bits = ((1 << places % 32) * (places != functional.pad(places, (1, 0), value=-1)[:-1])).int()
    return bits.new_zeros(count * words).index_add_(0, places // 32, bits)


def _sweep_arguments(
    queries: Tensor,
    items: Tensor,
    targets: Tensor,
    negatives: Tensor | None,
    log_q: Tensor | None,
    excluded: Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> dict[str, Any]:
    if negatives is not None:
        items = items.index_select(0, negatives)
        log_q = None if log_q is None else log_q.index_select(0, negatives)
    pool = _operand(items, dtype)
    return {
        "queries": _operand(queries, dtype),
        "pool": pool,
        "targets": targets.contiguous(),
        "pool_ids": packed(negatives),
        "log_q": packed(log_q),
        "excluded": excluded,
        "scale": scale,
        "count": queries.shape[0],
        "pool_count": pool.shape[0],
        "SIZE": pool.shape[1],
        "BLOCK": min(block_for(pool.shape[1]), _WIDEST_ROW_BYTES // dtype.itemsize),
        "PRECISION": dot_precision(dtype),
    }


def _by_rows(count: int, size: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and constants of a kernel that holds whole vectors."""
    block = block_for(size)
    rows = max(2048 // block, 1)
    padded = size + -size % _ALIGNMENT
    return (blocks(count, rows),), {"SIZE": size, "PADDED": padded, "BLOCK": block, "ROWS": rows}


@custom_op("rankline::softmax_loss", mutates_args=())
def mean_loss(
    queries: Tensor,
    items: Tensor,
    targets: Tensor,
    negatives: Tensor | None,
    log_q: Tensor | None,
    excluded: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    learning: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and then what `merge_shares` leaves for the backward pass."""
    (count, size), items = queries.shape, with_dense_rows(items)
    results = loss, *saved = _results(queries, learning)
    with on_device(queries, items, targets, negatives, log_q, excluded):
        if not count:
            loss.zero_()
            return results
        sweep = _sweep_arguments(queries, items, targets, negatives, log_q, excluded, scale, dtype)
        shares = _shares(count, sweep["pool_count"], queries.device)
        partial = {
            "peaks": loss.new_empty(shares, count),
            "totals": loss.new_empty(shares, count),
            "mixtures": loss.new_empty(shares, count, sweep["SIZE"]) if learning else None,
        }
        slices = blocks(sweep["SIZE"], sweep["BLOCK"]) if learning else 1
        tiles = _sweep_tiles(sweep["BLOCK"] * dtype.itemsize, dtype)
        kernel = tuned(sweep_pool, tiles, _TUNING_KEY)
        kernel[lambda tile: (blocks(count, tile["ROWS"]), shares, slices)](**sweep, **partial)

        losses = loss.new_empty(count)
        grid, constants = _by_rows(count, size)
        merge_shares[grid](
            *(sweep["queries"], items, sweep["targets"], packed(log_q), *partial.values()),
            *(losses, *saved, items.stride(0), scale, count, shares),
            **constants,
        )
    torch.mean(losses, 0, out=loss)
    return results


def _results(queries: Tensor, learning: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count, size = queries.shape
    loss = queries.new_empty((), dtype=torch.float32)
    # Half of float16's range is lost if a tiny gradient is rounded before the loss scale meets it.
    kept = torch.bfloat16 if queries.dtype == torch.bfloat16 else torch.float32
    directions = queries.new_empty((count if learning else 0, size), dtype=kept)
    return loss, loss.new_empty(count), loss.new_empty(count), directions


@custom_op("rankline::softmax_loss_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    saved: list[Tensor],
    negatives: Tensor | None,
    log_q: Tensor | None,
    excluded: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    learn_items: bool,
) -> tuple[Tensor, Tensor]:
    queries, items, targets, normalisers, misses, directions = saved
    count, size = queries.shape
    grad_queries = queries.new_empty(count, size)
    grad_items = grad.new_zeros(items.shape[0] if learn_items else 0, size)
    if not count:
        return grad_queries, grad_items.to(items.dtype)
    with on_device(grad):
        sweep = _sweep_arguments(queries, items, targets, negatives, log_q, excluded, scale, dtype)
        if learn_items:
            announce_atomics("the softmax loss")
            _add_pool_gradient(sweep, normalisers, grad, grad_items)
        grid, constants = _by_rows(count, size)
        target_gradient[grid](
            *(sweep["queries"], sweep["targets"], misses, directions, grad, grad_queries),
            *(grad_items if learn_items else None, scale, count),
            **constants,
        )
    del sweep
    return grad_queries, grad_items.to(items.dtype)


def _add_pool_gradient(
    sweep: dict[str, Any], normalisers: Tensor, grad: Tensor, grad_items: Tensor
) -> None:
    pool = sweep["pool"]
    shares = _shares(pool.shape[0], sweep["count"], pool.device)
    slices = blocks(sweep["SIZE"], sweep["BLOCK"])
    tiles = _gradient_tiles(sweep["BLOCK"] * pool.element_size(), pool.dtype)
    kernel = tuned(pool_gradient, tiles, _TUNING_KEY, sums="grad_items")
    kernel[lambda tile: (blocks(pool.shape[0], tile["COLUMNS"]), shares, slices)](
        **sweep,
        normalisers=normalisers,
        grad=grad,
        grad_items=grad_items,
        ITEM_SIZE=grad_items.shape[1],
    )


@mean_loss.register_fake
def _loss_shapes(queries: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return _results(queries, learning=others[-1])


@_gradients.register_fake
def _gradient_shapes(grad: Tensor, saved: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    queries, items = saved[:2]
    rows = items.shape[0] if others[-1] else 0
    return queries.new_empty(queries.shape), items.new_empty(rows, items.shape[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    queries, items, targets, negatives, log_q, excluded, ctx.scale, ctx.dtype, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(queries, items, targets, *output[1:], negatives, log_q, excluded)


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    *saved, negatives, log_q, excluded = ctx.saved_tensors
    learn_items = ctx.needs_input_grad[1]
    queries, items = _gradients(
        grad, saved, negatives, log_q, excluded, ctx.scale, ctx.dtype, learn_items
    )
    return queries, items if learn_items else None, *[None] * 7


mean_loss.register_autograd(_backward, setup_context=_remember)
