"""A finished click run: its features, dense model and tables."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

from rankline_contract.base.arrays import map_arrays
from rankline_contract.base.tensor_calls import SCORE
from rankline_contract.clicks.rows import RowSchema, Vocabulary
from rankline_contract.clicks.scoring import DYNAMIC_INPUTS, VOCABULARY_FILE

from ..runs.artifacts import Call, call_graph
from ..runs.stored import StoredRun
from ..runs.stored_graph import StoredGraph
from .building import input_sizes, slot_features
from .config import CLICK_MODELS, ClickRecipe
from .embeddings.table_files import read_part
from .evaluation.report import render_click_report
from .models.graphs import DenseGraph, StaticGraph

TABLES_FOLDER = "tables"
_SAMPLE_BATCHES = (3, 64, 1)


class ClickRun(StoredRun):
    @cached_property
    def recipe(self) -> ClickRecipe:
        """Without the model's own settings, which only its class can check."""
        stored = self.record.recipe
        return ClickRecipe(
            **{key: stored[key] for key in ClickRecipe.model_fields if key in stored}
        )

    @cached_property
    def schema(self) -> RowSchema:
        return RowSchema.from_json(self.record.settings["schema"])

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(map_arrays(self.folder / VOCABULARY_FILE))

    @property
    def tables(self) -> Path:
        return self.folder / TABLES_FOLDER

    def dense_graph(self) -> nn.Module:
        model = self.restore(SCORE, CLICK_MODELS, lambda built: built.with_heads(self.schema))
        return (model if isinstance(model, StoredGraph) else DenseGraph(model)).eval()

    def static_graph(self) -> StaticGraph:
        width = self.recipe.width
        table = torch.empty(self.vocabulary.size, width + len(self.schema.labels))
        columns = {"vectors": table[:, :width], "weights": table[:, width:]}
        read_part(self.tables, columns, len(table), 0, 1)
        return StaticGraph(self.dense_graph(), table, slot_features(self.schema), width)

    def graphs(self) -> Iterator[tuple[str, str, nn.Module, list[Call]]]:
        graph, sizes = self.dense_graph(), input_sizes(self.recipe, self.schema)
        widths = sizes["numbers"], len(sizes["widths"]) * sizes["labels"], sum(sizes["widths"])
        random, calls = np.random.default_rng(0), []
        for rows in _SAMPLE_BATCHES:
            arrays = (random.normal(0, 0.1, (rows, width)).astype(np.float32) for width in widths)
            inputs = dict(zip(DYNAMIC_INPUTS, arrays, strict=True))
            calls.append((inputs, call_graph(graph, SCORE, inputs, torch.device("cpu"))))
        yield SCORE, SCORE, graph, calls

    def report(self) -> str:
        return render_click_report(self.record, self.folder.resolve().name)
