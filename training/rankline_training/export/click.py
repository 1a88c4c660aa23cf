"""Writes the files of a click model's release."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.files import read_json
from rankline_contract.base.tensor_calls import SCORE
from rankline_contract.clicks.items import ItemTable
from rankline_contract.clicks.rows import RowSchema
from rankline_contract.clicks.scoring import (
    DYNAMIC_INPUTS,
    STATIC_INPUTS,
    TABLES_FOLDER,
    VOCABULARY_FILE,
    Scorer,
    ScoreSettings,
    dynamic_keys,
    dynamic_slots,
)
from rankline_contract.clicks.sides import Sides
from rankline_contract.clicks.subsets import Subset
from rankline_contract.clicks.users import UserRows
from rankline_contract.errors import ConfigError, StorageError
from rankline_contract.manifest.release import Manifest, Release, read_live
from rankline_contract.served_tables import ServedTables
from rankline_releases.files.runs import SAMPLE_FILE
from rankline_releases.repository import Repository

from ..clicks import building
from ..clicks.data.side_files import SideSources
from ..clicks.models.graphs import StaticGraph
from ..clicks.run import ClickRun
from ..runs.artifacts import call_graph, check_parity, write_artifact
from ..tables import write_base, write_delta
from .configs import write_tensor_config
from .external_table import write_with_external_table
from .sides import stage_sides
from .staging import Staged

# Each delta is one more place to look for every key.
_MOST_DELTAS = 6


class StagedScorer(NamedTuple):
    settings: ScoreSettings
    borrowed: dict[str, str]
    """The checksums of the earlier releases' tables that it reads."""
    users: Arrays | None
    sample: list[dict[str, Any]]


def stage_click(
    run: ClickRun, sides: SideSources, staged: Staged, repository: Repository
) -> Manifest:
    if staged.options.int8 or staged.options.index != "auto":
        raise ConfigError("--int8 and --index are for recommenders, and this is a click model.")
    scorer = stage_scorer(run, sides, staged, repository)
    requests = _load_test_data(run.schema.with_ids, scorer.sample)
    return staged.seal(scorer.settings, requests, users=scorer.users, borrowed=scorer.borrowed)


def stage_scorer(
    run: ClickRun, sources: SideSources, staged: Staged, repository: Repository
) -> StagedScorer:
    """The model, its tables and its side files."""
    sample = read_json(run.folder / SAMPLE_FILE) if (run.folder / SAMPLE_FILE).exists() else []
    users = stage_sides(run, sources, staged, repository)
    sides = Sides(run.schema, UserRows(users), ItemTable.open(staged.entry, run.schema.item))
    chain, borrowed = [], {}
    graph: nn.Module
    if run.recipe.table == "static":
        shutil.copyfile(run.folder / VOCABULARY_FILE, staged.entry / VOCABULARY_FILE)
        graph, scorer = run.static_graph(), Scorer(run.schema, run.vocabulary, sides)
    else:
        previous = None if staged.base else _release_to_extend(run, repository, staged)
        graph = run.dense_graph()
        scorer = Scorer(run.schema, _write_tables(run, staged, previous, sides, sample), sides)
        earlier = previous and previous.manifest.scoring
        chain = [*(earlier.table_releases if earlier else []), staged.number]
        borrowed = _table_checksums(previous) if previous else {}
    _write_model(graph, scorer, sample, staged)
    inputs = {SCORE: DYNAMIC_INPUTS if chain else STATIC_INPUTS}
    settings = ScoreSettings(run.schema.to_json(), inputs, run.record.id, chain)
    return StagedScorer(settings, borrowed, users, sample)


def _write_model(graph: nn.Module, scorer: Scorer, sample: list[Any], staged: Staged) -> None:
    calls = []
    # The first call is traced and stored as the warm-up request, so it is nobody's row.
    requests: list[list[Any]] = [[{}] * 3, [*sample, {}], sample[:1] or [{}]]
    for rows in requests:
        inputs = scorer.inputs(scorer.joined(scorer.encode_rows(rows)))
        calls.append((inputs, call_graph(graph, SCORE, inputs, torch.device("cpu"))))
    path = staged.model_file(SCORE)
    folder = path.parent.parent
    if isinstance(graph, StaticGraph) and path.suffix == ".onnx":
        path = write_with_external_table(graph, calls[0], path)
    else:
        write_artifact(graph, SCORE, calls[0], path)
    check_parity(SCORE, path, calls)
    write_tensor_config(folder, SCORE, calls[0], staged.options)


