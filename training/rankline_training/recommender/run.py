"""A recommender's finished run: the models, the catalogue and the history."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from rankline_contract.base.files import read_json, write_json
from rankline_contract.base.tensor_calls import ENCODE, RANK, RETRIEVE
from rankline_contract.catalogue.attributes import ATTRIBUTES_FILE
from rankline_contract.catalogue.items import ARRAYS_FILE, IDS_FILE, Catalogue
from rankline_contract.recommender.history import Snapshot
from rankline_contract.recommender.settings import Settings
from rankline_releases.files.runs import HISTORY_FILE, LOG_FILE

from ..fit.checkpoint import copy_weights, write_arrays, write_tensors
from ..fit.model import Model
from ..reading import AttributeTable
from ..runs.artifacts import Call
from ..runs.stored import StoredRun
from ..runs.stored_graph import StoredGraph
from .config import ENCODERS, RANKERS
from .data.item_file import raw_attributes
from .data.run_events import RunLog
from .evaluation.report import render_report
from .models.graphs import EagerEngine, EncodingGraph, StoredEncoder
from .samples import record_calls, sample_histories


class Run(StoredRun):
    @property
    def settings(self) -> Settings:
        return Settings.from_json(self.record.settings)

    def snapshot(self) -> Snapshot:
        return Snapshot.open(self.folder / HISTORY_FILE)

    def log(self) -> RunLog:
        path = self.folder / (LOG_FILE if LOG_FILE in self.record.checksums else HISTORY_FILE)
        return RunLog.open(path, read_json(self.folder / IDS_FILE), self.settings.event_types)

    def models(self, catalogue: Catalogue) -> dict[str, Any]:
        registries = {RETRIEVE: ENCODERS, RANK: RANKERS}
        models = {stage: self.restore(stage, registries[stage]) for stage in self.record.models}
        if isinstance(models[RETRIEVE], StoredGraph):
            models[RETRIEVE] = StoredEncoder(models[RETRIEVE], catalogue.vectors)
        return models

    def eager(self) -> EagerEngine:
        items = Catalogue.open(self.folder)
        return EagerEngine(
            self.models(items), self.settings, items.ids, items.arrays, items.attributes
        )

    def graphs(self) -> Iterator[tuple[str, str, nn.Module, list[Call]]]:
        eager = self.eager()
        calls = record_calls(eager, sample_histories(self.snapshot()))
        # Without the catalogue, so that export can still withdraw items or build an index.
        users = [(inputs, {"user_vector": out["user_vector"]}) for inputs, out in calls[RETRIEVE]]
        yield RETRIEVE, ENCODE, EncodingGraph(eager.graphs[RETRIEVE]), users
        if RANK in calls:
            yield RANK, RANK, eager.graphs[RANK], calls[RANK]

    def report(self) -> str:
        return render_report(self.record, self.folder.resolve().name)


def save_run(
    run: Run,
    models: dict[str, Model],
    catalogue: Catalogue,
    snapshot: Snapshot,
    item_table: AttributeTable | None,
) -> list[str]:
    """Returns the files to checksum. The history is not one, since erasing a user rewrites it."""
    write_json(run.folder / IDS_FILE, list(catalogue.ids))
    write_arrays(run.folder / ARRAYS_FILE, catalogue.arrays)
    write_arrays(run.folder / HISTORY_FILE, snapshot.arrays)
    for stage, model in models.items():
        write_tensors(run.weights_file(stage), copy_weights(model))
    files = [IDS_FILE, ARRAYS_FILE, *(run.weights_file(stage).name for stage in models)]
    if item_table is not None:
        write_arrays(run.folder / ATTRIBUTES_FILE, raw_attributes(catalogue.ids, item_table))
        files.append(ATTRIBUTES_FILE)
    return files
