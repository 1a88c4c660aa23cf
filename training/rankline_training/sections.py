"""The parts that every recipe is built from."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Optimisation(Section):
    epochs: Count | None = None
    learning_rate: Positive = 8e-3
    weight_decay: NotNegative = 0.0
    warmup: Share = 0.1
    patience: Count | None = None
    minutes: Positive | None = None
