"""Fills in what a recipe leaves to the data, and builds its model and tables."""

from __future__ import annotations

import difflib
import importlib.util
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rankline_contract.errors import ConfigError
from rankline_contract.rows import RowSchema

from ..distributed import ranks
from ..tables import DenseRule, TableConfig
from .recipe import ClickRecipe

_LARGEST_BATCH = {"cpu": 2_048, "cuda": 16_384}
_SMALLEST_BATCH, _STEPS_AN_EPOCH = 64, 100
_ROWS_TO_SEE, _MOST_EPOCHS = 40_000, 20


def adapt(recipe: ClickRecipe, rows: int) -> ClickRecipe:
    device = ranks.choose_device(recipe.device, recipe.precision)
    batch = max(2 ** round(math.log2(rows / _STEPS_AN_EPOCH)), _SMALLEST_BATCH)
    found = {
        "batch_size": min(batch, _LARGEST_BATCH[torch.device(device).type]),
        "epochs": min(math.ceil(_ROWS_TO_SEE / rows), _MOST_EPOCHS),
        "dropout": 0.0,
        "shard": ranks.count() > 1 and all(ranks.gather(_has_torchrec())),
    }
    missing = {name: value for name, value in found.items() if getattr(recipe, name) is None}
    recipe = recipe.model_copy(update=missing | {"device": device})
    if recipe.drop_last and rows < (recipe.batch_size or 0):
        raise ConfigError(
            f"With drop_last, {rows:,} training rows make no batch of {recipe.batch_size:,}. "
            "Lower batch_size."
        )
    return recipe


def _has_torchrec() -> bool:
    return importlib.util.find_spec("torchrec") is not None


def table_config(recipe: ClickRecipe) -> TableConfig:
    return TableConfig.from_paddle({"sparse_embedx_dim": recipe.width} | recipe.tables)


def model_arguments(recipe: ClickRecipe, schema: RowSchema) -> dict[str, Any]:
    """Those of `ClickDlrm`. A run stores them."""
    dynamic = recipe.table == "dynamic"
    if dynamic and not schema.categorical:
        raise ConfigError("Dynamic tables need a categorical feature. Use --recipe dlrm.")
    for name in recipe.widths.keys() - schema.categorical:
        close = difflib.get_close_matches(name, schema.categorical, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ConfigError(f"widths names {name!r}, which is not a categorical feature.{hint}")
    width = table_config(recipe).embedx_dim if dynamic else recipe.width
    norm = {key: value for key, value in recipe.tables.items() if key.startswith("datanorm_")}
    shape = {"bottom", "top", "interaction", "cross_layers", "cross_rank", "dropout"}
    return {
        "numbers": max(schema.number_count, 1),
        "widths": [recipe.widths.get(name, width) for name in schema.categorical] or [width],
        "width": width,
        "data_norm": norm if dynamic else None,
        **recipe.model_dump(mode="json", include=shape),
    }


def slot_features(schema: RowSchema) -> tuple[int, ...]:
    return schema.slot_features or (0,)


def static_table(recipe: ClickRecipe, schema: RowSchema, rows: int) -> Any:
    device = torch.device(recipe.device or "cpu")
    arguments = rows, recipe.width, slot_features(schema), recipe.table_rate, recipe.seed, device
    if recipe.shard and ranks.count() > 1:
        if not _has_torchrec():
            raise ConfigError(
                "shard=true needs TorchRec, which is not installed. docs/distributed.md says how "
                "to install it, and shard=false keeps the whole table on every rank."
            )
        from .sharded_table import ShardedTable

        return ShardedTable(*arguments)
    from .static_table import StaticTable

    return StaticTable(*arguments)


def dynamic_tables(
    recipe: ClickRecipe, schema: RowSchema, disk_folder: Path | None, shared: bool = True
) -> Any:
    from .dynamic_tables import DynamicTables

    return DynamicTables(
        table_config(recipe),
        model_arguments(recipe, schema)["widths"],
        schema.slot_features,
        recipe.seed,
        servable_only=True,
        sharing=recipe.sharing if shared else None,
        staleness=recipe.staleness,
        disk_folder=disk_folder,
    )


def paddle_optimiser(recipe: ClickRecipe, model: nn.Module, share: float) -> Optimizer | None:
    """Paddle's dense rule at `share` of its rate, if any of its settings is given."""
    if not any(key.startswith("dense_") for key in recipe.tables):
        return None
    rule = DenseRule(model.parameters(), table_config(recipe))
    rule.param_groups[0]["lr"] *= share
    return rule
