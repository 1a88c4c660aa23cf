"""Explains a model that does not fit in memory, before it is built if its recipe shows that."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from rankline_contract.errors import ConfigError

from .clicks.config import ClickRecipe
from .recommender.config import Recipe

_FLOAT = 4
# A weight has a gradient and two moments beside it.
_WEIGHT = 4 * _FLOAT
_GIB = 1 << 30
_NO_MEMORY = re.compile("can't allocate memory|out of memory|Storage size calculation overflowed")


@contextmanager
def fitting_in_memory(recipe: Recipe | ClickRecipe) -> Iterator[None]:
    needs = _click_needs(recipe) if isinstance(recipe, ClickRecipe) else _needs(recipe)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (total := sum(needs.values())) > memory:
        raise ConfigError(
            f"This recipe needs at least {total / _GIB:,.0f} GiB of memory, and the machine has "
            f"{memory / _GIB:,.0f} GiB. Lower {max(needs, key=needs.__getitem__)}."
        )
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        raise ConfigError(
            "Training ran out of memory. Lower the model's width or the size of its batches, or "
            "train on less data."
        ) from error


def _needs(recipe: Recipe) -> dict[str, int]:
    """The fewest bytes on any data, by the settings that decide them."""
    config, ranker = recipe.retrieval, recipe.ranker
    width, length = config.width, config.max_length or 1
    is_sequential = config.model != "two-tower"
    blocks = config.blocks if is_sequential else 1
    sizes = {name: n for name, n in config.backbone.config.items() if isinstance(n, int)}
    hidden = sizes.get("hidden_size", width)
    layer = hidden * (4 * hidden + 2 * sizes.get("intermediate_size", 0))
    return {
        "retrieval.width or retrieval.blocks": _WEIGHT * blocks * 4 * width**2,
        "retrieval.max_length": _FLOAT * is_sequential * 3 * config.heads * length**2,
        "the sizes in retrieval.backbone.config": (
            _WEIGHT * sizes.get("num_hidden_layers", blocks) * layer if sizes else 0
        ),
        "ranker.width": _WEIGHT * ranker.width**2 if ranker else 0,
    }


def _click_needs(recipe: ClickRecipe) -> dict[str, int]:
    layers = (*pairwise((*recipe.bottom, recipe.width)), *pairwise((recipe.width, *recipe.top)))
    cross = 2 * recipe.cross_layers * recipe.cross_rank * recipe.width
    rows = recipe.features.hash_rows or 0
    return {
        "bottom, top or width": _WEIGHT * sum(a * b for a, b in layers),
        "cross_layers or cross_rank": _WEIGHT * cross * (recipe.interaction == "cross"),
        # Several ranks may each hold a share of the table.
        "features.hash_rows": _FLOAT * rows * recipe.width // int(os.environ.get("WORLD_SIZE", 1)),
    }