def _release_to_extend(run: ClickRun, repository: Repository, staged: Staged) -> Release | None:
    """The live release, if this run continues the same tables."""
    try:
        live = read_live(repository.root)
        release = live and Release(repository.root, live.entry_model, live.number)
    except StorageError as error:
        staged.say(f"The tables go out whole, since the live release is unusable. {error}")
        return None
    if (
        not (release and (scoring := release.manifest.scoring))
        or scoring.run not in run.record.ancestors
    ):
        return None
    if len(scoring.table_releases) > _MOST_DELTAS:
        staged.say(f"After {_MOST_DELTAS} deltas, the tables go out whole again.")
        return None
    return release


def _write_tables(
    run: ClickRun, staged: Staged, previous: Release | None, sides: Sides, sample: list[Any]
) -> ServedTables:
    folder, scratch = staged.entry / TABLES_FOLDER, staged.repository.root / "cold-rows"
    tables = building.dynamic_tables(run.recipe, run.schema, scratch, shared=False).eval()
    tables.load(run.tables)
    older: list[Path] = []
    stale = None
    if previous is None:
        counts = write_base(tables, folder)
        staged.say(f"Tables: a base of {counts['written']:,} rows.")
    else:
        assert isinstance(previous.scorer.tables, ServedTables)
        older = list(previous.scorer.tables.folders)
        # Paddle's default would serve some rows as they were days ago.
        threshold = run.recipe.tables.get("sparse_delta_threshold", 0)
        counts = write_delta(tables, previous.scorer.tables, folder, threshold=threshold)
        stale = previous.scorer.tables if counts["held_back"] else None
        staged.say(
            f"Tables: a delta on release {previous.name}, of {counts['written']:,} rows and "
            f"{counts['removed']:,} removals. {counts['held_back']:,} small changes wait."
        )
    served = ServedTables([*older, folder])
    rows = run.schema.with_ids.encode_rows([*sample, {}])
    sides.join(rows)
    keys = dynamic_keys(run.schema, Subset(run.schema.with_ids, run.schema).of(rows).keys)
    _check_tables(tables, served, stale, np.ascontiguousarray(keys), dynamic_slots(run.schema))
    shutil.rmtree(scratch, ignore_errors=True)
    return served


def _check_tables(
    tables: Any,
    served: ServedTables,
    stale: ServedTables | None,
    keys: np.ndarray,
    slots: list[int],
) -> None:
    """Each served value is the trained one, or the `stale` one if its change may wait."""
    if stale is not None:
        # A sum could mix both kinds, so each list keeps one value.
        keys[:, np.diff(slots, prepend=-1) == 0] = 0
    trained = [values.numpy() for values in tables(keys)]
    earlier = trained if stale is None else stale.pooled(keys, slots)
    for found, new, old in zip(served.pooled(keys, slots), trained, earlier, strict=True):
        if not (np.isclose(found, new, atol=1e-6) | (found == old)).all():
            raise StorageError(
                "The exported tables differ from the trained ones. Nothing was published."
            )


def _table_checksums(release: Release) -> dict[str, str]:
    checksums = release.manifest.checksums
    return {path: sum_ for path, sum_ in checksums.items() if path.split("/")[2] == TABLES_FOLDER}


def _load_test_data(schema: RowSchema, sample: list[dict[str, Any]]) -> dict[str, Any]:
    """Requests for `score` in the format of perf_analyzer's --input-data, and their columns."""
    delimiters = {feature.name: feature.delimiter for feature in schema.multi}

    def text(name: str, value: Any) -> str:
        if isinstance(value, list):
            return delimiters[name].join(map(str, value))
        return "" if value is None else str(value)

    cells = ([text(name, row.get(name)) for name in schema.columns] for row in sample or [{}])
    return {
        "data": [{"rows": {"content": row, "shape": [len(row)]}} for row in cells],
        "columns": list(schema.columns),
    }
