"""Typed training settings. A value of None is chosen from the data, and the run records it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ..config.base import (
    Count,
    Depth,
    Device,
    Factor,
    FactorOrZero,
    NotNegative,
    Optimisation,
    Precision,
    Section,
    Seed,
    Share,
    Width,
)
from ..config.loading import load

Name = Annotated[str, Field(min_length=1)]


class Split(Section):
    method: Literal["last-basket", "last-item", "time"] = "last-basket"
    share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1


class Events(Section):
    targets: list[str] | None = None
    seen: list[str] | None = None
    days: Count | None = None


class Loss(Section):
    kind: Literal["softmax", "hinge"] = "softmax"
    temperature: Annotated[float, Field(ge=1e-6, le=1000)] | None = None
    margin: Factor = 0.1
    negatives: Literal["full", "shared", "per-position", "in-batch"] | None = None
    count: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    popularity_power: Annotated[float, Field(ge=0, le=10)] = 0.0
    hard_count: Annotated[int, Field(ge=0, le=10_000)] = 0
    hard_file: str | None = None

    @model_validator(mode="after")
    def _fit_together(self) -> Loss:
        if self.negatives == "full" and self.needs_sampling:
            raise ValueError(
                "the hinge, hard negatives and popularity_power need sampled negatives"
            )
        if self.hard_file and not self.hard_count:
            raise ValueError("hard_file needs hard_count, the number to draw for each position")
        return self

    @property
    def needs_sampling(self) -> bool:
        return self.kind == "hinge" or bool(self.hard_count or self.popularity_power)


class Text(Section):
    encoder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    revision: Name | None = None
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    prefix: str = ""
    max_tokens: Annotated[int, Field(ge=4, le=10**18)] = 128
    id_dropout: Annotated[float, Field(ge=0, le=1)] = 0.3
    fine_tune: bool = False
    rate: Factor = 0.005
    cache: bool | Name = True


class Backbone(Section):
    name: Name | None = None
    revision: Name | None = None
    pretrained: bool = True
    architecture: Name = "llama"
    config: dict[str, Any] = Field(default_factory=dict)
    rate: FactorOrZero | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Backbone:
        if self.name and self.architecture != "llama":
            raise ValueError("give name or architecture, not both")
        if self.revision and not self.name:
            raise ValueError("revision needs name")
        return self


class Retrieval(Optimisation):
    model: Literal["hstu", "sasrec", "two-tower", "hllm", "llm-id"] = "hstu"
    width: Width = 64
    blocks: Depth = 2
    heads: Depth = 1
    max_length: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    dropout: Share | None = None
    start: Literal["svd", "random"] = "svd"
    time_bias: bool = True
    time_dropout: Share = 0.15
    same_basket: Share = 0.3
    window_cuts: Share = 0.5
    stochastic_length: Annotated[float, Field(gt=0, le=2)] = 2.0
    batch_events: Count | None = None
    effort: Factor = 1.0
    replay: NotNegative = 1.0
    loss: Loss = Loss()
    text: Text = Text()
    backbone: Backbone = Backbone()
    tables: dict[str, Any] | None = None

    @property
    def by_content(self) -> bool:
        """Whether the model can retrieve an item that has no events."""
        return self.model in ("two-tower", "hllm")

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Retrieval:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        return self

    @model_validator(mode="after")
    def _sections_suit_the_model(self) -> Retrieval:
        if self.model != "hllm" and self.text != Text():
            raise ValueError("the text settings need --recipe hllm")
        if self.model != "llm-id" and self.backbone != Backbone():
            raise ValueError("the backbone settings need --recipe llm-id")
        if self.model != "two-tower" and self.tables is not None:
            raise ValueError("tables need --recipe two-tower")
        return self


class Ranker(Optimisation):
    model: Literal["dlrm", "hstu"] = "dlrm"
    width: Width = 16
    hidden: Annotated[int, Field(ge=2, le=16_384)] = 64
    dropout: Share = 0.5
    learning_rate: Factor = 4e-3
    weight_decay: FactorOrZero = 0.1
    batch_lists: Count = 32
    max_users: Count = 10_000
    keep: Literal["if-better", "always"] = "if-better"


class Recipe(Section):
    retrieval: Retrieval = Retrieval()
    ranker: Ranker | None = Ranker()
    candidates: Annotated[int, Field(ge=1, le=1000)] = 200
    split: Split = Split()
    events: Events = Events()
    exclude_seen: bool | None = None
    refit: bool = True
    seed: Seed = 0
    device: Device | None = None
    precision: Precision = "fp32"


RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "hstu": {"ranker": None, "retrieval": {"effort": 1.5}},
    "hstu-large": {"ranker": None, "retrieval": {"blocks": 8, "heads": 2, "learning_rate": 6e-3}},
    "sasrec": {"ranker": None, "retrieval": {"model": "sasrec", "heads": 2}},
    "two-tower": {"ranker": None, "retrieval": {"model": "two-tower"}},
    "hllm": {"ranker": None, "retrieval": {"model": "hllm", "effort": 1.5}},
    "llm-id": {"ranker": None, "retrieval": {"model": "llm-id", "heads": 2}},
}


def load_recipe(name_or_file: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A named recipe or a YAML file, with `overrides` given by dotted key on top."""
    return load(Recipe, RECIPES, name_or_file, overrides)
