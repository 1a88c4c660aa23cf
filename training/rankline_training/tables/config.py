"""The settings of the dynamic tables. Defaults are PaddlePaddle's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .paddle import read_settings

RULES = ("naive", "adagrad", "std_adagrad", "adam")


@dataclass(frozen=True)
class SparseRule:
    """How one part of a row learns: the first-order weight (embed) or the vector (embedx)."""

    optimizer: str = "adagrad"
    learning_rate: float = 0.05
    initial_g2sum: float = 3.0
    initial_range: float = 1e-4
    weight_bounds: tuple[float, float] = (-10.0, 10.0)
    beta1_decay_rate: float = 0.9
    beta2_decay_rate: float = 0.999
    ada_epsilon: float = 1e-8

    def size(self, width: int) -> int:
        """The number of floats in `width` weights and their optimiser state."""
        state = {"naive": 0, "adagrad": 1, "std_adagrad": width, "adam": 2 * width + 2}
        return width + state[self.optimizer]


@dataclass(frozen=True)
class DenseConfig:
    optimizer: str = "adam"
    learning_rate: float = 5e-6
    ada_decay: float = 0.9999
    mom_decay: float = 0.99
    ada_epsilon: float = 1e-8


@dataclass(frozen=True)
class TableConfig:
    """Make one with `from_paddle`, which checks the values."""

    embed: SparseRule = SparseRule()
    embedx: SparseRule = SparseRule()
    dense: DenseConfig = DenseConfig()
    datanorm_decay_rate: float = 0.999999
    embedx_dim: int = 8
    embedx_threshold: float = 10.0
    nonclk_coeff: float = 0.1
    click_coeff: float = 1.0
    show_click_decay_rate: float = 0.98
    delete_threshold: float = 0.8
    delete_after_unseen_days: int = 30
    base_threshold: float = 1.5
    delta_threshold: float = 0.25
    delta_keep_days: int = 16
    disk_tier: bool = False
    ssd_unseenday_threshold: int = 1
    shard_num: int = 1000
    compress_in_save: bool = True
    enable_cache: bool = True
    cache_rate: float = 0.00055
    cache_file_num: int = 16
    window: int = 1
    notes: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def from_paddle(cls, settings: Mapping[str, Any] | None = None) -> TableConfig:
        """Read Paddle's keys. `notes` has a line for each given key that has no effect."""
        fields = read_settings({} if settings is None else settings)
        parts = {"embed": SparseRule, "embedx": SparseRule, "dense": DenseConfig}
        return cls(**fields | {name: part(**fields[name]) for name, part in parts.items()})

    def score(self, shows: Any, clicks: Any) -> Any:
        return self.nonclk_coeff * (shows - clicks) + self.click_coeff * clicks
