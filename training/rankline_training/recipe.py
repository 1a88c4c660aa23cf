"""Typed training settings. A value of None is chosen from the data, and the run records it."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rankline_contract.errors import ConfigError

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Split(Section):
    method: Literal["last-basket", "last-item", "time"] = "last-basket"
    share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1


class Events(Section):
    targets: list[str] | None = None
    seen: list[str] | None = None


class Optimisation(Section):
    epochs: Count | None = None
    learning_rate: Positive = 8e-3
    weight_decay: NotNegative = 0.0
    warmup: Share = 0.1
    patience: Count | None = None
    minutes: Positive | None = None


class Loss(Section):
    kind: Literal["softmax", "hinge"] = "softmax"
    temperature: Positive | None = None
    margin: Positive = 0.1
    negatives: Literal["full", "shared", "per-position", "in-batch"] | None = None
    count: Count | None = None
    popularity_power: NotNegative = 0.0
    hard_count: Annotated[int, Field(ge=0)] = 0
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


class Retrieval(Optimisation):
    model: Literal["hstu", "sasrec", "two-tower"] = "hstu"
    width: Count = 64
    blocks: Count = 2
    heads: Count = 1
    max_length: Count | None = None
    dropout: Share | None = None
    start: Literal["svd", "random"] = "svd"
    time_bias: bool = True
    time_dropout: Share = 0.15
    same_basket: Share = 0.3
    window_cuts: Share = 0.5
    stochastic_length: Annotated[float, Field(gt=0, le=2)] = 2.0
    batch_events: Count | None = None
    loss: Loss = Loss()

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Retrieval:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        return self


class Ranker(Optimisation):
    model: Literal["dlrm", "hstu"] = "dlrm"
    width: Count = 16
    hidden: Annotated[int, Field(ge=2)] = 64
    dropout: Share = 0.5
    learning_rate: Positive = 4e-3
    weight_decay: NotNegative = 0.1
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
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] | None = None
    precision: Literal["fp32", "tf32", "bf16"] = "fp32"


RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "hstu": {"ranker": None},
    "hstu-large": {"ranker": None, "retrieval": {"blocks": 8, "heads": 2, "learning_rate": 6e-3}},
    "sasrec": {"ranker": None, "retrieval": {"model": "sasrec", "heads": 2}},
    "two-tower": {"ranker": None, "retrieval": {"model": "two-tower"}},
}


def load_recipe(name_or_file: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A named recipe or a YAML file, with `overrides` given by dotted key on top."""
    content = _content(name_or_file)
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        content = _merged(content, value)
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        raise ConfigError(" ".join(map(_explain, error.errors()))) from None


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` pairs, each value as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise ConfigError(f"--set takes KEY=VALUE, such as refit=false, not {assignment!r}.")
        overrides[key.strip()] = _parse_yaml(text, f"The value of {key}")
    return overrides


def _content(name_or_file: str | Path) -> dict[str, Any]:
    if name_or_file in RECIPES:
        return RECIPES[str(name_or_file)]
    try:
        content = _parse_yaml(Path(name_or_file).read_bytes(), str(name_or_file))
    except OSError as error:
        raise ConfigError(
            f"{name_or_file} is neither a recipe ({', '.join(RECIPES)}) nor a readable file "
            f"({error.strerror})."
        ) from None
    if not isinstance(content, dict):
        raise ConfigError(f"{name_or_file} must hold settings by name, such as `refit: false`.")
    base = str(content.pop("extends", "default"))
    if base not in RECIPES:
        raise ConfigError(f"{name_or_file} extends {base!r}; choose from {', '.join(RECIPES)}.")
    return _merged(RECIPES[base], content)


def _parse_yaml(text: str | bytes, what: str) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{what} is not valid YAML: {' '.join(str(error).split())}") from None


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}."
    known = setting_names()
    similar = [name for name in known if name.endswith(f".{key}")]
    similar = similar or difflib.get_close_matches(key, known, 1)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "docs/training.md lists them."
    return f"{key} is not a setting. {hint}"


def setting_names(section: dict[str, Any] | None = None, prefix: str = "") -> list[str]:
    names = []
    for key, value in (Recipe().model_dump() if section is None else section).items():
        nested = isinstance(value, dict)
        names += setting_names(value, f"{prefix}{key}.") if nested else [prefix + key]
    return names
