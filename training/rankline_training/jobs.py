"""Decides from the recipe and the data whether to train a recommender or a click model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankline_contract.errors import ConfigError
from rankline_contract.release import CLICK

from .clicks.recipe import CLICK_RECIPES, ClickRecipe
from .reading import Columns, Source
from .recipe import RECIPES, Recipe, load_recipe
from .recipe_files import load, read_recipe
from .rows import is_labelled
from .run_record import read_record
from .warm.recipe import inherited

_BY_THE_DATA = "default"


def choose_recipe(
    data: Source,
    columns: Columns,
    name_or_file: str | Path,
    settings: Mapping[str, Any] | None,
    warm_start: Path | None,
) -> Recipe | ClickRecipe:
    """With no recipe named, a warm start repeats the earlier run's."""
    base, _ = read_recipe(name_or_file, RECIPES | CLICK_RECIPES)
    unnamed = base is None or name_or_file == _BY_THE_DATA
    earlier = None if warm_start is None else read_record(warm_start)
    if earlier is None:
        is_click = is_labelled(data, columns) if unnamed else base in CLICK_RECIPES
    else:
        is_click = earlier["kind"] == CLICK
        if not unnamed and is_click != (base in CLICK_RECIPES):
            raise ConfigError(
                f"{warm_start} holds a {earlier['kind']} model, which the recipe {base} cannot "
                "continue. Leave out --recipe, or train without --warm-start."
            )
    if is_click:
        named = {_BY_THE_DATA: earlier["asked"] if earlier else {}} if unnamed else CLICK_RECIPES
        return load(ClickRecipe, named, name_or_file, settings)
    if unnamed and earlier is not None:
        return load(Recipe, {_BY_THE_DATA: inherited(earlier)}, name_or_file, settings)
    return load_recipe(name_or_file, settings)
