"""What a warm start must keep of the earlier run. It is checked before the new rows are read."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

from rankline_contract.base.tensor_calls import SCORE
from rankline_contract.clicks.rows import RowSchema
from rankline_contract.errors import ConfigError

from ..reading import Columns
from ..reading.names import matching, numbered
from ..reading.report import listed
from .building import model_arguments
from .config import ClickRecipe
from .data import Features
from .data.labels import options_by_label
from .run import ClickRun

# These shaped the earlier run's schema and vocabulary.
_ENCODING = {"delimiter", "max_values", "min_count", "hash_rows"}


def check(parent: ClickRun, asked: ClickRecipe) -> None:
    def refuse(what: str, name: str, before: Any, now: Any) -> NoReturn:
        raise ConfigError(
            f"A warm start keeps the model's {what}, but {name} is {before} in {parent.folder} "
            f"and {now} now. Keep it, or train without --warm-start."
        )

    for name in sorted(_ENCODING & asked.features.model_fields_set):
        before, now = (getattr(recipe.features, name) for recipe in (parent.recipe, asked))
        if now != before:
            refuse("features", f"features.{name}", before, now)
    for name, kind in asked.features.chosen():
        if kind != (before := _kind(parent.schema, name)):
            refuse(
                "features", repr(name), *(k.replace("ignore", "left out") for k in (before, kind))
            )
    labels = parent.schema.labels
    for label, own in zip(
        labels, options_by_label([each.name for each in labels], asked.labels), strict=True
    ):
        if own.given and not matching([label.given or ""], own.given):
            refuse("labels", f"labels.{label.name}.given", label.given, own.given)
        if own.kind not in (None, kind := "number" if label.is_number else "binary"):
            refuse("labels", f"labels.{label.name}.kind", kind, own.kind)
    shape = {"model": parent.recipe.model, "table": parent.recipe.table}
    shape |= parent.record.models[SCORE]
    wanted = {"model": asked.model, "table": asked.table} | model_arguments(asked, parent.schema)
    for name, now in wanted.items():
        if name not in ("dropout", "data_norm") and now != shape.get(name, now):
            refuse("shape", name, shape[name], now)


def features(parent: ClickRun, asked: Features) -> Features:
    """`asked`, with the encoding that is really in use."""
    return asked.model_copy(update=parent.recipe.features.model_dump(include=_ENCODING))


def schema(parent: ClickRun, asked: Features) -> RowSchema:
    """Requests, too, may carry a new column that is left out."""
    ignored = list(parent.schema.ignored)
    new = [name for name in asked.ignore if not matching(ignored, name)]
    return replace(parent.schema, ignored=(*ignored, *new))


def columns(parent: ClickRun, given: Columns) -> Columns:
    """With the earlier labels, which may have been some of several that the file offers."""
    labels = parent.schema.label_names
    if given.labels:
        # A label may have been renamed, but none added, dropped or moved.
        found = [(matching(list(labels), name) or [""])[0] for name in given.labels]
        if len(found) != len(labels) or any(
            f not in ("", n) for f, n in zip(found, labels, strict=True)
        ):
            raise ConfigError(
                f"A warm start keeps the model's labels, which are {listed(labels)}. Leave out "
                "--label-column, or train without --warm-start."
            )
    # "label" is found anyway, and Criteo's has that name with no header to look it up in.
    if given.labels or labels == ("label",):
        return given
    places = {numbered(place): str(place + 1) for place in range(len(parent.schema.known))}
    return replace(given, label=[places.get(label, label) for label in labels])


def _kind(known: RowSchema, name: str) -> str:
    kinds = dict.fromkeys(known.numeric, "numeric") | dict.fromkeys(known.single, "categorical")
    kinds |= {feature.name: "multi" for feature in known.multi}
    found = matching([*kinds, *known.ignored], name)
    return kinds.get(found[0], "ignore") if found else "ignore"
