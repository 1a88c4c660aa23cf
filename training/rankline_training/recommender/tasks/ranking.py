"""The second stage as a task for the trainer: order what retrieval really proposes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import RAGGED_INPUT
from rankline_contract.catalogue.items import NO_ITEMS
from rankline_contract.recommender.selection import best_first
from rankline_contract.recommender.stages import join
from rankline_training.fit.distributed import ranks

from ..data.split import Case
from ..evaluation.backtest import Backtest
from ..evaluation.metrics import TOP, ndcg_of_each
from ..models.graphs import EagerEngine

_LISTS_AT_ONCE, _SAMPLED_LISTS = 256, 2_000
_LINEAR_STEPS, _RIDGE = 25, 2.0


class Proposal(NamedTuple):
    inputs: Arrays
    items: np.ndarray
    targets: np.ndarray


def proposals(backtest: Backtest, cases: Sequence[Case], only_hits: bool = False) -> list[Proposal]:
    """A list that holds nothing the user chose says nothing about order, and is no hit."""
    return list(filter(None, backtest.run(partial(_propose, backtest.eager, only_hits), cases)))


def _propose(eager: EagerEngine, only_hits: bool, cases: list[Case]) -> list[Proposal | None]:
    pipeline, most = eager.pipeline, eager.pipeline.settings.candidates
    queries = [case.query for case in cases]
    made: list[Proposal | None] = [None] * len(cases)
    for batch in pipeline.batches(queries, eager.run(pipeline.first_stage(queries, most))):
        lists = [
            items if not only_hits or (items[:, None] == cases[place].targets).any() else NO_ITEMS
            for place, items in zip(
                batch.places, (own[:most] for own in pipeline.candidates(batch)), strict=True
            )
        ]
        if kept := [pair for pair in zip(batch.places, lists, strict=True) if len(pair[1])]:
            inputs = pipeline.ranker_inputs(batch, lists)
            for row, (place, items) in enumerate(kept):
                own = {name: array[row : row + 1] for name, array in inputs.items()}
                made[place] = Proposal(own, items, cases[place].targets)
    return made


@dataclass(frozen=True)
class CandidateLists:
    """Candidate lists with the ranker's inputs, made by the pipeline as it would for a request."""

    inputs: dict[str, Tensor]
    counts: Tensor
    """The real candidates in each list; the rest of its row is padding."""
    labels: Tensor
    items: list[np.ndarray]
    targets: list[np.ndarray]

    @classmethod
    def of(cls, proposed: Iterable[Proposal], device: torch.device) -> CandidateLists:
        parts, items, targets = map(list, zip(*proposed, strict=True))
        inputs = join(parts)
        labels = np.zeros(inputs["features"].shape[:2], np.bool_)
        for row, own, wanted in zip(labels, items, targets, strict=True):
            row[: len(own)] = (own[:, None] == wanted).any(1)
        tensors = {name: torch.from_numpy(a).to(device) for name, a in inputs.items()}
        counts = torch.tensor(list(map(len, items)), device=device)
        return cls(tensors, counts, torch.tensor(labels, device=device), items, targets)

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
        tops = [
            best_first(items, row[: len(items)], TOP)[0]
            for items, row in zip(self.items, scores, strict=True)
        ]
        return float(ndcg_of_each(tops, self.targets).mean())


class RankingTask:
    def __init__(self, model: nn.Module, lists: CandidateLists, batch_lists: int) -> None:
        self.model, self.lists, self.batch_lists = model, lists, batch_lists
        self.rows = torch.arange(len(lists.counts), device=lists.counts.device)
        self.sampled = self.rows[:: len(self.rows) // _SAMPLED_LISTS + 1]

    def feature_sample(self) -> Tensor:
        return self.lists.inputs["features"][self.sampled][self.lists.real(self.sampled)]

    @torch.enable_grad()
    def linear_weights(self, scale: nn.Module) -> Tensor:
        """A ridge fit with the task's own loss. It is convex, so a few lists are enough."""
        features = scale(self.lists.inputs["features"][self.sampled])
        padding, worth = ~self.lists.real(self.sampled), self._worth(self.sampled)
        weights = features.new_zeros(features.shape[2], requires_grad=True)
        solver = torch.optim.LBFGS([weights], max_iter=_LINEAR_STEPS, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            solver.zero_grad()
            shares = (features @ weights).masked_fill(padding, -1e9).log_softmax(1)
            value = weights.square().sum() * _RIDGE / len(features) - (shares * worth).sum()
            value.backward()
            return value

        solver.step(loss)
        return weights.detach()

    def batches(self, random: np.random.Generator) -> Sequence[Tensor]:
        return self.rows[random.permutation(len(self.rows))].split(self.batch_lists)

    def loss(self, rows: Tensor) -> Tensor:
        """Softmax over each list."""
        weights = self._worth(rows)
        own = slice(ranks.rank(), None, ranks.count())
        if not len(rows[own]):
            # A rank with no share still has to take the step.
            own, weights = slice(1), weights * 0
        return -(self.lists.scores(self.model, rows[own]).log_softmax(1) * weights[own]).sum()

    def _worth(self, rows: Tensor) -> Tensor:
        """Of each hit, with large baskets weighted down as NDCG weights them."""
        labels = self.lists.labels[rows].float()
        weights = labels / labels.sum(1, keepdim=True).sqrt()
        return weights / weights.sum()
