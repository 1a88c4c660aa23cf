"""The models with the inputs and outputs of a release, which export and evaluation both run."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import (
    RANK,
    RETRIEVE,
    TENSOR_OUTPUTS,
    Result,
    Steps,
    drive,
    flattened,
)
from rankline_contract.catalogue.attributes import ItemAttributes
from rankline_contract.catalogue.items import OFFERED, Catalogue
from rankline_contract.recommender.encoding import (
    EVENT_FIELDS,
    HIDE,
    ITEM,
    NEXT_TIME,
    TIME,
    TYPE,
    WANTED,
    WIDTH,
)
from rankline_contract.recommender.history import History
from rankline_contract.recommender.pipeline import Pipeline, shortlists
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.settings import Settings

from .encoder import Encoder, Sequences
from .hstu_ranker import HstuRanker

# Cosines lie within one of zero, so this puts an item below all others.
_HIDDEN = -4.0


def unpack(events: Tensor, sizes: Tensor, timed: bool) -> tuple[Sequences, Tensor]:
    """Lay a ragged batch's flat events out in rows. Also returns which events hide their item."""
    widths = sizes[:, WIDTH : WIDTH + 1]
    places = torch.arange(widths.max(), device=events.device)  # type: ignore[call-overload]
    # A row's last event fills its padding, so every value there is valid.
    index = widths.cumsum(0) - widths + torch.minimum(places, widths - 1)
    rows = events.reshape(-1, EVENT_FIELDS)[index]
    items = rows[:, :, ITEM]
    lengths = ((items >= 0) & (places < widths)).sum(1)
    times, next_times = (rows[:, :, TIME], rows[:, :, NEXT_TIME]) if timed else (None, None)
    sequences = Sequences(items.clamp(min=0), lengths, times, next_times, rows[:, :, TYPE])
    return sequences, rows[:, :, HIDE]


class Scorer(nn.Module):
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
            self.scorer = Scorer(vectors if kept is None else vectors[kept])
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
        user = self.encoder(sequences, user_attributes)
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
        return self.encoder(unpack(events, sizes, self.timed)[0], user_attributes)


class SequenceRankerGraph(nn.Module):
    """Gives a ranker that reads the history the ragged input of a release."""

    def __init__(self, ranker: HstuRanker) -> None:
        super().__init__()
        self.ranker = ranker

    def forward(self, features: Tensor, items: Tensor, events: Tensor, sizes: Tensor) -> Tensor:
        return self.ranker(features, items, unpack(events, sizes, self.ranker.timed)[0])


class Eager:
    """The pipeline on eager PyTorch, with the weights that the models have now."""

    def __init__(
        self,
        encoder: Encoder,
        ranker: nn.Module | None,
        settings: Settings,
        item_ids: Sequence[str],
        popularity: Arrays,
        attributes: ItemAttributes | None = None,
    ) -> None:
        offered = popularity.get(OFFERED)
        retrieval = RetrievalGraph(encoder, offered)
        self.device = retrieval.scorer.catalogue.device
        self.graphs: dict[str, nn.Module] = {RETRIEVE: retrieval}
        if ranker is not None:
            self.graphs[RANK] = ranker.eval()
        with torch.no_grad():
            rows = retrieval.scorer.catalogue.T if offered is None else encoder.item_vectors()
        vectors = rows.contiguous().cpu().numpy()
        catalogue = Catalogue(item_ids, popularity | {"vectors": vectors}, attributes)
        self.pipeline = Pipeline(settings, catalogue)

    def having(self, graphs: dict[str, nn.Module], pipeline: Pipeline) -> Eager:
        """A copy with other parts, as export makes for an index or for int8."""
        changed = copy.copy(self)
        changed.graphs, changed.pipeline = graphs, pipeline
        return changed

    def run(self, steps: Steps[Result]) -> Result:
        return drive(steps, self.call)

    def call(self, stage: str, inputs: Arrays) -> Arrays:
        return call_graph(self.graphs[stage], stage, inputs, self.device)


@torch.no_grad()
def call_graph(graph: nn.Module, stage: str, inputs: Arrays, device: torch.device) -> Arrays:
    outputs = graph(*(torch.from_numpy(a).to(device) for a in flattened(inputs).values()))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return {n: value.cpu().numpy() for n, value in zip(TENSOR_OUTPUTS[stage], outputs, strict=True)}


def user_vectors(encoder: Encoder, histories: Sequence[History], settings: Settings) -> Tensor:
    """The vector of each history, and zeros for an empty one."""
    graph = RetrievalGraph(encoder)
    device = graph.scorer.catalogue.device
    steps = shortlists([Query(history) for history in histories], settings, 1)
    found = drive(steps, lambda stage, inputs: call_graph(graph, stage, inputs, device))
    nothing = torch.zeros(len(graph.scorer.catalogue))
    rows = [torch.from_numpy(row.user_vector) if row else nothing for row in found]
    return torch.stack(rows).to(device)
