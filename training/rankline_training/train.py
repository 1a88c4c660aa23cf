"""Decides what `train` does: which kind of model, by which recipe, and from which earlier run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rankline_contract.errors import ConfigError
from rankline_contract.manifest.release import CLICK
from rankline_contract.recommender.history import read_erased

from .clicks.config import CLICK_RECIPES, ClickRecipe
from .clicks.data import is_labelled
from .config.loading import load, read_recipe
from .recommender import plans
from .recommender import train as recommender
from .recommender.config import RECIPES, Recipe
from .recommender.run import Run
from .recommender.warm.recipe import continued, inherited
from .runs.life_cycle import TrainingJob
from .runs.provenance import live_run
from .runs.record import TITLES, read_record
from .titles.config import TITLE_RECIPES, TitleRecipe

_DEFAULT = "default"
NAMED_RECIPES = RECIPES | CLICK_RECIPES | TITLE_RECIPES


def decide(
    job: TrainingJob,
    name_or_file: str | Path | None,
    settings: Mapping[str, Any] | None,
    warm_start: Path | None,
    afresh: bool,
) -> tuple[Callable[[], None], Path | None]:
    """The training to run, and the repository whose live run it follows. Nothing is written yet."""
    if afresh and warm_start is None:
        raise ConfigError("--afresh goes with --warm-start. Without that, every model is new.")
    live = warm_start and live_run(warm_start)
    earlier, repository = live or warm_start, live and warm_start
    recipe = _choose_recipe(job, name_or_file, settings, earlier)
    if isinstance(recipe, ClickRecipe):
        return _click_training(job, recipe, earlier, afresh), repository
    if isinstance(recipe, TitleRecipe):
        return _title_training(job, recipe), None
    if earlier is None:
        return partial(recommender.train, job, recipe, None, plans.from_scratch), None
    parent, erased = Run.open(earlier), read_erased(repository) if repository else {}
    if afresh:
        planner = partial(plans.afresh, parent, erased)
    else:
        planner, recipe = partial(plans.continuing, parent, erased), continued(recipe, parent)
    return partial(recommender.train, job, recipe, parent, planner), repository


def load_recipe(
    name_or_file: str, settings: Mapping[str, Any] | None = None
) -> Recipe | ClickRecipe | TitleRecipe:
    """With no data to go by, a file that extends nothing is taken for a recommender's."""
    base = read_recipe(name_or_file, NAMED_RECIPES)[0]
    if base in TITLE_RECIPES:
        return load(TitleRecipe, TITLE_RECIPES, name_or_file, settings)
    if base in CLICK_RECIPES:
        return load(ClickRecipe, CLICK_RECIPES, name_or_file, settings)
    return load(Recipe, RECIPES, name_or_file, settings)


def _choose_recipe(
    job: TrainingJob,
    name_or_file: str | Path | None,
    settings: Mapping[str, Any] | None,
    warm_start: Path | None,
) -> Recipe | ClickRecipe | TitleRecipe:
    """With no recipe named, a warm start repeats the earlier run's."""
    base = None if name_or_file is None else read_recipe(name_or_file, NAMED_RECIPES)[0]
    if warm_start is not None and (base in TITLE_RECIPES or read_record(warm_start).kind == TITLES):
        raise ConfigError("A title model has no warm start. Train it on all of its labels.")
    if name_or_file and base in TITLE_RECIPES:
        return load(TitleRecipe, TITLE_RECIPES, name_or_file, settings)
    by_the_data = base in (None, _DEFAULT)
    default: dict[str, Any] = {}
    if warm_start is None:
        is_click = is_labelled(job.source, job.columns) if by_the_data else base in CLICK_RECIPES
    else:
        earlier = read_record(warm_start)
        is_click = earlier.kind == CLICK
        if not by_the_data and is_click != (base in CLICK_RECIPES):
            raise ConfigError(
                f"{warm_start} holds a {earlier.kind} model, which the recipe {base} cannot "
                "continue. Leave out --recipe, or train without --warm-start."
            )
        if base is None:
            default = earlier.asked if is_click else inherited(earlier)
    name = name_or_file or _DEFAULT
    if is_click:
        return load(ClickRecipe, {_DEFAULT: default} | CLICK_RECIPES, name, settings)
    return load(Recipe, RECIPES | {_DEFAULT: default}, name, settings)


def _click_training(
    job: TrainingJob, recipe: ClickRecipe, earlier: Path | None, afresh: bool
) -> Callable[[], None]:
    if afresh:
        raise ConfigError(
            "A click model's run keeps no rows, so --afresh has none to train on. Give all the "
            "rows, and leave out --warm-start."
        )
    # Only click models need Numba, which is slow to import.
    from .clicks.run import ClickRun
    from .clicks.train import train

    return partial(train, job, recipe, ClickRun.open(earlier) if earlier else None)


def _title_training(job: TrainingJob, recipe: TitleRecipe) -> Callable[[], None]:
    if job.items is not None or job.users is not None:
        raise ConfigError("Labelled titles hold their items' text. Leave out --items and --users.")
    from .titles.train import train

    return partial(train, job, recipe)
