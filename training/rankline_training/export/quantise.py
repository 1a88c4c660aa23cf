"""Weight-only int8: the large tables are stored as bytes, with one scale for each row.

Arithmetic stays in float32. Dense layers are left alone: they are a small part of the size, and
every request would pay to widen them.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from rankline_contract.base.tensor_calls import RETRIEVE
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import StorageError
from rankline_contract.recommender.history import History
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import Query

from ..recommender.data.split import Case
from ..recommender.evaluation.backtest import Backtest
from ..recommender.evaluation.lists import RANKER, top_lists
from ..recommender.evaluation.metrics import ndcg_of_each
from ..recommender.models.graphs import EagerEngine, RetrievalGraph
from .staging import Staged

LEAST_AGREEMENT = 0.8
"""The share of the float model's top 10 that int8 must keep for a release to be published."""
_LIMIT = 127
_SMALL_TABLE_ROWS = 256


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.detach().abs().amax(1, keepdim=True).clamp(min=1e-30) / _LIMIT
    return (rows.detach() / scales).round().to(torch.int8), scales


class Int8Table(nn.Module):
    """Widens only the rows that are looked up, so the table stays small in memory too."""

    whole: Tensor
    scales: Tensor

    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        for name, part in zip(("whole", "scales"), _rounded(table.weight), strict=True):
            self.register_buffer(name, part)

    def forward(self, rows: Tensor) -> Tensor:
        scales = functional.embedding(rows, self.scales)
        return functional.embedding(rows, self.whole).float() * scales


class Int8Scorer(nn.Module):
    whole: Tensor
    scales: Tensor

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        whole, scales = _rounded(vectors)
        self.register_buffer("whole", whole.T.contiguous())
        self.register_buffer("scales", scales.flatten())

    def forward(self, user: Tensor) -> Tensor:
        return (user @ self.whole.float()) * self.scales


def with_int8(
    eager: EagerEngine, histories: list[History], staged: Staged
) -> tuple[EagerEngine, dict[str, Any]]:
    """The quantised pipeline, and how its lists compare with those of `eager`."""
    cases = [_last_step_held_out(history) for history in histories]
    before, tables = _lists_and_tables(eager, cases)
    catalogue = eager.pipeline.catalogue
    least_rows = min(len(catalogue), _SMALL_TABLE_ROWS)
    # deepcopy takes what is in its memo for copies already made, so these stand in everywhere.
    memo: dict[int, Any] = {id(t): Int8Table(t) for t in tables if len(t.weight) >= least_rows}
    retrieval = eager.graphs.get(RETRIEVE)
    if isinstance(retrieval, RetrievalGraph):
        memo[id(retrieval.scorer)] = Int8Scorer(retrieval.scorer.catalogue.T)
        # The pipeline scores some items itself, and must give them what the model would.
        whole, scales = _rounded(torch.tensor(catalogue.vectors))
        arrays = catalogue.arrays | {"vectors": (whole * scales).numpy()}
        catalogue = Catalogue(catalogue.ids, arrays, catalogue.attributes)
    graphs = copy.deepcopy(eager.graphs, memo)
    quantised = eager.having(graphs, Pipeline(eager.pipeline.settings, catalogue))

    after = top_lists(Backtest(quantised), cases, [RANKER])[RANKER]
    targets = [case.targets for case in cases]
    kept = sum(len(np.intersect1d(*pair)) for pair in zip(before, after, strict=True))
    total = sum(map(len, before))
    agreement = kept / total if total else 1.0
    if agreement < LEAST_AGREEMENT:
        raise StorageError(
            f"int8 keeps only {agreement:.0%} of the trained model's top 10, and the limit is "
            f"{LEAST_AGREEMENT:.0%}. Nothing was published. Export without --int8."
        )
    ndcg = [float(ndcg_of_each(lists, targets).mean()) for lists in (before, after)]
    staged.say(
        f"int8 keeps {agreement:.1%} of the top 10. NDCG@10 goes from {ndcg[0]:.4f} to "
        f"{ndcg[1]:.4f} on the last step of {len(cases):,} stored histories, which the model may "
        "have trained on."
    )
    figures = {"users": len(cases), "top10_kept": agreement}
    return quantised, figures | {"ndcg@10_float32": ndcg[0], "ndcg@10_int8": ndcg[1]}


def store_as_int8(path: Path) -> None:
    """Undo the ONNX exporter's folding of `whole.float()` into the file.

    ONNX Runtime folds it again as it loads, so scoring is as fast as before.
    """
    model = onnx.load(path)
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type != onnx.TensorProto.FLOAT or len(tensor.dims) != 2:
            continue
        values, name = numpy_helper.to_array(tensor), tensor.name
        if np.abs(values).max(initial=0) == _LIMIT and (values == values.round()).all():
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.int8), f"{name}.int8"))
            cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)
    onnx.save(model, path)


def _lists_and_tables(eager: EagerEngine, cases: list[Case]) -> tuple[list[np.ndarray], set[Any]]:
    """Also finds the tables that are called. One that a kernel reads whole stays float32."""
    called: set[Any] = set()
    hooks = [
        module.register_forward_pre_hook(lambda table, _: called.add(table))
        for graph in eager.graphs.values()
        for module in graph.modules()
        if isinstance(module, nn.Embedding)
    ]
    try:
        return top_lists(Backtest(eager), cases, [RANKER])[RANKER], called
    finally:
        for hook in hooks:
            hook.remove()


def _last_step_held_out(history: History) -> Case:
    items, times, types = history.items, history.times, history.types
    start = 0 if times is None else int(times.searchsorted(times[-1]))
    # With a single basket, or no times, the step is the last event. A lone event asks for itself.
    start = start or len(items) - 1
    past = slice(max(start, 1))
    earlier = replace(
        history,
        items=items[past],
        times=None if times is None else times[past],
        types=None if types is None else types[past],
    )
    time = None if times is None else int(times[-1])
    return Case(Query(earlier, time=time), np.unique(items[start:]))
