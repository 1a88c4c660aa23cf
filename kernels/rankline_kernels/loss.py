"""Softmax cross-entropy over a catalogue, or over a pool of negatives that the batch shares."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Logits held at once: about a core's share of cache on a CPU, enough to fill a GPU otherwise.
_CHUNK_LOGITS = {"cpu": 1 << 19}
_LARGE_CHUNK_LOGITS = 1 << 26
_MIN_CHUNK_ROWS = 64


def softmax_loss(
    queries: Tensor,
    item_vectors: Tensor,
    targets: Tensor,
    temperature: float | Tensor,
    negatives: Tensor | None = None,
    log_q: Tensor | None = None,
) -> Tensor:
    """The mean of -log softmax(query · item / temperature - log_q[item]) at each target.

    `queries` is [T, size], `item_vectors` [V, size] and `targets` [T]. Each target competes with
    every other item, or with those entries of `negatives` [S] that are not the target itself.
    `log_q` [V] corrects targets and negatives alike. A tensor `temperature` gets a gradient.
    """
    if isinstance(temperature, Tensor):
        queries, temperature = queries / temperature, 1.0
    positives = (queries.float() * item_vectors.index_select(0, targets)).sum(1) / temperature
    pool, pool_log_q = item_vectors, log_q
    if log_q is not None:
        positives = positives - log_q[targets]
    if negatives is not None:
        pool = item_vectors.index_select(0, negatives)
        pool_log_q = None if log_q is None else log_q[negatives]
    total = _ChunkedLoss.apply(
        queries.float(), pool.float(), positives, targets, negatives, pool_log_q, 1 / temperature
    )
    return total / max(len(queries), 1)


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
        scale: float,
    ) -> Tensor:
        budget = _CHUNK_LOGITS.get(queries.device.type, _LARGE_CHUNK_LOGITS)
        step = max(budget // len(pool), _MIN_CHUNK_ROWS)
        learning = any(ctx.needs_input_grad)
        scaled = queries * scale
        columns = pool.T.contiguous()
        losses = torch.empty_like(positives)
        grad_queries, grad_columns = torch.empty_like(scaled), torch.zeros_like(columns)
        lowest = torch.finfo(queries.dtype).min
        with torch.autocast(queries.device.type, enabled=False):
            for start in range(0, len(queries), step):
                rows = slice(start, start + step)
                logits = scaled[rows] @ columns
                if log_q is not None:
                    logits -= log_q
                if pool_ids is None:
                    logits.scatter_(1, targets[rows, None], lowest)
                else:
                    logits.masked_fill_(targets[rows, None] == pool_ids, lowest)
                positive = positives[rows, None]
                peak = torch.maximum(logits.amax(1, keepdim=True), positive)
                weights = logits.sub_(peak).exp_()
                total = weights.sum(1, keepdim=True) + (positive - peak).exp()
                losses[rows] = (total.log() + (peak - positive))[:, 0]
                if learning:
                    grad_queries[rows] = (weights @ pool) * (scale / total)
                    grad_columns.addmm_((scaled[rows] / total).T, weights)
        ctx.save_for_backward(grad_queries, grad_columns.T, torch.expm1(-losses))
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (*(saved * grad for saved in ctx.saved_tensors), None, None, None, None)
