"""Softmax cross-entropy over a catalogue, or over a pool of negatives that the batch shares."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ..checks import between, check_integers, product_dtype, require
from ..dispatch import eager_on_cpu, uses_triton

# Logits held at once: what stays in cache on a CPU, enough to fill a GPU otherwise.
_CHUNK_LOGITS = {"cpu": 1 << 20}
_LARGE_CHUNK_LOGITS = 1 << 26
_MIN_CHUNK_ROWS = 64
_SAFE_EXPONENT = 48
_LOG2_E = math.log2(math.e)


def softmax_loss(
    queries: Tensor,
    item_vectors: Tensor,
    targets: Tensor,
    temperature: float | Tensor,
    negatives: Tensor | None = None,
    log_q: Tensor | None = None,
    excluded: Tensor | None = None,
) -> Tensor:
    """The mean of -log softmax(query · item / temperature - log_q[item]) at each target.

    `queries` is [T, size], `item_vectors` [V, size] and `targets` [T]. Each target competes with
    every other item, or with those entries of `negatives` [S] that are not the target itself.
    `log_q` [V] corrects targets and negatives alike. A tensor `temperature` gets a gradient.
    Without `negatives`, `excluded` [2, N] pairs queries, in rising order, with items that are not
    to compete for them.
    """
    _check(queries, item_vectors, targets, temperature, negatives, log_q)
    if excluded is not None:
        _check_excluded(excluded, len(queries), len(item_vectors), negatives)
    if isinstance(temperature, Tensor):
        queries, temperature = queries.float() / temperature, 1.0
    if log_q is not None:
        log_q = log_q.detach().float()
    if uses_triton("loss", queries):
        from ..gpu.loss import bitmap, mean_loss

        require(between(targets, 0, item_vectors.shape[0] - 1), "A target is not a known item.")
        dtype = product_dtype(queries, item_vectors)
        learning = torch.is_grad_enabled() and (queries.requires_grad or item_vectors.requires_grad)
        bits = None if excluded is None else bitmap(excluded, len(queries), len(item_vectors))
        inputs = (queries, item_vectors, targets, negatives, log_q, bits)
        return mean_loss(*inputs, 1 / temperature, dtype, learning)[0]
    targets = targets.long()
    positives = (queries.float() * item_vectors.index_select(0, targets)).sum(1) / temperature
    pool, pool_log_q = item_vectors, log_q
    if log_q is not None:
        positives = positives - log_q[targets]
    if negatives is not None:
        pool = item_vectors.index_select(0, negatives)
        pool_log_q = None if log_q is None else log_q[negatives]
    parts = positives, targets, negatives, pool_log_q, excluded, 1 / temperature
    total = _ChunkedLoss.apply(queries.float(), pool.float(), *parts)
    return total / max(len(queries), 1)


def _check(
    queries: Tensor,
    item_vectors: Tensor,
    targets: Tensor,
    temperature: float | Tensor,
    negatives: Tensor | None,
    log_q: Tensor | None,
) -> None:
    if queries.dim() != 2 or item_vectors.shape[1:] != queries.shape[1:]:
        raise ValueError(
            f"Queries and items must be [T, size] and [V, size], not {list(queries.shape)} and "
            f"{list(item_vectors.shape)}."
        )
    if not 0 < item_vectors.shape[0] < 1 << 31:
        raise ValueError(f"The loss takes 1 to 2^31 - 1 items, not {item_vectors.shape[0]}.")
    check_integers("targets", targets)
    if targets.shape != queries.shape[:1]:
        raise ValueError(f"Give one target for each of {queries.shape[0]} queries.")
    if negatives is not None:
        check_integers("negatives", negatives)
        if negatives.dim() != 1 or negatives.shape[0] == 0:
            raise ValueError("Give negatives as one row of at least one item, for all queries.")
    if log_q is not None and log_q.shape != item_vectors.shape[:1]:
        raise ValueError(f"log_q needs one entry for each of {item_vectors.shape[0]} items.")
    if not isinstance(temperature, Tensor) and not temperature > 0:
        raise ValueError(f"The temperature must be positive, not {temperature}.")


def _check_excluded(excluded: Tensor, count: int, items: int, negatives: Tensor | None) -> None:
    check_integers("excluded", excluded)
    if negatives is not None or excluded.dim() != 2 or len(excluded) != 2:
        raise ValueError("Give excluded as two rows, of queries and of items, and no negatives.")
    rising = (excluded[0, 1:] >= excluded[0, :-1]).all()
    known = between(excluded[0], 0, count - 1) & between(excluded[1], 0, items - 1)
    require(rising & known, "excluded must pair queries, in rising order, with known items.")


def _cannot_overflow(
    queries: Tensor, pool: Tensor, positives: Tensor, log_q: Tensor | None
) -> bool:
    """Cosine logits are small enough to skip finding and subtracting each row's largest."""
    if not (len(queries) and eager_on_cpu(queries)):
        return False
    largest = queries.norm(dim=1).max() * pool.norm(dim=1).max()
    if log_q is not None:
        largest = largest + log_q.abs().max() * _LOG2_E
    return bool(torch.maximum(largest, positives.abs().max()) < _SAFE_EXPONENT)


