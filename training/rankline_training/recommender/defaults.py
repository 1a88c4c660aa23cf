"""Fills in the settings that a recipe leaves to the data. Their docstrings give the rules."""

from __future__ import annotations

import numpy as np
import torch

from rankline_contract.recommender.features import FEATURES
from rankline_contract.recommender.settings import Gaps, Settings

from ..config.base import filled
from ..fit.devices import has_bfloat16
from ..fit.distributed import ranks
from ..reading.strays import span
from .config import Loss, Recipe, Retrieval
from .data.dataset import Dataset
from .data.part import Part

_LEAST_REPEAT_RATE = 0.02
_LARGE_BASKET = 4
_TRENDING_PART = 4
_SPARSE_EVENTS_PER_ITEM = 12
_COSTLY_EVENTS = 50_000
_LARGEST_BATCH = {"cpu": 2048, "cuda": 4096}
_FULL_SOFTMAX_ITEMS = {"cpu": 20_000, "cuda": 500_000}
_NEGATIVES = {"shared": 2048, "in-batch": 1024, "per-position": 128, "full": None}


def adapt(recipe: Recipe, part: Part) -> Recipe:
    """`part` holds the training events alone."""
    data, device = part.sample, ranks.choose_device(recipe.device, recipe.precision)
    repeat_rate = data.is_repeat.sum() / max(data.is_target.sum(), 1)
    recipe = filled(recipe, device=device, exclude_seen=bool(repeat_rate < _LEAST_REPEAT_RATE))
    retrieval = _retrieval(recipe.retrieval, part, uses_baskets(recipe), torch.device(device).type)
    ranker = recipe.ranker and filled(recipe.ranker, epochs=4)
    return recipe.model_copy(update={"retrieval": retrieval, "ranker": ranker})


def is_costly(data: Dataset) -> bool:
    """A shorter log trains in seconds, so neither bfloat16 nor stopping early can save much."""
    return len(data.items) >= _COSTLY_EVENTS


def precision(recipe: Recipe, data: Dataset) -> str:
    """It depends on the machine, so a run's recipe keeps `auto` for the next one to settle."""
    if recipe.precision != "auto":
        return recipe.precision
    holds = all(
        part.model_class.HOLDS_IN_BF16 for part in (recipe.retrieval, recipe.ranker) if part
    )
    return "bf16" if holds and has_bfloat16(recipe.device or "cpu") and is_costly(data) else "fp32"


def uses_baskets(recipe: Recipe) -> bool:
    return recipe.split.method != "last-item"


def source_events(recipe: Recipe, data: Dataset) -> int:
    """Of a request, for the item-to-item counts. A few would not span even one large basket."""
    return 64 if _basket_size(data, uses_baskets(recipe)) > _LARGE_BASKET else 16


def _basket_size(data: Dataset, baskets: bool) -> float:
    return max(len(data.items), 1) / max(len(np.unique(data.steps(baskets)[0])), 1)


def _retrieval(config: Retrieval, part: Part, baskets: bool, device: str) -> Retrieval:
    data, events = part.sample, max(part.size, 1)
    basket_size = _basket_size(data, baskets)
    longest = 64 if basket_size > _LARGE_BASKET else 200
    # From 1 for a sparse log towards 0: few events an item call for more regularisation.
    sparsity = min(_SPARSE_EVENTS_PER_ITEM * len(data.item_ids) / events, 1)
    # A basket is a target for every item of the one before, so it takes fewer passes to learn.
    epochs = config.effort * 16 * (100_000 / events) ** 0.12 / basket_size**0.4
    config = filled(
        config,
        max_length=int(np.clip(np.quantile(data.lengths[data.lengths > 0], 0.99), 50, longest)),
        dropout=round(max(config.MOST_DROPOUT * sparsity**0.4, 0.1), 2),
        stop_early=config.epochs is None and is_costly(data),
        epochs=max(round(epochs * config.epoch_share(events)), 3),
        batch_events=int(np.clip(events // 150, 128, _LARGEST_BATCH[device])),
    )
    loss = _loss(config, len(data.item_ids), device)
    loss = filled(loss, temperature=round(max(0.1 * sparsity**0.25, 0.05), 3))
    config = config.model_copy(update={"loss": loss})
    # A warm start has the earlier run's encoder and backbone, and needs no model hub.
    return config.settled(data) if data.fresh is None else config


def _loss(config: Retrieval, items: int, device: str) -> Loss:
    negatives = "full"
    if config.items_are_costly:
        negatives = "in-batch"
    elif config.loss.needs_sampling or items > _FULL_SOFTMAX_ITEMS[device]:
        negatives = "shared"
    loss = filled(config.loss, negatives=negatives)
    return filled(loss, count=_NEGATIVES[loss.negatives or negatives])


def pipeline_settings(recipe: Recipe, data: Dataset) -> Settings:
    """With no models yet."""
    assert recipe.retrieval.max_length is not None and recipe.exclude_seen is not None
    baskets = uses_baskets(recipe)
    return Settings(
        max_length=recipe.retrieval.max_length,
        candidates=recipe.candidates,
        inputs={},
        exclude_seen=recipe.exclude_seen,
        user_attributes=data.user_attributes.columns,
        gaps=_gaps(data, baskets),
        baskets=baskets,
        event_types=data.event_types,
        features=len(FEATURES),
        trending=recipe.candidates // _TRENDING_PART,
    )


def _gaps(data: Dataset, baskets: bool) -> Gaps | None:
    if data.times is None:
        return None
    gaps = np.diff(data.times.clip(*span(data.times)))[np.diff(data.users) == 0]
    gaps = gaps[gaps > 0] if baskets else gaps
    shortest, typical, longest = np.quantile(gaps if len(gaps) else [1], [0.01, 0.5, 0.999])
    return Gaps(int(shortest), max(int(typical), 1), max(int(longest), 1))
