"""The settings of a click model. None is chosen from the data, and the run records it."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ..config.base import (
    FLOAT_BYTES,
    Count,
    Device,
    Factor,
    FactorOrZero,
    Positive,
    Precision,
    Seed,
    Share,
    Width,
)
from ..config.registry import ModelSettings, Registry
from .data.options import Features, Holdout, LabelOptions

# TorchRec's rows are a multiple of this wide.
SHARDED_COLUMNS = 4
_TABLE_RATE = 0.04


CLICK_MODELS = Registry(
    "model",
    f"{__package__}.models",
    "network:ClickNetwork",
    {
        "dlrm": "dlrm:ClickDlrm",
        "mmoe": "mmoe:Mmoe",
    },
)


class ClickRecipe(ModelSettings):
    REGISTRY = CLICK_MODELS

    model: str = "dlrm"
    features: Features = Features()
    labels: dict[str, LabelOptions] = Field(default_factory=dict)
    holdout: Holdout = Holdout()

    width: Width = 16
    widths: dict[str, Width] = Field(default_factory=dict)
    dropout: Share | None = None

    table: Literal["static", "dynamic"] = "static"
    table_rate: Factor = _TABLE_RATE
    table_damping: Positive | None = None
    shard: bool | None = None
    tables: dict[str, Any] = Field(default_factory=dict)
    """Paddle's settings for dynamic tables."""
    sharing: Literal["sync", "async"] = "sync"
    staleness: Count = 4

    learning_rate: Factor = 2e-3
    weight_decay: FactorOrZero = 0.0
    warmup: Share = 0.05
    hold: Share = 0.45
    decay_power: Positive = 2.0
    batch_size: Count | None = None
    drop_last: bool = False
    shuffle: bool = True
    auc_threshold: Annotated[float, Field(gt=0, le=1)] | None = None

    refit: bool = True
    seed: Seed = 0
    device: Device | None = None
    precision: Precision = "fp32"

    @model_validator(mode="after")
    def _suit_the_table(self) -> ClickRecipe:
        if self.table == "static":
            if self.tables or self.widths or self.sharing != "sync":
                raise ValueError("tables, widths and sharing need --recipe dlrm-dynamic")
            if self.shard and self.width % SHARDED_COLUMNS:
                raise ValueError(f"with shard, width must be a multiple of {SHARDED_COLUMNS}")
        elif self.features.hash_rows:
            raise ValueError("features.hash_rows caps a static table, so it needs --recipe dlrm")
        elif self.shard or self.table_rate != _TABLE_RATE:
            raise ValueError(
                "shard and table_rate need --recipe dlrm. Dynamic tables are always spread over "
                "the ranks, at rates such as tables.embedx_sparse_learning_rate"
            )
        return self

    def model_names(self) -> list[str]:
        return [self.model]

    def memory_needs(self) -> dict[str, int]:
        # Several ranks may each hold a share of the table.
        rows = (self.features.hash_rows or 0) // int(os.environ.get("WORLD_SIZE", 1))
        return {"features.hash_rows": FLOAT_BYTES * rows * self.width}


CLICK_RECIPES: dict[str, dict[str, Any]] = {name: {"model": name} for name in CLICK_MODELS.built_in}
CLICK_RECIPES["dlrm-dynamic"] = {"table": "dynamic"}
