"""Bags of rows from many embedding tables in one call, with an optional fused update."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ..adagrad import RowwiseAdagrad, update_twin
from ..checks import check_integers, require
from ..dispatch import exporting, uses_triton


def embedding_bag(
    tables: Tensor | Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: Literal["sum", "mean"] = "sum",
    padding_idx: int | None = None,
    optimizer: RowwiseAdagrad | None = None,
) -> Tensor:
    """Look up every feature of every sample, giving [batch, features, size].

    `tables` is one [rows, size] table for all features, or one for each; a table may recur.
    `ids` is [batch, features], or [batch, features, bag], or flat with `offsets`
    [features · batch + 1] that list all bags of the first feature, then those of the second.
    Row `padding_idx` is never trained, and bags leave it out. With `optimizer`, the backward pass
    updates the tables in place and gives them no gradient.
    """
    if isinstance(tables, Tensor):
        shared = offsets is None and ids.dim() > 1 and not exporting()
        tables = [tables] * (ids.shape[1] if shared else 1)
    distinct: list[Tensor] = []
    table_of = [_place_of(table, distinct) for table in tables]
    if not exporting():
        _check(distinct, len(table_of), ids, offsets, mode, padding_idx)
    elif offsets is not None:
        raise ValueError("Bags given by offsets cannot be exported. Pad them to one length.")
    arguments = (distinct, table_of, ids, offsets, mode == "mean", padding_idx)
    if optimizer is not None and torch.is_grad_enabled() and not exporting():
        if torch.compiler.is_compiling():
            # A graph cannot hold a change to its parameters during the backward pass.
            return torch.compiler.disable(_look_up)(*arguments, optimizer)
        return _look_up(*arguments, optimizer)
    return _look_up(*arguments, None)


def _place_of(table: Tensor, distinct: list[Tensor]) -> int:
    for place, other in enumerate(distinct):
        if other is table:
            return place
    distinct.append(table)
    return len(distinct) - 1


def _check(
    tables: list[Tensor],
    features: int,
    ids: Tensor,
    offsets: Tensor | None,
    mode: str,
    padding_idx: int | None,
) -> None:
    if mode not in ("sum", "mean"):
        raise ValueError(f'The mode is "sum" or "mean", not {mode!r}.')
    if not tables or tables[0].dim() != 2:
        raise ValueError("Give at least one feature, and tables of shape [rows, size].")
    kind = (tables[0].shape[1:], tables[0].dtype)
    for table in tables:
        if (table.shape[1:], table.dtype) != kind:
            raise ValueError("Tables in one call must share a size and a dtype. Make two calls.")
        if padding_idx is not None and not 0 <= padding_idx < table.shape[0]:
            raise ValueError(f"padding_idx {padding_idx} is not a row of every table.")
    check_integers("ids", ids)
    if offsets is None:
        if ids.dim() not in (2, 3) or ids.shape[1] != features:
            raise ValueError(
                f"ids must be [batch, {features}] or [batch, {features}, bag], "
                f"not {list(ids.shape)}."
            )
        return
    check_integers("offsets", offsets)
    flat = ids.dim() == 1 and offsets.dim() == 1 and offsets.shape[0] > 0
    if not flat or (offsets.shape[0] - 1) % features:
        raise ValueError(f"offsets needs flat ids, and {features} · batch + 1 entries.")
    sound = (offsets[0] == 0) & (offsets[-1] == ids.shape[0]) & (offsets.diff() >= 0).all()
    require(sound, "The offsets must rise from 0 to len(ids).")


def _look_up(
    tables: list[Tensor],
    table_of: list[int],
    ids: Tensor,
    offsets: Tensor | None,
    mean: bool,
    padding_idx: int | None,
    optimizer: RowwiseAdagrad | None,
) -> Tensor:
    if uses_triton("embedding", tables[0]):
        from ..gpu.embedding import LearningLookUp, look_up

        shape = (-1, len(table_of), tables[0].shape[1])
        if len(tables) == 1 and offsets is None:
            # As one feature, so that a new number of columns does not compile a new kernel.
            ids, table_of = ids.flatten(0, 1).unsqueeze(1), [0]
        padding = -1 if padding_idx is None else padding_idx
        arguments = (tables, table_of, ids, offsets, mean, padding)
        if optimizer is None:
            return look_up(*arguments)[0].view(shape)
        anchor = tables[0].new_empty(0).requires_grad_()
        bags = LearningLookUp.apply(anchor, optimizer, arguments)
        return bags if bags.shape[1] == shape[1] else bags.view(shape)

    sparse = optimizer is not None
    if optimizer is not None:
        tables = [_learning_twin(table, optimizer) for table in tables]
    if len(tables) == 1 and offsets is None:
        return _bags_twin(tables[0], ids, None, mean, padding_idx, sparse)
    parts = zip(table_of, _by_feature(ids, offsets, len(table_of)), strict=True)
    bags = [_bags_twin(tables[table], *part, mean, padding_idx, sparse) for table, part in parts]
    return torch.cat(bags, dim=1)


def _learning_twin(table: Tensor, optimizer: RowwiseAdagrad) -> Tensor:
    """A stand-in for `table` that hands its sparse gradient to the optimiser."""
    optimizer.squares_of(table)
    stand_in = table.data.requires_grad_()
    stand_in.register_hook(partial(update_twin, optimizer, table))
    return stand_in


def _by_feature(
    ids: Tensor, offsets: Tensor | None, features: int
) -> list[tuple[Tensor, Tensor | None]]:
    if offsets is None:
        return [(ids[:, feature : feature + 1], None) for feature in range(features)]
    batch = (offsets.shape[0] - 1) // features
    ends = offsets[torch.arange(features + 1, device=offsets.device) * batch].tolist()
    return [
        (ids[ends[f] : ends[f + 1]], offsets[f * batch : (f + 1) * batch] - ends[f])
        for f in range(features)
    ]


def _bags_twin(
    table: Tensor,
    ids: Tensor,
    starts: Tensor | None,
    mean: bool,
    padding_idx: int | None,
    sparse: bool,
) -> Tensor:
    if ids.dim() == 2:
        return functional.embedding(ids, table, padding_idx, sparse=sparse)
    if exporting():
        # ONNX would turn EmbeddingBag into a loop.
        counted = (ids != (-1 if padding_idx is None else padding_idx)).to(table.dtype)[..., None]
        total = (functional.embedding(ids, table) * counted).sum(2)
        return total / counted.sum(2).clamp(min=1) if mean else total
    shape = (ids.shape[0], ids.shape[1]) if starts is None else (starts.shape[0], 1)
    if starts is None:
        starts = torch.arange(shape[0] * shape[1], device=ids.device) * ids.shape[2]
    bags = functional.embedding_bag(
        ids.flatten(),
        table,
        starts.to(ids.dtype),
        mode="mean" if mean else "sum",
        sparse=sparse,
        padding_idx=padding_idx,
    )
    return bags.view(*shape, table.shape[1])
