"""Decides from the recipe and the data whether to train a recommender or a click model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankline_contract.errors import ConfigError
from rankline_contract.manifest.release import CLICK

from .clicks.config import CLICK_RECIPES, ClickRecipe
from .clicks.data import is_labelled
from .config.loading import load, read_recipe
from .reading import Columns, Source
from .recommender.config import RECIPES, Recipe
from .recommender.warm.recipe import inherited
from .runs.record import read_record

_DEFAULT = "default"


def choose_recipe(
    data: Source,
    columns: Columns,
    name_or_file: str | Path | None,
    settings: Mapping[str, Any] | None,
    warm_start: Path | None,
) -> Recipe | ClickRecipe:
    """With no recipe named, a warm start repeats the earlier run's."""
    base = None if name_or_file is None else read_recipe(name_or_file, RECIPES | CLICK_RECIPES)[0]
    by_the_data = base in (None, _DEFAULT)
    earlier = None if warm_start is None else read_record(warm_start)
    if earlier is None:
        is_click = is_labelled(data, columns) if by_the_data else base in CLICK_RECIPES
    else:
        is_click = earlier["kind"] == CLICK
        if not by_the_data and is_click != (base in CLICK_RECIPES):
            raise ConfigError(
                f"{warm_start} holds a {earlier['kind']} model, which the recipe {base} cannot "
                "continue. Leave out --recipe, or train without --warm-start."
            )
    default: dict[str, Any] = {}
    if base is None and earlier is not None:
        default = earlier["asked"] if is_click else inherited(earlier)
    name = name_or_file or _DEFAULT
    if is_click:
        return load(ClickRecipe, {_DEFAULT: default} | CLICK_RECIPES, name, settings)
    return load(Recipe, RECIPES | {_DEFAULT: default}, name, settings)
