"""The models with the inputs and outputs of a release, which export and evaluation both run."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rankline_contract.arrays import Arrays
from rankline_contract.catalogue import Catalogue
from rankline_contract.encoding import EVENT_FIELDS, ITEM, NEXT_TIME, TIME, TYPE
from rankline_contract.history import History
from rankline_contract.pipeline import (
    TENSOR_OUTPUTS,
    Pipeline,
    Result,
    Steps,
    drive,
    flattened,
    shortlists,
)
from rankline_contract.query import Query
from rankline_contract.settings import RANK, RETRIEVE, Settings

from .models.encoder import Encoder, Sequences
from .models.hstu_ranker import HstuRanker


def unpack(events: Tensor, widths: Tensor, timed: bool) -> Sequences:
    """Lay the flat events of a ragged batch out in rows, padded on the right."""
    events = events.reshape(-1, EVENT_FIELDS)
    places = torch.arange(widths.max(), device=events.device)  # type: ignore[call-overload]
    starts = widths.cumsum(0) - widths
    rows = events[starts + torch.minimum(places, widths - 1)]
    items = rows[:, :, ITEM]
    lengths = ((items >= 0) & (places < widths)).sum(1)
    times, next_times = (rows[:, :, TIME], rows[:, :, NEXT_TIME]) if timed else (None, None)
    return Sequences(items.clamp(min=0), lengths, times, next_times, rows[:, :, TYPE])


class RetrievalGraph(nn.Module):
    """Encodes each history and returns its best items, with the vector that found them."""

    catalogue: Tensor

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        super().__init__()
        self.encoder = encoder.eval()
        with torch.no_grad():
            self.register_buffer("catalogue", encoder.item_vectors().T.contiguous())
        self.shortlist = min(settings.shortlist, self.catalogue.shape[1])

    def forward(
        self, events: Tensor, widths: Tensor, user_attributes: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        user = self.encoder.latest(unpack(events, widths, self.encoder.timed), user_attributes)
        scores, items = (user @ self.catalogue).topk(self.shortlist)
        return items.to(torch.int32), scores, user


class SequenceRankerGraph(nn.Module):
    """Gives a ranker that reads the history the ragged input of a release."""

    def __init__(self, ranker: HstuRanker) -> None:
        super().__init__()
        self.ranker = ranker

    def forward(self, features: Tensor, items: Tensor, events: Tensor, widths: Tensor) -> Tensor:
        return self.ranker(features, items, unpack(events, widths, self.ranker.timed))


class Eager:
    """The pipeline on eager PyTorch, with the weights that the models have now."""

    def __init__(
        self,
        encoder: Encoder,
        ranker: nn.Module | None,
        settings: Settings,
        item_ids: Sequence[str],
        popularity: Arrays,
    ) -> None:
        retrieval = RetrievalGraph(encoder, settings).eval()
        self.device = retrieval.catalogue.device
        self.graphs: dict[str, nn.Module] = {RETRIEVE: retrieval}
        if ranker is not None:
            self.graphs[RANK] = ranker.eval()
        vectors = retrieval.catalogue.T.contiguous().cpu().numpy()
        self.pipeline = Pipeline(settings, Catalogue(item_ids, popularity | {"vectors": vectors}))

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
    graph = RetrievalGraph(encoder, settings)
    device = graph.catalogue.device
    steps = shortlists([Query(history) for history in histories], settings)
    found = drive(steps, lambda stage, inputs: call_graph(graph, stage, inputs, device))
    nothing = torch.zeros(len(graph.catalogue))
    rows = [torch.from_numpy(row.user_vector) if row else nothing for row in found]
    return torch.stack(rows).to(device)
