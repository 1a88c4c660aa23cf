"""The embedding operators. Feature f reads `tables[table_of[f]]`, and no table is listed twice."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import custom_op

from ..adagrad import RowwiseAdagrad
from ..checks import require
from .direct import dispatcher_needed
from .embedding_kernels import finish_rows, pool_bags, sum_spills
from .launch import KEEPS_TENSORS, block_for, blocks, on_device, packed

_WIDEST = 1024
_TILE_ENTRIES = 2048
_RUN_TILE = 16
_RUN_ENTRIES_PER_WARP = 1024


def _directory(tables: list[Tensor], table_of: list[int], squares: list[Tensor]) -> dict[str, Any]:
    if not all(table.is_contiguous() for table in tables):
        raise ValueError("The embedding kernel needs contiguous tables. Call .contiguous() once.")
    rows = tuple(table.shape[0] for table in tables)
    starts = _distances(tables)
    columns = (starts, rows, _distances(squares) or (0,) * len(tables))
    return {
        "directory": _upload(columns, tuple(table_of), tables[0].device),
        "FEATURES": len(table_of),
        "ALIGNED": all(start % 8 == 0 for start in starts),
    }


def _distances(tensors: list[Tensor]) -> tuple[int, ...]:
    first, entry = (tensors[0].data_ptr(), tensors[0].element_size()) if tensors else (0, 1)
    return tuple([(tensor.data_ptr() - first) // entry for tensor in tensors])


@lru_cache(maxsize=1024)
def _upload(
    columns: tuple[tuple[int, ...], ...], table_of: tuple[int, ...], device: torch.device
) -> Tensor:
    """Cached by content, because copying it to the GPU would stall every step."""
    starts, rows, squares = columns
    entries = list(zip(starts, rows, accumulate(rows, initial=0), squares, strict=False))
    return torch.tensor([entries[table] for table in table_of], device=device)


def _pool(
    tables: list[Tensor],
    table_of: list[int],
    ids: Tensor,
    offsets: Tensor | None,
    mean: bool,
    padding: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bags; the key and the bag of each id; and for a mean, each bag's weight."""
    results = out, *_ = _results(tables, table_of, ids, offsets, mean, padding)
    batch, features, size = out.shape
    if size > _WIDEST:
        raise ValueError(f"The embedding kernel takes rows of up to {_WIDEST} numbers, not {size}.")
    block = block_for(size)
    rows = _TILE_ENTRIES // block
    sound = out.new_ones((), dtype=torch.int32)
    with on_device(*tables, ids, offsets):
        if out.numel():
            pool_bags[(blocks(batch * features, rows),)](
                tables[0],
                ids=ids.contiguous(),
                offsets=packed(offsets),
                **dict(zip(("out", "keys", "owners", "weights"), results, strict=True)),
                sound=sound,
                batch=batch,
                bag_length=ids.shape[2] if ids.dim() == 3 else 1,
                padding=padding,
                POOLED=ids.dim() != 2,
                MEAN=mean,
                SIZE=size,
                BLOCK=block,
                ROWS=rows,
                **_directory(tables, table_of, []),
            )
    require(sound, "An id lies outside its embedding table.")
    return results


def _results(
    tables: list[Tensor],
    table_of: list[int],
    ids: Tensor,
    offsets: Tensor | None,
    mean: bool,
    padding: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    features = len(table_of)
    batch = ids.shape[0] if offsets is None else (offsets.shape[0] - 1) // features
    # Narrow keys sort twice as fast.
    narrow = sum(table.shape[0] for table in tables) < 1 << 31
    return (
        tables[0].new_empty(batch, features, tables[0].shape[1]),
        ids.new_empty(ids.numel(), dtype=torch.int32 if narrow else torch.int64),
        ids.new_empty(ids.numel(), dtype=torch.int64),
        ids.new_empty(batch * features if mean else 0, dtype=torch.float32),
    )


def _total_by_row(upstream: Tensor, trace: list[Tensor], **finish: Any) -> None:
    """Never autotuned: a trial would update the tables again."""
    keys, owners, weights = trace
    count, size = keys.shape[0], upstream.shape[2]
    if not count or not size:
        return
    keys, order = torch.sort(keys, stable=True)
    grid, block = (blocks(count, _RUN_TILE),), block_for(size)
    spills = weights.new_empty(grid[0], size)
    weighted = weights if weights.numel() else None
    shared = (upstream.contiguous(), keys, order, owners, weighted, spills, count)
    warps = min(max(_RUN_TILE * block // _RUN_ENTRIES_PER_WARP, 1), 16)
    constants = {"SIZE": size, "BLOCK": block, "ROWS": _RUN_TILE, "num_warps": warps}
    with on_device(upstream):
        sum_spills[grid](*shared, **constants)
        finish_rows[grid](*shared, **finish, **constants)


@custom_op("rankline::embedding_bag_backward", mutates_args=())
def _gradient(upstream: Tensor, trace: list[Tensor], rows: int) -> Tensor:
    """The dense gradients of all tables, one under another."""
    grad = upstream.new_zeros(rows, upstream.shape[2])
    unused = dict.fromkeys(("directory", "first_squares", "rate", "epsilon", "FEATURES", "ALIGNED"))
    _total_by_row(upstream, trace, destination=grad, **unused)
    return grad


def _update(
    upstream: Tensor,
    trace: list[Tensor],
    tables: list[Tensor],
    table_of: list[int],
    squares: list[Tensor],
    rate: float,
    epsilon: float,
) -> None:
    _total_by_row(
        upstream,
        trace,
        destination=tables[0],
        first_squares=squares[0],
        rate=rate,
        epsilon=epsilon,
        **_directory(tables, table_of, squares),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.rows = [table.shape[0] for table in inputs[0]]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Any, ...]:
    grads = _gradient(upstream, list(ctx.saved_tensors), sum(ctx.rows)).split(ctx.rows)
    return list(grads), *[None] * 5


look_up = custom_op("rankline::embedding_bag", _pool, mutates_args=(), tags=KEEPS_TENSORS)
_update_op = custom_op(
    "rankline::embedding_bag_adagrad", _update, mutates_args=("tables", "squares")
)
look_up.register_fake(_results)
_gradient.register_fake(lambda upstream, trace, rows: upstream.new_empty(rows, upstream.shape[2]))
look_up.register_autograd(_backward, setup_context=_remember)


class LearningLookUp(torch.autograd.Function):
    """`look_up`, whose backward pass is the optimiser's step. `anchor` makes autograd call it."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, optimizer: RowwiseAdagrad, arguments: tuple[Any, ...]
    ) -> Tensor:
        out, *trace = (look_up if dispatcher_needed() else _pool)(*arguments)
        ctx.optimizer, (ctx.tables, ctx.table_of) = optimizer, arguments[:2]
        ctx.squares = [optimizer.squares_of(table) for table in ctx.tables]
        ctx.save_for_backward(*trace)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        trace, rule = list(ctx.saved_tensors), ctx.optimizer
        update = _update_op if dispatcher_needed() else _update
        update(upstream, trace, ctx.tables, ctx.table_of, ctx.squares, rule.lr, rule.eps)
        torch.autograd.graph.increment_version(ctx.tables)
        return None, None, None
