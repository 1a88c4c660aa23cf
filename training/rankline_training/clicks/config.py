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
    """The network: `dlrm`, `mmoe`, or your own as `package.module:Class`."""
    epochs: Count | None = None
    """Passes over the training rows. Automatic: 45,000 / rows, from 1 to 20."""
    features: Features = Features()
    labels: dict[str, LabelOptions] = Field(default_factory=dict)
    holdout: Holdout = Holdout()

    width: Width = 16
    """The size of the embeddings."""
    widths: dict[str, Width] = Field(default_factory=dict)
    """With dynamic tables, another size for some features, as in `--set widths.site=4`."""
    dropout: Share | None = None
    """Dropout on the input of the top MLP, or of the experts. Automatic: half the risk of
    overfitting. That risk is (epochs - 1) / 3 times the distinct ids per row, each at most 1."""

    table: Literal["static", "dynamic"] = "static"
    """`static` keeps the ids in one table inside the model. `dynamic` gives each id a row as it
    appears and removes unused ones, which suits daily training."""
    table_rate: Factor = _TABLE_RATE
    """Adagrad's learning rate for the static table. It follows no schedule."""
    table_damping: Positive | None = None
    """The initial value of Adagrad's sums for a new table's vectors. More keeps rare ids from
    overfitting. Automatic: 0.001^(1 - risk), with the risk as for `dropout`."""
    shard: bool | None = None
    """With several processes, spread the static table's rows over them with TorchRec. With false,
    each holds it whole. Automatic: true if TorchRec is installed and `width` is a multiple of 4."""
    tables: dict[str, Any] = Field(default_factory=dict)
    """Settings of dynamic tables, by Paddle's names, as in `--set
    tables.sparse_embedx_threshold=5`. `sparse_embedx_dim` is `width` unless given."""
    sharing: Literal["sync", "async"] = "sync"
    """How several processes update dynamic tables. With `async`, they do not wait for their updates
    to be applied."""
    staleness: Count = 4
    """With `sharing=async`, how many updates may be under way."""

    learning_rate: Factor = 2e-3
    """AdamW's peak learning rate, for the dense model."""
    weight_decay: FactorOrZero = 0.0
    warmup: Share = 0.05
    hold: Share = 0.45
    decay_power: Positive = 2.0
    batch_size: Count | None = None
    """Rows in a batch, over all processes. Automatic: the power of two that gives about 400 steps,
    from 64 to 2,048 (16,384 on a GPU)."""
    drop_last: bool = False
    """Leave out each epoch's last batch if it is not full."""
    shuffle: bool = True
    """Shuffle the training rows."""
    auc_threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    """Stop when the validation AUC reaches this value."""

    refit: bool = True
    """After the test, also train on the held-out rows, in one pass."""
    seed: Seed = 0
    """The random seed."""
    device: Device | None = None
    """Where to train: `cpu`, `cuda` or `cuda:N`. Automatic: `cuda` if there is a GPU."""
    precision: Precision = "fp32"
    """The number format for training; evaluation and export always use float32. `tf32` needs a
    GPU."""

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
