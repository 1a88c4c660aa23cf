"""The second stage as a task for the trainer: order what retrieval really proposes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import RAGGED_INPUT
from rankline_contract.recommender.pipeline import join, shortlists
from rankline_contract.recommender.selection import best_first
from rankline_training.fit.distributed import ranks
from rankline_training.fit.distributed.samplers import strided

from ..data.split import Case
from ..evaluation.metrics import TOP, ndcg_of_each
from ..models.graphs import EagerEngine

_LISTS_AT_ONCE = 256


def _proposals(eager: EagerEngine, cases: Sequence[Case]) -> list[tuple[Arrays, int] | None]:
    """The ranker's inputs for each case that has candidates, and how many it has."""
    pipeline, most = eager.pipeline, eager.pipeline.settings.candidates
    found = eager.run(shortlists([case.query for case in cases], pipeline.settings, most))
    proposals: list[tuple[Arrays, int] | None] = []
    for case, retrieved in zip(cases, found, strict=True):
        items = pipeline.candidates(case.query, retrieved)[:most]
        if retrieved and len(items):
            proposals.append((pipeline.ranker_inputs(case.query, retrieved, items), len(items)))
        else:
            proposals.append(None)
    return proposals


@dataclass(frozen=True)
class CandidateLists:
    """Candidate lists with the ranker's inputs, made by the pipeline as it would for a request."""

    inputs: dict[str, Tensor]
    counts: Tensor
    """The real candidates in each list; the rest of its row is padding."""
    labels: Tensor
    targets: list[np.ndarray]

    @classmethod
    def propose(cls, eager: EagerEngine, cases: Sequence[Case]) -> CandidateLists | None:
        """None if no case has a candidate."""
        proposed = strided(lambda own: _proposals(eager, own), cases)
        kept = [
            (*found, case.targets) for case, found in zip(cases, proposed, strict=True) if found
        ]
        if not kept:
            return None
        parts, counts, targets = map(list, zip(*kept, strict=True))
        inputs = join(parts)
        labels = np.array([np.isin(*pair) for pair in zip(inputs["items"], targets, strict=True)])
        labels &= np.arange(labels.shape[1]) < np.array(counts)[:, None]
        tensors = {name: torch.from_numpy(a).to(eager.device) for name, a in inputs.items()}
        counted, labelled = (torch.tensor(a, device=eager.device) for a in (counts, labels))
        return cls(tensors, counted, labelled, targets)

    def scores(self, model: nn.Module, rows: Tensor) -> Tensor:
        batch = (
            values[rows].flatten() if name == RAGGED_INPUT else values[rows]
            for name, values in self.inputs.items()
        )
        return model(*batch).float().masked_fill(~self.real(rows), -1e9)

    def real(self, rows: Tensor) -> Tensor:
        return torch.arange(self.labels.shape[1], device=rows.device) < self.counts[rows, None]

    @torch.no_grad()
    def ndcg(self, model: nn.Module) -> float:
        batches = torch.arange(len(self.counts), device=self.counts.device).split(_LISTS_AT_ONCE)
        scores = torch.cat([self.scores(model, rows) for rows in batches]).cpu().numpy()
        items, counts = self.inputs["items"].cpu().numpy(), self.counts.tolist()
        tops = [
            best_first(items[row, :count], scores[row, :count], TOP)[0]
            for row, count in enumerate(counts)
        ]
        return float(ndcg_of_each(tops, self.targets).mean())


class RankingTask:
    def __init__(self, model: nn.Module, lists: CandidateLists, batch_lists: int) -> None:
        self.model, self.lists, self.batch_lists = model, lists, batch_lists
        # A list that holds nothing the user chose says nothing about order.
        self.rows = lists.labels.any(1).nonzero()[:, 0]

    def feature_sample(self) -> Tensor:
        return self.lists.inputs["features"][self.rows][self.lists.real(self.rows)]

    def batches(self, random: np.random.Generator) -> Sequence[Tensor]:
        return self.rows[random.permutation(len(self.rows))].split(self.batch_lists)

    def loss(self, rows: Tensor) -> Tensor:
        """Softmax over each list, with large baskets weighted down as NDCG weights them."""
        labels = self.lists.labels[rows].float()
        weights = labels / labels.sum(1, keepdim=True).sqrt()
        weights /= weights.sum()
        own = slice(ranks.rank(), None, ranks.count())
        if not len(rows[own]):
            # A rank with no share still has to take the step.
            own, weights = slice(1), weights * 0
        return -(self.lists.scores(self.model, rows[own]).log_softmax(1) * weights[own]).sum()
