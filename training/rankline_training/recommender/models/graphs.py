"""The models with the inputs and outputs of a release, which export and evaluation both run."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import (
    RANK,
    RETRIEVE,
    Result,
    Steps,
    drive,
)
from rankline_contract.catalogue.attributes import ItemAttributes
from rankline_contract.catalogue.items import OFFERED, Catalogue
from rankline_contract.recommender.encoding import WANTED
from rankline_contract.recommender.history import History
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.settings import Settings
from rankline_contract.recommender.stages import shortlists
from rankline_training.runs.artifacts import call_graph
from rankline_training.runs.stored_graph import StoredGraph

from .encoder import Encoder, Sequences, unpack

# Cosines lie within one of zero, so this puts an item below all others.
_HIDDEN = -4.0


class StoredEncoder(Encoder):
    """A user's own model without its class: its stored graph, and the vectors of its items."""

    def __init__(self, graph: StoredGraph, vectors: np.ndarray) -> None:
        super().__init__()
        self.graph, self.vectors = graph, torch.tensor(vectors)

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        return self.vectors if items is None else self.vectors[items]

    def for_serving(self) -> nn.Module:
        return self.graph


def _user_vectors(
    encoder: nn.Module, sequences: Sequences, events: Tensor, sizes: Tensor, users: Tensor | None
) -> Tensor:
    """A stored graph unpacks the events itself."""
    if isinstance(encoder, StoredGraph):
        return encoder(events, sizes, users)
    return encoder(sequences, users)


class CatalogueScorer(nn.Module):
    """Every item's score for each user vector."""

    catalogue: Tensor

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.register_buffer("catalogue", vectors.T.contiguous())

    def forward(self, user: Tensor) -> Tensor:
        return user @ self.catalogue


class RetrievalGraph(nn.Module):
    """Encodes each history and returns its best items, with the vector that found them.

    Only the `offered` items are scored, so those that were withdrawn cost a request nothing.
    """

    offered: Tensor | None
    columns: Tensor

    def __init__(self, encoder: Encoder, offered: np.ndarray | None = None) -> None:
        super().__init__()
        self.timed = encoder.timed
        self.encoder = encoder.eval().for_serving()
        with torch.no_grad():
            vectors = encoder.item_vectors()
            kept = None if offered is None else torch.tensor(offered, device=vectors.device).long()
            self.scorer = CatalogueScorer(vectors if kept is None else vectors[kept])
        self.register_buffer("offered", kept)
        if kept is not None:
            columns = kept.new_full((len(vectors),), -1, dtype=torch.int32)
            columns[kept] = torch.arange(len(kept), dtype=torch.int32, device=kept.device)
            self.register_buffer("columns", columns)
        self.items = self.scorer.catalogue.shape[1]
        self.eval()

    def forward(
        self, events: Tensor, sizes: Tensor, user_attributes: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        sequences, hide = unpack(events, sizes, self.timed)
        user = _user_vectors(self.encoder, sequences, events, sizes, user_attributes)
        seen = sequences.items
        if self.offered is not None:
            seen = self.columns[seen].long()
            seen, hide = seen.clamp(min=0), hide * (seen >= 0)
        scores = self.scorer(user).scatter_add(1, seen, hide.float() * _HIDDEN)
        wanted = sizes[:, WANTED].max().clamp(max=self.items)
        scores, items = scores.topk(wanted)
        if self.offered is not None:
            items = self.offered[items]
        return items.to(torch.int32), scores, user


class EncodingGraph(nn.Module):
    """Retrieval without its scoring of the catalogue, for a release that has an index."""

    def __init__(self, retrieval: Any) -> None:
        super().__init__()
        self.timed, self.encoder = retrieval.timed, retrieval.encoder
        self.eval()

    def forward(
        self, events: Tensor, sizes: Tensor, user_attributes: Tensor | None = None
    ) -> Tensor:
        sequences = unpack(events, sizes, self.timed)[0]
        return _user_vectors(self.encoder, sequences, events, sizes, user_attributes)


class EagerEngine:
    """Runs the request pipeline on eager PyTorch, with the weights that the models have now."""

    def __init__(
        self,
        models: Mapping[str, Any],
        settings: Settings,
        item_ids: Sequence[str],
        popularity: Arrays,
        attributes: ItemAttributes | None = None,
    ) -> None:
        encoder, offered = models[RETRIEVE], popularity.get(OFFERED)
        retrieval = encoder.own_search(offered) or RetrievalGraph(encoder, offered)
        self.graphs: dict[str, nn.Module] = {RETRIEVE: retrieval}
        if RANK in models:
            self.graphs[RANK] = models[RANK].eval()
        with torch.no_grad():
            has_all = isinstance(retrieval, RetrievalGraph) and offered is None
            rows = retrieval.scorer.catalogue.T if has_all else encoder.item_vectors()
        self.device, vectors = rows.device, rows.contiguous().cpu().numpy()
        catalogue = Catalogue(item_ids, popularity | {"vectors": vectors}, attributes)
        self.pipeline = Pipeline(settings, catalogue)

    @property
    def scores_by_cosine(self) -> bool:
        """Whether retrieval is a search among the catalogue's vectors, as an index is."""
        return isinstance(self.graphs.get(RETRIEVE), RetrievalGraph)

    def having(self, graphs: dict[str, nn.Module], pipeline: Pipeline) -> EagerEngine:
        """A copy with other parts, as export makes for an index or for int8."""
        changed = copy.copy(self)
        changed.graphs, changed.pipeline = graphs, pipeline
        return changed

    def run(self, steps: Steps[Result]) -> Result:
        return drive(steps, self.call)

    def call(self, stage: str, inputs: Arrays) -> Arrays:
        return call_graph(self.graphs[stage], stage, inputs, self.device)


def user_vectors(encoder: Encoder, histories: Sequence[History], settings: Settings) -> Tensor:
    """The vector of each history, and zeros for an empty one."""
    graph = RetrievalGraph(encoder)
    device = graph.scorer.catalogue.device
    steps = shortlists([Query(history) for history in histories], settings, 1)
    found = drive(steps, lambda stage, inputs: call_graph(graph, stage, inputs, device))
    nothing = torch.zeros(len(graph.scorer.catalogue))
    rows = [torch.from_numpy(row.user_vector) if row else nothing for row in found]
    return torch.stack(rows).to(device)
