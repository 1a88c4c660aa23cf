"""The settings of a title model."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from ..config.base import Count, Device, Factor, FactorOrZero, Name, Section, Seed, Width
from ..config.registry import ModelSettings, Registry

TITLE_MODELS = Registry(
    "model", str(__package__), "creator:Creator", {"hllm-creator": "creator:Creator"}
)
TITLE_RECIPES: dict[str, dict[str, Any]] = {name: {"model": name} for name in TITLE_MODELS.built_in}

Tokens = Annotated[int, Field(ge=4, le=16_384)]


class Losses(Section):
    """The weight of each beside generation's 1."""

    reconstruction: FactorOrZero = 1.0
    alignment: FactorOrZero = 1.0
    match: FactorOrZero = 1.0


class TitleRecipe(ModelSettings):
    REGISTRY = TITLE_MODELS

    model: str = "hllm-creator"
    language_model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: Name | None = None
    encoder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder_revision: Name | None = None

    width: Width = 128
    lora_rank: Width = 8
    max_length: Width = 50
    title_tokens: Tokens = 64
    description_tokens: Tokens = 128
    profile_tokens: Tokens = 64
    losses: Losses = Losses()

    user_epochs: Annotated[int, Field(ge=0, le=1_000)] = 10
    epochs: Count = 1
    batch_size: Annotated[int, Field(ge=2, le=16_384)] = 8
    learning_rate: Factor = 1e-3
    eval_steps: Count = 200
    seed: Seed = 0
    device: Device | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    def model_names(self) -> list[str]:
        return [self.model]
