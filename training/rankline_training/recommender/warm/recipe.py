"""The settings that a warm start takes over from the earlier run, and those that it must keep."""

from __future__ import annotations

from typing import Any

import numpy as np

from rankline_contract.errors import ConfigError
from rankline_training.config.base import Filled, Section

from ..config import Recipe
from ..data.dataset import Dataset
from ..defaults import adapt
from ..run import Run

_SHAPE = {
    "retrieval": ("model", "width", "blocks", "heads", "max_length", "time_bias"),
    "retrieval.text": ("encoder", "revision", "columns", "prefix", "max_tokens"),
    "retrieval.backbone": ("name", "revision", "architecture", "config"),
    "ranker": ("model", "width", "hidden"),
    "events": ("targets", "seen"),
}
# Where None leaves a setting to the data. Elsewhere it means "off".
_AUTOMATIC = {"exclude_seen", "max_length", "dropout", "temperature", "targets", "seen"}
_AUTOMATIC |= {"columns", "revision", "rate"}
_LEAST_EPOCHS = 2


def inherited(record: dict[str, Any]) -> dict[str, Any]:
    """The recipe of a warm start that names none."""
    recipe = Recipe.model_validate(record["recipe"]).model_dump()
    # These are chosen anew, for the machine and the amount of data.
    recipe["device"] = recipe["retrieval"]["epochs"] = None
    return recipe


def continued(asked: Recipe, parent: Run) -> Recipe:
    """`asked`, with what it leaves to the data as the earlier run settled it."""
    earlier = Recipe.model_validate(inherited(parent.record))
    recipe = _filled_from(asked, earlier)
    if recipe.ranker is not None and earlier.ranker is None:
        raise ConfigError(
            f"A warm start cannot add a ranker, and {parent.folder} has none. Leave it out, or "
            "add --afresh."
        )
    for section, names in _SHAPE.items():
        before, now = (_section(each, section) for each in (earlier, recipe))
        for name in names if now is not None else ():
            if getattr(before, name) != getattr(now, name):
                raise ConfigError(
                    f"A warm start keeps the model's shape, but {section}.{name} is "
                    f"{getattr(before, name)} in {parent.folder} and {getattr(now, name)} now. "
                    "Leave out --recipe and that setting, or add --afresh."
                )
    return recipe


def adapt_warm(recipe: Recipe, data: Dataset) -> Recipe:
    """The automatic epochs shrink with the share of the events that are new."""
    assert data.fresh is not None
    adapted = adapt(recipe, data)
    if recipe.retrieval.epochs is not None:
        return adapted
    epochs = max(round((adapted.retrieval.epochs or 0) * np.mean(data.fresh)), _LEAST_EPOCHS)
    retrieval = adapted.retrieval.model_copy(update={"epochs": epochs})
    return adapted.model_copy(update={"retrieval": retrieval})


def _filled_from(asked: Filled, earlier: Filled) -> Filled:
    changes = {}
    for name, value in asked:
        before = getattr(earlier, name)
        if isinstance(value, Section) and before is not None:
            changes[name] = _filled_from(value, before)
        elif value is None and name in _AUTOMATIC:
            changes[name] = before
    return asked.model_copy(update=changes)


def _section(recipe: Any, key: str) -> Any:
    for name in key.split("."):
        recipe = getattr(recipe, name)
    return recipe
