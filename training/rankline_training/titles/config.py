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
    """The weight of the loss for reconstructing the user's profile. Writing the title has weight
    1."""
    alignment: FactorOrZero = 1.0
    """The weight of the loss that aligns the user's vector with their profile's."""
    match: FactorOrZero = 1.0
    """The weight of the loss for predicting whether the user and the item match."""


class TitleRecipe(ModelSettings):
    REGISTRY = TITLE_MODELS

    model: str = "hllm-creator"
    """`hllm-creator`, or your own subclass of `rankline.models.Creator` as
    `package.module:Class`."""
    language_model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The causal language model that writes the titles, as a Hugging Face name or a folder. A CPU
    can train the default. With a GPU, choose a larger one."""
    revision: Name | None = None
    """A branch, tag or commit of the language model. Automatic: the latest."""
    encoder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence encoder that reads the items' titles. The default is for English."""
    encoder_revision: Name | None = None
    """A branch, tag or commit of the encoder. Automatic: the latest."""

    width: Width = 128
    """The size of the user's vector."""
    lora_rank: Width = 8
    """The rank of the language model's LoRA adapters."""
    max_length: Width = 50
    """How many of a user's latest items the model reads."""
    title_tokens: Tokens = 64
    """The most tokens of a title. An item with a longer title keeps its own."""
    description_tokens: Tokens = 128
    """Longer descriptions are cut to this many tokens."""
    profile_tokens: Tokens = 64
    """Longer user profiles are cut to this many tokens."""
    losses: Losses = Losses()

    user_epochs: Annotated[int, Field(ge=0, le=1_000)] = 10
    """Epochs in which the user model trains alone, before the rest."""
    epochs: Count = 1
    """Epochs in which the whole model trains."""
    batch_size: Annotated[int, Field(ge=2, le=16_384)] = 8
    """Labelled titles in a batch."""
    learning_rate: Factor = 1e-3
    """AdamW's peak learning rate. The user model takes 0.3 of it."""
    eval_steps: Count = 200
    seed: Seed = 0
    """The random seed."""
    device: Device | None = None
    """Where to train: `cpu`, `cuda` or `cuda:N`. Automatic: `cuda` if there is a GPU."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The number format for training. `auto` is `bf16` if the hardware supports it."""

    def model_names(self) -> list[str]:
        return [self.model]
