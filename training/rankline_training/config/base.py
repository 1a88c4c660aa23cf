"""The parts that every recipe is built from."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

# The upper limits are far beyond any use. They keep a slip from overflowing or running for ever.
Count = Annotated[int, Field(ge=1, le=10**18)]
Width = Annotated[int, Field(ge=1, le=16_384)]
Depth = Annotated[int, Field(ge=1, le=256)]
Positive = Annotated[float, Field(gt=0, le=10**18)]
NotNegative = Annotated[float, Field(ge=0, le=10**18)]
Factor = Annotated[float, Field(gt=0, le=1000)]
FactorOrZero = Annotated[float, Field(ge=0, le=1000)]
_MOST_EPOCHS = 100_000
Share = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Device = Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")]
Precision = Literal["fp32", "tf32", "bf16"]
Name = Annotated[str, Field(min_length=1)]

FLOAT_BYTES = 4
# A weight has a gradient and two moments beside it.
WEIGHT_BYTES = 4 * FLOAT_BYTES


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    KEPT: ClassVar[tuple[str, ...]] = ()
    """The settings that a recommender's warm start cannot change."""
    AUTOMATIC: ClassVar[tuple[str, ...]] = ()
    """Those that it takes from the earlier run if they are None."""

    @classmethod
    def of(cls, content: Any, named: Collection[str] = ()) -> Any:
        """`named` are the user's own model classes that may be imported."""
        return cls.model_validate(content, context=named)

    @classmethod
    def variants(cls, named: Collection[str]) -> Iterator[Any]:
        """The types that `of` may give."""
        yield cls

    @classmethod
    def setting_names(cls, named: Collection[str] = ()) -> list[str]:
        """Every dotted key, for any choice of models."""
        names = []
        for variant in cls.variants(named):
            for key, field in variant.model_fields.items():
                part = field.default
                inner = part.setting_names(named) if isinstance(part, Section) else []
                names += [f"{key}.{name}" for name in inner] or [key]
        return list(dict.fromkeys(names))


Filled = TypeVar("Filled", bound=Section)


def filled(section: Filled, **defaults: Any) -> Filled:
    """`section` with these values in place of None."""
    missing = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return section.model_copy(update=missing)


class Optimisation(Section):
    epochs: Count | None = None
    """Passes over the training data. More than 100,000 need `minutes` or `max_steps` to end
    them."""
    learning_rate: Factor = 8e-3
    """AdamW's peak learning rate. The rate rises linearly, stays at the peak, and then falls."""
    weight_decay: FactorOrZero = 0.0
    """AdamW's weight decay."""
    warmup: Share = 0.1
    """The share of training during which the learning rate rises."""
    hold: Share = 0.0
    """The share of training spent at the peak rate. With `warmup`, it must add up to less than
    1."""
    decay_power: Positive = 1.0
    """The learning rate falls as the remaining share of training, raised to this power."""
    patience: Count | None = None
    """Stop after this many validations with no gain. At most 20 epochs are validated."""
    minutes: Positive | None = None
    """A time budget for this model's training steps. The learning rate falls to meet it, and refits
    take extra time. `train --minutes` limits the whole command instead."""
    max_steps: Count | None = None
    """A budget like `minutes`, as a number of steps."""
    eval_steps: Count = 5_000
    """Steps between validations and checkpoints within a long epoch."""

    @model_validator(mode="after")
    def _leave_room_to_decay(self) -> Optimisation:
        if self.warmup + self.hold >= 1:
            raise ValueError("warmup and hold are shares of training, and must add up to under 1")
        return self

    @model_validator(mode="after")
    def _come_to_an_end(self) -> Optimisation:
        if (self.epochs or 0) > _MOST_EPOCHS and not (self.minutes or self.max_steps):
            raise ValueError(f"over {_MOST_EPOCHS:,} epochs need minutes or max_steps to end them")
        return self
