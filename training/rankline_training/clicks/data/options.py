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
    """Columns to read as numbers. A column that no list names has its type inferred, and one that
    you give a type is never left out."""
    categorical: Names = ()
    """Columns to read as categories or ids."""
    multi: Names = ()
    """Columns that hold several categories in a cell, such as tags."""
    ignore: Names = ()
    """Columns to leave out."""
    known_before: Names = ()
    """Columns that look as if they leak the label, but that you confirm are known before the
    impression."""
    position: str | None = None
    """The column that says where the item was shown, or `none`. A row that is scored without it is
    taken to come first. Automatic: a column of whole numbers with a name such as `position`."""
    delimiter: Annotated[str, Field(min_length=1)] | None = None
    """What separates the values of a multi-valued feature. Automatic: inferred from the file."""
    max_values: Annotated[int, Field(ge=1, le=1024)] = 20
    """The most values of a multi-valued feature. A longer list keeps its last ones, and a model
    takes no more than the longest list in its file."""
    min_count: Count | None = None
    """A feature's values that training sees less often than this share one row of the static table
    with unseen ones. Automatic: 1, or 5 if there are over a million distinct values."""
    hash_rows: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    """Hash all values into a static table of this many rows, instead of counting them."""

    def chosen(self) -> list[tuple[str, str]]:
        """Each named column, with its type."""
        kinds = ("numeric", "categorical", "multi", "ignore")
        return [(name, kind) for kind in kinds for name in getattr(self, kind)]


class LabelOptions(Section):
    kind: Literal["binary", "number"] | None = None
    """`number` is for an amount, whose mean is learned by squared error. Automatic: inferred from
    the start of the file."""
    given: str | None = None
    """An earlier label without which this one is 0, as a purchase needs a click. The prediction is
    that label's probability times this one's own (ESMM). Training stops if over 5% of this label's
    rows lack the earlier one."""
    weight: Factor = 1.0
    """The weight of this label's loss."""


class Holdout(Section):
    """`auto` is `last` when the rows are in the order of a time column, and otherwise `random`."""

    validation: PartShare = 0.1
    """The share of the rows held out for validation."""
    test: PartShare = 0.1
    """The share of the rows held out for the test."""
    method: Literal["auto", "random", "last"] = "auto"
    """`last` holds out the end of the file. `random` keeps the click rate in each part, follows the
    seed, and moves no row when more are appended. `auto` is `last` if the rows are in rising order
    of a time column (a rank correlation of 0.99 or more), and otherwise `random`."""

    @model_validator(mode="after")
    def _leaves_rows(self) -> Holdout:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must leave some rows for training")
        return self


class Inspection(Section):
    """The part of a recipe that `rankline inspect` takes."""

    features: Features = Features()
    labels: dict[str, LabelOptions] = Field(default_factory=dict)
