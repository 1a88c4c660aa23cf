"""Makes an item file the catalogue of a trained run, with no training."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from rankline_contract.base.tensor_calls import RANK, RETRIEVE
from rankline_contract.catalogue.items import OFFERED, Catalogue
from rankline_contract.errors import DataError
from rankline_contract.recommender.settings import Settings

from ..reading import AttributeTable, Source, read_attributes
from ..reading.report import listed
from ..recommender.data.attributes import CODES_FILE, column_names, find_column, values_of
from ..recommender.data.item_file import stored_table
from ..recommender.data.merging import merged
from ..recommender.models.building import Blueprint
from ..recommender.models.graphs import Eager
from ..recommender.models.text.items import ENCODER_FOLDER
from ..recommender.new_items.embeddings import describe_new, grow
from ..recommender.run import Run, save_run

Say = Callable[[str], None]


def read_item_file(
    run: Run, catalogue: Catalogue, source: Source, say: Say, encoding: str | None = None
) -> AttributeTable:
    id_column = run.record["data"].get("columns", {}).get("item")
    given = read_attributes(source, "item", id_column, catalogue.index, encoding)
    for note in given.notes:
        say(note)
    return given


def with_items(
    run: Run, catalogue: Catalogue, given: AttributeTable, folder: Path, say: Say
) -> Run:
    """Write to `folder` the run that offers the given items, with the new ones at the end.

    Known items keep their indices and scores. Those in the file take its attribute values, for
    filters and replies, and the others are withdrawn.
    """
    items, unknown = catalogue.look_up(given.ids)
    kept = np.sort(items[items >= 0])
    if not len(kept):
        raise DataError(
            f"The item file shares no id with the run: it has ids such as {listed(given.ids[:3])}, "
            f"and the run has {listed(islice(catalogue.ids, 3))}. It must list all that can be "
            "recommended, not only what is new, with the ids spelled as in the log."
        )
    blueprints = {stage: Blueprint(**found) for stage, found in run.record["models"].items()}
    models = {stage: blueprint.restore(run.folder) for stage, blueprint in blueprints.items()}
    new_ids = _described(given, unknown, say)
    stored = stored_table(catalogue)
    table = merged(stored, given, [*catalogue.ids, *new_ids])
    if new_ids:
        if stored and (absent := _absent(column_names(stored), given)):
            say(f"The item file lacks {absent}, so new items have no value there.")
        grow(models, describe_new(run, table, new_ids, say))
    offered = np.append(kept, np.arange(len(catalogue), len(table.ids))).astype(np.int32)
    say(
        f"Added {len(new_ids):,} new items and withdrew {len(catalogue) - len(kept):,} of the "
        f"run's {len(catalogue):,}, so {len(offered):,} can be recommended"
    )

    popularity = np.pad(catalogue.arrays["popularity"], ((0, 0), (0, len(new_ids)), (0, 0)))
    arrays = catalogue.arrays | {"popularity": popularity, OFFERED: offered}
    if len(offered) == len(table.ids):
        del arrays[OFFERED]
    settings = Settings.from_json(run.record["settings"])
    grown = Eager(models[RETRIEVE], models.get(RANK), settings, table.ids, arrays)
    saved = {
        stage: (blueprint.having(items=len(table.ids)), models[stage])
        for stage, blueprint in blueprints.items()
    }
    files = _carry_over(run, folder)
    return save_run(folder, saved, grown, run.snapshot(), run.record, table, files)


def _described(given: AttributeTable, ids: list[str], say: Say) -> list[str]:
    """Bare ids would all get one vector, and so would fill any list that one of them enters."""
    columns = [values_of(given, name) or [] for name in column_names(given)] if ids else []
    described = {id_ for id_, *values in zip(given.ids, *columns, strict=True) if any(values)}
    if bare := [id_ for id_ in ids if id_ not in described]:
        say(
            f"Warning: {len(bare):,} new items have nothing but an id, and were left out: "
            f"{listed(bare, most=3)}. They join once the file describes them, or a run has "
            "their events."
        )
    return [id_ for id_ in ids if id_ in described]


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
