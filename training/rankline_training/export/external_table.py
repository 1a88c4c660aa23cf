"""Keeps a static table in a file beside its ONNX graph.

An ONNX file cannot pass 2 GB. ONNX Runtime also maps such a file, so that workers share one copy.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import torch

from rankline_contract.base.tensor_calls import SCORE

from ..clicks.models.graphs import StaticGraph
from ..runs.artifacts import Call, write_artifact

_TABLE_FILE = "table.bin"
_STAND_IN_ROWS = 2


def write_with_external_table(graph: StaticGraph, example: Call, folder: Path) -> Path:
    """Triton takes a folder named model.onnx for such a model. Returns the graph's file in it."""
    folder.mkdir()
    path, table = folder / folder.name, graph.table
    inputs = example[0] | {"rows": np.zeros_like(example[0]["rows"])}
    # Random, since the exporter merges weights that are equal.
    graph.table = torch.rand(_STAND_IN_ROWS, table.shape[1])
    try:
        write_artifact(graph, SCORE, (inputs, example[1]), path)
    finally:
        graph.table = table
    table.numpy().tofile(folder / _TABLE_FILE)

    model = onnx.load(path)
    (weights,) = (found for found in model.graph.initializer if found.name == "table")
    weights.ClearField("raw_data")
    weights.dims[0], weights.data_location = len(table), onnx.TensorProto.EXTERNAL
    for key, value in {"location": _TABLE_FILE, "offset": 0, "length": table.nbytes}.items():
        weights.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path
