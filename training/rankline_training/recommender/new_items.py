"""Gives trained models embeddings for items that they have not met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rankline_contract.base.tensor_calls import RANK, RETRIEVE

from ..fit.progress import Say
from ..reading import AttributeTable
from .data.attributes import encode_attributes
from .data.text_vectors import rarity_of, tf_idf
from .models.encoder import NewItems

_WORDS = 128
_RIDGE = 1.0
_MOST_STEPS, _CLOSE_ENOUGH = 100, 1e-8


@torch.no_grad()
def grow(
    models: dict[str, Any], ids: list[str], codes: Tensor, table: AttributeTable | None, say: Say
) -> None:
    """`table` has a row for each known item, then for the new `ids`.

    No item is refused: one odd arrival must not stop a nightly export.
    """

    def estimate(rows: Tensor) -> Tensor:
        estimator = table and Estimator(table, len(rows))
        if not estimator or not estimator.described.any():
            new.warn_of_undescribed(len(ids))
            return rows.mean(0).expand(len(ids), -1)
        new.warn_of_undescribed(estimator.unlike_any)
        return estimator(rows)

    new = NewItems(ids, codes, table, estimate, say)
    for model in models.values():
        model.eval().add_items(new)
        model.grew_to(items=model.arguments.get("items", 0) + len(ids))
    if RANK in models:
        models[RANK].take_vectors(models[RETRIEVE].item_vectors()[-len(ids) :])


def grown_text_vectors(vectors: np.ndarray, table: AttributeTable) -> np.ndarray:
    """With a row for each further item of `table`. Known items keep theirs, and their scores."""
    estimates = Estimator(table, len(vectors))(torch.tensor(vectors))
    return np.concatenate((vectors, functional.normalize(estimates, dim=1).numpy()))


class Estimator:
    """Ridge regression from TF-IDF of words, categories and buckets of numbers.

    The first `known` rows of `table` are the model's items, and the rest are new.
    """

    def __init__(self, table: AttributeTable, known: int) -> None:
        attributes = encode_attributes(table, table.ids, words=_WORDS)
        old, new = attributes.codes[:known], attributes.codes[known:]
        self.described = old.any(1)
        rarity = rarity_of(old, attributes.size)
        self.unlike_any = int((~rarity[new].any(1)).sum())
        """New items that share nothing with a known one, and get the average embedding."""
        self._old, self._new = tf_idf(old[self.described], rarity), tf_idf(new, rarity)

    @torch.no_grad()
    def __call__(self, rows: Tensor) -> Tensor:
        targets = rows[torch.from_numpy(self.described)].double()
        mean, across = targets.mean(0), self._old.t().coalesce()
        weights = _solve(lambda x: across @ (self._old @ x) + _RIDGE * x, across @ (targets - mean))
        return (mean + self._new @ weights).float()


def _solve(multiply: Callable[[Tensor], Tensor], right: Tensor) -> Tensor:
    """Conjugate gradients for each column, so that cost follows the number of attribute values."""
    solution, residual, direction = torch.zeros_like(right), right, right
    error = first_error = residual.square().sum(0)
    for _ in range(_MOST_STEPS):
        if (error <= _CLOSE_ENOUGH * first_error).all():
            break
        product = multiply(direction)
        step = (error / (direction * product).sum(0)).nan_to_num(0, 0, 0)
        solution, residual = solution + step * direction, residual - step * product
        previous, error = error, residual.square().sum(0)
        direction = residual + (error / previous).nan_to_num(0, 0, 0) * direction
    return solution
