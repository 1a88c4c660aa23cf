"""Fills in what a recipe leaves to the data, and builds its tables."""

from __future__ import annotations

import difflib
import importlib.util
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from rankline_contract.clicks.rows import RowSchema
from rankline_contract.clicks.scoring import dynamic_slots
from rankline_contract.errors import ConfigError
from rankline_training.config.base import filled
from rankline_training.fit.distributed import ranks
from rankline_training.tables import DenseRule, TableConfig

from .config import SHARDED_COLUMNS, ClickRecipe
from .data import RowSource

_LARGEST_BATCH = {"cpu": 2_048, "cuda": 16_384}
_SMALLEST_BATCH, _FEWEST_STEPS = 64, 400
_ROWS_TO_SEE, _MOST_EPOCHS = 45_000, 20
_LEAST_DAMPING = 1e-3
_SAMPLE_STRETCHES, _STRETCH_ROWS = 128, 128
# Settings that are written for one of Paddle's accessors, and so get Paddle's defaults.
_ACCESSOR_KEY = re.compile(r"sparse_(accessor|optimizer|learning|initial|weight|beta|ada_)")
_DENSE_RULE_KEY = re.compile(r"dense_(optimizer|learning|naive|ada_|mom_)")


def adapt(recipe: ClickRecipe, train: RowSource) -> ClickRecipe:
    rows, (_, keys) = len(train), sample_of(train)
    device = ranks.choose_device(recipe.device, recipe.precision)
    epochs = recipe.epochs or min(max(round(_ROWS_TO_SEE / rows), 1), _MOST_EPOCHS)
    batch = max(2 ** round(math.log2(rows * epochs / _FEWEST_STEPS)), _SMALLEST_BATCH)
    # Rows that come round again are overfitted, through the vectors of their rare ids.
    risk = min((epochs - 1) / 3, 1) * min(len(np.unique(keys)) / len(keys), 1)
    can_shard = (
        recipe.table == "static" and ranks.count() > 1 and not recipe.width % SHARDED_COLUMNS
    )
    recipe = filled(
        recipe,
        device=device,
        epochs=epochs,
        batch_size=min(batch, _LARGEST_BATCH[torch.device(device).type]),
        dropout=round(risk / 2, 2),
        table_damping=round(_LEAST_DAMPING ** (1 - risk), 4),
        shard=can_shard and all(ranks.gather(_has_torchrec())),
    )
    if recipe.drop_last and rows < (recipe.batch_size or 0):
        raise ConfigError(
            f"With drop_last, {rows:,} training rows make no batch of {recipe.batch_size:,}. "
            "Lower batch_size."
        )
    return recipe


def sample_of(rows: RowSource) -> tuple[np.ndarray, np.ndarray]:
    """Numbers and keys from all over the file, which may be sorted."""
    starts = range(0, len(rows), max(len(rows) // _SAMPLE_STRETCHES, _STRETCH_ROWS))
    blocks = [rows.read(start, start + _STRETCH_ROWS) for start in starts]
    return np.vstack([b.numbers for b in blocks]), np.vstack([b.keys for b in blocks])


def _rules(given: dict[str, Any], damping: float) -> dict[str, Any]:
    """Paddle's own rates suit billions of rows, and hardly move in a hundred thousand."""
    if any(map(_ACCESSOR_KEY.match, given)):
        return {}
    caution = (damping / _LEAST_DAMPING) ** 0.3
    rules = {"sparse_accessor_class": "DownpourUnitAccessor", "embedx_sparse_initial_range": 0.05}
    for part, adagrad in (
        ("embed_sparse_", {"learning_rate": 0.1 / caution**0.5}),
        ("embedx_sparse_", {"learning_rate": 4 / caution, "initial_g2sum": 1e-4}),
    ):
        if given.get(f"{part}optimizer", "adagrad") == "adagrad":
            rules |= {part + name: value for name, value in adagrad.items()}
    return rules


def _has_torchrec() -> bool:
    return importlib.util.find_spec("torchrec") is not None


def table_config(recipe: ClickRecipe) -> TableConfig:
    rules = _rules(recipe.tables, recipe.table_damping or 1)
    return TableConfig.from_paddle({"sparse_embedx_dim": recipe.width, **rules, **recipe.tables})


def input_sizes(recipe: ClickRecipe, schema: RowSchema) -> dict[str, Any]:
    """What the features and the tables offer to a model's constructor."""
    dynamic = recipe.table == "dynamic"
    if dynamic and not schema.categorical:
        raise ConfigError("Dynamic tables need a categorical feature. Use --recipe dlrm.")
    for name in recipe.widths.keys() - schema.categorical:
        close = difflib.get_close_matches(name, schema.categorical, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ConfigError(f"widths names {name!r}, which is not a categorical feature.{hint}")
    width = table_config(recipe).embedx_dim if dynamic else recipe.width
    norm = {key: value for key, value in recipe.tables.items() if key.startswith("datanorm_")}
    return {
        "numbers": max(schema.number_count, 1),
        "widths": [recipe.widths.get(name, width) for name in schema.categorical] or [width],
        "width": width,
        "labels": len(schema.labels),
        "data_norm": norm if dynamic else None,
    }


def model_arguments(recipe: ClickRecipe, schema: RowSchema) -> dict[str, Any]:
    return recipe.model_class.taken_from(recipe.arguments() | input_sizes(recipe, schema))


def new_model(recipe: ClickRecipe, schema: RowSchema) -> Any:
    return recipe.model_class.build(model_arguments(recipe, schema)).with_heads(schema)


def slot_features(schema: RowSchema) -> tuple[int, ...]:
    return schema.slot_features or (0,)


def static_table(recipe: ClickRecipe, schema: RowSchema, rows: int) -> Any:
    device = torch.device(recipe.device or "cpu")
    arguments = rows, slot_features(schema), len(schema.labels), recipe, device
    if recipe.shard and ranks.count() > 1:
        if not _has_torchrec():
            raise ConfigError(
                "shard=true needs TorchRec, which is not installed. docs/guides/distributed.md "
                "says how to install it, and shard=false keeps the whole table on every rank."
            )
        from .embeddings.sharded_table import ShardedTable

        return ShardedTable(*arguments)
    from .embeddings.static_table import StaticTable

    return StaticTable(*arguments)


def dynamic_tables(
    recipe: ClickRecipe, schema: RowSchema, disk_folder: Path | None, shared: bool = True
) -> Any:
    from .embeddings.dynamic_tables import DynamicTables

    widths, slots = input_sizes(recipe, schema)["widths"], dynamic_slots(schema)
    return DynamicTables(
        table_config(recipe),
        widths + [1] * (slots[-1] + 1 - len(widths)),
        slots,
        recipe.seed,
        servable_only=True,
        sharing=recipe.sharing if shared else None,
        staleness=recipe.staleness,
        disk_folder=disk_folder,
    )


def paddle_optimiser(recipe: ClickRecipe, model: nn.Module, share: float) -> Optimizer | None:
    """Paddle's dense rule at `share` of its rate, if any of its settings is given."""
    if not any(map(_DENSE_RULE_KEY.match, recipe.tables)):
        return None
    rule = DenseRule(model.parameters(), table_config(recipe))
    rule.param_groups[0]["lr"] *= share
    return rule
