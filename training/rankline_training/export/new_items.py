"""Adds the new items of an item file to a trained run, with no training."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankline_contract.catalogue import Catalogue
from rankline_contract.errors import ConfigError, DataError
from rankline_contract.settings import RANK, RETRIEVE, Settings

from ..attributes import CODES_FILE, column_names, encode_with, find_column, read_fields
from ..building import Blueprint
from ..graphs import Eager, SequenceRankerGraph
from ..item_file import stored_table
from ..models.encoder import NewItems
from ..reading import AttributeTable, Source, read_attributes
from ..recipe import Text
from ..run import Run, save_run
from ..text.items import ENCODER_FOLDER, ItemText, item_texts
from .estimates import Estimator
from .merging import merged

Say = Callable[[str], None]


def with_items(run: Run, source: Source, folder: Path, say: Say) -> Run:
    """Write to `folder` the run with the file's new items at the end of its catalogue.

    Known items keep their indices and scores. Those in the file take its attribute values, for
    filters and replies, and the others stay as they are.
    """
    if RETRIEVE not in run.record["models"]:
        raise ConfigError("A click model has no catalogue to add items to. Leave out --items.")
    given = read_attributes(source, "item", run.record["data"].get("columns", {}).get("item"))
    for note in given.notes:
        say(note)
    blueprints = {stage: Blueprint(**found) for stage, found in run.record["models"].items()}
    models = {stage: blueprint.restore(run.folder) for stage, blueprint in blueprints.items()}
    catalogue = Catalogue.open(run.folder)
    new_ids = [item_id for item_id in given.ids if item_id not in catalogue.index]
    stored = stored_table(catalogue)
    table = merged(stored, given, [*catalogue.ids, *new_ids])
    if new_ids:
        if stored and (absent := _absent(column_names(stored), given)):
            say(f"The item file lacks {absent}, so new items have no value there.")
        _grow(models, _describe(run, given, table, new_ids, say))
    say(f"Added {len(new_ids):,} new items to the {len(catalogue):,} that the run knows")

    popularity = np.pad(catalogue.arrays["popularity"], ((0, 0), (0, len(new_ids)), (0, 0)))
    arrays = catalogue.arrays | {"popularity": popularity}
    settings = Settings.from_json(run.record["settings"])
    grown = Eager(models[RETRIEVE], models.get(RANK), settings, table.ids, arrays)
    saved = {}
    for stage, blueprint in blueprints.items():
        arguments = blueprint.arguments | {"items": len(table.ids)}
        saved[stage] = replace(blueprint, arguments=arguments), models[stage]
    files = _carry_over(run, folder)
    return save_run(folder, saved, grown, run.snapshot(), run.record, table, files)


def _absent(names: Sequence[str], table: AttributeTable) -> str:
    return ", ".join(name for name in names if find_column(table, name) is None)


def _describe(
    run: Run, given: AttributeTable, table: AttributeTable, ids: list[str], say: Say
) -> NewItems:
    if not column_names(given):
        raise DataError(
            f"The item file has {len(ids):,} new items, such as {ids[0]!r}, and nothing but their "
            "ids. Add columns that describe them, such as a title or a category."
        )
    codes = text = None
    if CODES_FILE in run.record["checksums"]:
        attributes = encode_with(read_fields(run.folder / CODES_FILE), table, ids)
        codes = torch.from_numpy(attributes.codes).long()
    model = run.record["models"][RETRIEVE]["model"]
    if model == "hllm":
        text = _text_vectors(run, table, ids, say)
    elif model == "two-tower" and codes is not None and codes.shape[1]:
        _count_undescribed(int((~codes.any(1)).sum()), len(ids), say)

    def estimate(rows: Tensor) -> Tensor:
        estimator = Estimator(table, len(rows))
        if not estimator.teachers.any():
            raise DataError(
                f"A {model} model places a new item by the known items that it resembles, and "
                "neither the run nor the item file describes those. Give a file with the whole "
                "catalogue, and check that its ids are spelled as in the log."
            )
        _count_undescribed(estimator.unlike_any, len(ids), say)
        return estimator(rows)

    return NewItems(len(ids), codes, text, estimate)


def _count_undescribed(undescribed: int, new: int, say: Say) -> None:
    if undescribed == new:
        raise DataError(
            "No new item shares a word or an attribute value with known ones, so the model cannot "
            "place them. Give the file the columns that training had, or train with --recipe hllm."
        )
    if undescribed:
        say(f"{undescribed:,} new items share nothing with known ones, and count as average.")


def _text_vectors(run: Run, table: AttributeTable, ids: list[str], say: Say) -> Tensor:
    config = Text(**run.record["recipe"]["retrieval"]["text"])
    texts = item_texts(table, ids, config)
    if not any(texts):
        raise DataError(
            f"No new item has text in {', '.join(config.columns or ())}, which this run's encoder "
            "reads. Give the item file the columns that training had."
        )
    if silent := texts.count(""):
        say(f"{silent:,} new items have no text, and are known by their attributes alone.")
    return ItemText.of_run(config, run.folder, say).vectors(texts)


@torch.no_grad()
def _grow(models: dict[str, Any], new: NewItems) -> None:
    encoder, ranker = models[RETRIEVE].eval(), models.get(RANK)
    encoder.add_items(new)
    if isinstance(ranker, SequenceRankerGraph):
        ranker.ranker.add_items(encoder.item_vectors()[-new.number :])
    elif ranker is not None:
        ranker.add_items(new.number, new.codes)


def _carry_over(run: Run, folder: Path) -> list[str]:
    """The files that describe new items, so that the derived run can grow in its turn."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [n for n in run.record["checksums"] if n.startswith((CODES_FILE, f"{ENCODER_FOLDER}/"))]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(run.folder / name, folder / name)
        except OSError:
            shutil.copyfile(run.folder / name, folder / name)
    return names