class _ChunkedLoss(torch.autograd.Function):
    """The summed loss. Gradients are taken while a chunk's probabilities are still in cache."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        pool: Tensor,
        positives: Tensor,
        targets: Tensor,
        pool_ids: Tensor | None,
        log_q: Tensor | None,
        excluded: Tensor | None,
        scale: float,
    ) -> Tensor:
        budget = _CHUNK_LOGITS.get(queries.device.type, _LARGE_CHUNK_LOGITS)
        dtype = product_dtype(queries, pool)
        budget = budget * queries.itemsize // dtype.itemsize
        step = max(budget // len(pool) // _MIN_CHUNK_ROWS, 1) * _MIN_CHUNK_ROWS
        learning = any(ctx.needs_input_grad)
        count = len(queries)
        if dtype != queries.dtype:
            # oneDNN compiles a product anew for each shape.
            spare = -count % _MIN_CHUNK_ROWS
            queries = functional.pad(queries, (0, 0, 0, spare))
            positives, targets = (functional.pad(row, (0, spare)) for row in (positives, targets))
        # In base 2, since exp2 takes half the time of exp on a CPU.
        scaled, positives = queries * (scale * _LOG2_E), positives * _LOG2_E
        bounded = _cannot_overflow(scaled, pool, positives, log_q)
        losses = torch.empty_like(positives)
        grad_queries, grad_pool = torch.empty_like(scaled), torch.zeros_like(pool)
        pool, scaled, lowest = pool.to(dtype), scaled.to(dtype), torch.finfo(dtype).min
        columns = pool.T.contiguous()
        with torch.autocast(queries.device.type, enabled=False):
            for start in range(0, len(queries), step):
                rows = slice(start, start + step)
                # Items by queries: a CPU runs the products faster this way round.
                logits, positive = pool @ scaled[rows].T, positives[rows]
                if log_q is not None:
                    logits.sub_(log_q[:, None], alpha=_LOG2_E)
                if pool_ids is None:
                    logits[targets[rows], torch.arange(len(positive), device=pool.device)] = lowest
                else:
                    logits.masked_fill_(pool_ids[:, None] == targets[rows], lowest)
                if excluded is not None:
                    ends = excluded.new_tensor((start, start + step))
                    asking, items = excluded[:, slice(*torch.searchsorted(excluded[0], ends))]
                    places = (asking - start).long().add_(items, alpha=len(positive))
                    logits.view(-1).index_fill_(0, places, lowest)
                if not bounded:
                    peak = torch.maximum(logits.amax(0), positive)
                    logits, positive = logits.sub_(peak), positive - peak
                weights = logits.exp2_()
                total = weights.sum(0).float() + positive.exp2()
                losses[rows] = (total.log2() - positive) / _LOG2_E
                if learning:
                    share = (scale / total)[:, None]
                    grad_queries[rows] = (columns @ weights).T * share
                    grad_pool += weights @ (queries[rows] * share).to(dtype)
        ctx.save_for_backward(grad_queries[:count], grad_pool, torch.expm1(-losses[:count]))
        return losses[:count].sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (*(saved * grad for saved in ctx.saved_tensors), *[None] * 5)
