"""Adds the new items of an item file to a trained run, with no training."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rankline_contract.catalogue import Catalogue
from rankline_contract.errors import ConfigError
from rankline_contract.settings import RANK, RETRIEVE, Settings

from ..attributes import CODES_FILE, column_names, find_column
from ..building import Blueprint
from ..graphs import Eager
from ..growth import describe_new, grow
from ..item_file import stored_table
from ..merging import merged
from ..reading import AttributeTable, Source, read_attributes
from ..run import Run, save_run
from ..text.items import ENCODER_FOLDER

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
        grow(models, describe_new(run, given, table, new_ids, say))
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
