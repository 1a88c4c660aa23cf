"""The recipe's sections for labelled rows."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from rankline_training.config.base import Count, Factor, Section


def _names(value: Any) -> Any:
    """`--set features.ignore=a,b` gives one string."""
    if isinstance(value, str | int):
        return [name.strip() for name in str(value).split(",") if name.strip()]
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
PartShare = Annotated[float, Field(gt=0, lt=1)]


class Features(Section):
    """A column that no list names has its type inferred."""

    numeric: Names = ()
    categorical: Names = ()
    multi: Names = ()
    ignore: Names = ()
    known_before: Names = ()
    """The user vouches that these are known before the impression."""
    position: str | None = None
    delimiter: Annotated[str, Field(min_length=1)] | None = None
    max_values: Annotated[int, Field(ge=1, le=1024)] = 20
    min_count: Count | None = None
    hash_rows: Annotated[int, Field(ge=2, lt=2**31)] | None = None

    def chosen(self) -> list[tuple[str, str]]:
        """Each named column, with its type."""
        kinds = ("numeric", "categorical", "multi", "ignore")
        return [(name, kind) for kind in kinds for name in getattr(self, kind)]


class LabelOptions(Section):
    kind: Literal["binary", "number"] | None = None
    given: str | None = None
    weight: Factor = 1.0
    """Of its loss."""


class Holdout(Section):
    """`auto` is `last` when the rows are in the order of a time column, and otherwise `random`."""

    validation: PartShare = 0.1
    test: PartShare = 0.1
    method: Literal["auto", "random", "last"] = "auto"

    @model_validator(mode="after")
    def _leaves_rows(self) -> Holdout:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must leave some rows for training")
        return self


class Inspection(Section):
    """The part of a recipe that `rankline inspect` takes."""

    features: Features = Features()
    labels: dict[str, LabelOptions] = Field(default_factory=dict)
